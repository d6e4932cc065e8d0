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
	const pcapHeaderSize = 24
	header, err := buffered.Peek(pcapHeaderSize)
	switch {
	case len(header) < 4 && err != io.EOF:
		return nil, fmt.Errorf("%w: its gzip data is cut off or damaged at the start", ErrNotCapture)
	case len(header) == 0:
		return nil, fmt.Errorf("%w: it is empty", ErrNotCapture)
	case startsWith(header, ngSectionBlock):
		return &ngSource{r: buffered}, nil
	case !startsWith(header, 0xa1b2c3d4) && !startsWith(header, 0xa1b23c4d):
		return nil, explainMagic(header)
	case len(header) < pcapHeaderSize:
		return nil, fmt.Errorf("%w: it ends within its header", ErrNotCapture)
	}
	// pcapgo keeps only 8 bits of the link type, and Linux cooked v2 needs 9.
	link := linkType(binary.LittleEndian.Uint16(header[20:]))
	if header[0] == 0xa1 {
		link = linkType(binary.BigEndian.Uint16(header[22:]))
	}
	reader, err := pcapgo.NewReader(buffered)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotCapture, err)
	}
	reader.SetSnaplen(maxPacketSize) // it sizes pcapgo's buffer
	return &pcapSource{reader, buffered, link}, nil
}

func explainMagic(header []byte) error {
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

func (s *pcapSource) next(p *packet) error {
	if _, err := s.buffered.Peek(1); err != nil {
		return err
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
