// Package capturetest gives tests the kernel traffic in /testdata/captures. It
// is plain on purpose, and shares no code with package capture.
package capturetest

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

// Path returns the path of a file in the captures directory.
func Path(t testing.TB, name string) string {
	return filepath.Join(testenv.Root(t), "testdata", "captures", name)
}

// Names returns the captures whose names match pattern, failing if none does.
func Names(t testing.TB, pattern string) []string {
	t.Helper()
	names, err := filepath.Glob(Path(t, pattern))
	if err != nil || len(names) == 0 {
		t.Fatalf("no capture matches %s: %v", pattern, err)
	}
	for i, path := range names {
		names[i] = filepath.Base(path)
	}
	return names
}

// Bytes returns the contents of a file in the captures directory.
func Bytes(t testing.TB, name string) []byte {
	t.Helper()
	b, err := os.ReadFile(Path(t, name))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

// Packets returns the packets of a capture.
func Packets(t testing.TB, name string) (packets []gopacket.Packet) {
	t.Helper()
	r, err := pcapgo.NewReader(bytes.NewReader(Bytes(t, name)))
	for err == nil {
		var data []byte
		var info gopacket.CaptureInfo
		if data, info, err = r.ReadPacketData(); err == nil {
			p := gopacket.NewPacket(data, r.LinkType(), gopacket.NoCopy)
			p.Metadata().CaptureInfo = info
			packets = append(packets, p)
		}
	}
	if err != io.EOF {
		t.Fatal(err)
	}
	return packets
}

// Stream is one direction of a TCP connection.
type Stream struct {
	Dialer bool
	Data   []byte
	start  uint32
}

// Streams returns each direction of each TCP connection of a capture.
func Streams(t testing.TB, name string) (streams []*Stream) {
	t.Helper()
	open := map[[2]gopacket.Flow]*Stream{}
	for _, p := range Packets(t, name) {
		tcp, ok := p.TransportLayer().(*layers.TCP)
		if !ok {
			continue
		}
		key := [2]gopacket.Flow{p.NetworkLayer().NetworkFlow(), tcp.TransportFlow()}
		if tcp.SYN {
			open[key] = &Stream{Dialer: !tcp.ACK, start: tcp.Seq + 1}
			streams = append(streams, open[key])
		} else if s := open[key]; s != nil && len(tcp.Payload) > 0 {
			offset := int(tcp.Seq - s.start)
			s.Data = append(s.Data, make([]byte, max(0, offset+len(tcp.Payload)-len(s.Data)))...)
			copy(s.Data[offset:], tcp.Payload)
		}
	}
	return streams
}
