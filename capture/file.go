package capture

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/google/gopacket/pcapgo"
)

const (
	// maxPacketSize is four times the largest snap length of tcpdump.
	maxPacketSize  = 1 << 20
	readBufferSize = 2 * maxPacketSize
	pcapHeaderSize = 24
)

// ErrNotCapture is wrapped by the error for input that is no pcap or pcapng file.
var ErrNotCapture = errors.New("not a pcap or pcapng capture")

// packet is one captured packet. Its data lasts until the next one is read.
type packet struct {
	time time.Time
	link linkType
	data []byte
	lost int // bytes beyond the snap length
}

// packetSource returns io.EOF at a clean end, and io.ErrUnexpectedEOF at a cut.
type packetSource interface {
	next(*packet) error
}

// stickyReader remembers the error of its source, which tells a failed read
// from a damaged file.
type stickyReader struct {
	source io.Reader
	err    error
}

func (r *stickyReader) Read(b []byte) (int, error) {
	n, err := r.source.Read(b)
	if err != nil && err != io.EOF {
		r.err = err
	}
	return n, err
}

func openSource(r io.Reader) (packetSource, error) {
	buffered := bufio.NewReaderSize(r, readBufferSize)
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" {
		unzipped, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, fmt.Errorf("%w: its gzip header is damaged", ErrNotCapture)
		}
		buffered = bufio.NewReaderSize(unzipped, readBufferSize)
	}
	header, err := buffered.Peek(pcapHeaderSize)
	switch {
	case len(header) < 4 && err != io.EOF:
		return nil, fmt.Errorf("%w: its gzip data is cut off or damaged at the start", ErrNotCapture)
	case len(header) == 0:
		return nil, fmt.Errorf("%w: it is empty", ErrNotCapture)
	case startsWith(header, ngSectionBlock):
		return &ngSource{r: buffered}, nil
	case !hasPcapMagic(header):
		return nil, explainMagic(header)
	case len(header) < pcapHeaderSize:
		return nil, fmt.Errorf("%w: it ends within its header", ErrNotCapture)
	}
	source := &pcapSource{buffered: buffered}
	if err := source.readHeader(header); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotCapture, err)
	}
	return source, nil
}

func hasPcapMagic(b []byte) bool { return startsWith(b, 0xa1b2c3d4) || startsWith(b, 0xa1b23c4d) }

func explainMagic(header []byte) error {
	if bytes.HasPrefix(header, []byte("PK\x03\x04")) {
		return fmt.Errorf("%w: it is a zip archive; pipe it through \"funzip\"", ErrNotCapture)
	}
	// These are byte order marks, and pcapng's magic after its line ends have been converted.
	for _, start := range []string{"\xff\xfe", "\xef\xbb\xbf", "\r\n\r\r", "\r\n\r\n", "\n\r\n"} {
		if bytes.HasPrefix(header, []byte(start)) {
			return fmt.Errorf("%w: it has been saved as text, as by \"ssh -t\" or PowerShell's \">\"; copy the original with scp", ErrNotCapture)
		}
	}
	for magic, tool := range map[string]string{"\x28\xb5\x2f\xfd": "zstd", "\xfd7zXZ": "xz", "BZh": "bzip2", "\x04\x22\x4d\x18": "lz4"} {
		if bytes.HasPrefix(header, []byte(magic)) {
			return fmt.Errorf("%w: it is compressed with %s; pipe it through \"%[2]s -dc\"", ErrNotCapture, tool)
		}
	}
	return fmt.Errorf("%w: it starts with %+q; record one with \"tcpdump -w FILE\"", ErrNotCapture, header[:min(len(header), 8)])
}

type pcapSource struct {
	reader   *pcapgo.Reader
	buffered *bufio.Reader
	link     linkType
}

// readHeader consumes the file header, which the caller has peeked at.
func (s *pcapSource) readHeader(header []byte) (err error) {
	// pcapgo keeps only 8 bits of the link type, and Linux cooked v2 needs 9.
	s.link = linkType(binary.LittleEndian.Uint16(header[20:]))
	if header[0] == 0xa1 {
		s.link = linkType(binary.BigEndian.Uint16(header[22:]))
	}
	if s.reader, err = pcapgo.NewReader(s.buffered); err == nil {
		s.reader.SetSnaplen(maxPacketSize) // it sizes pcapgo's buffer
	}
	return err
}

func (s *pcapSource) next(p *packet) error {
	const recordHeaderSize = 16
	// A packet's two lengths are never both zero. In a file header, the same bytes always are.
	for {
		record, err := s.buffered.Peek(recordHeaderSize)
		if len(record) == 0 {
			return err
		} else if err != nil || binary.LittleEndian.Uint64(record[8:]) != 0 {
			break
		} else if !hasPcapMagic(record) {
			return errors.New("a packet has no length, as in the zeros that a crash can leave at the end of a file")
		}
		header, err := s.buffered.Peek(pcapHeaderSize) // files have been joined, as by cat
		if err == nil {
			err = s.readHeader(header)
		}
		if err != nil {
			return withinRecord(err)
		}
	}
	data, info, err := s.reader.ZeroCopyReadPacketData()
	*p = packet{info.Timestamp, s.link, data, info.Length - len(data)}
	return withinRecord(err)
}

// withinRecord turns the end of the input into a cut.
func withinRecord(err error) error {
	if err == io.EOF {
		return io.ErrUnexpectedEOF
	}
	return err
}
