package sockwire

import (
	"bytes"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
	"github.com/lnetgo/lnetgo/wire"
)

// TestKernelStreams decodes all that kernels sent and encodes it back.
func TestKernelStreams(t *testing.T) {
	var counts streamCounts
	for _, name := range capturetest.Names(t, "tcp-*.pcap") {
		for i, s := range capturetest.Streams(t, name) {
			if len(s.Data) == 0 {
				continue
			}
			again, err := counts.reencode(s.Data, s.Dialer)
			if err != nil || !bytes.Equal(again, s.Data) {
				t.Errorf("%s, stream %d: %d bytes encode back to %d others, %v", name, i, len(s.Data), len(again), err)
			}
		}
	}
	// The sums of the table in the captures' README.
	if want := [4]int{wire.Put: 172, wire.Get: 24, wire.Ack: 29, wire.Reply: 24}; counts.messages != want {
		t.Errorf("ACK, PUT, GET, REPLY: got %v, want %v", counts.messages, want)
	}
	if counts.pings < 24 || counts.zcRequests < 2 || counts.zcAcks != counts.zcRequests {
		t.Errorf("got %+v", counts)
	}
}

type streamCounts struct {
	messages                  [4]int
	pings, zcRequests, zcAcks int
}

func (c *streamCounts) reencode(b []byte, dialer bool) (out []byte, err error) {
	r := bytes.NewReader(b)
	if dialer {
		request, err := ReadRequest(r)
		if err != nil {
			return nil, err
		}
		if out, err = request.AppendBinary(out); err != nil {
			return nil, err
		}
	}
	hello, err := ReadHello(r)
	if err != nil {
		return nil, err
	}
	if out, err = hello.AppendBinary(out); err != nil {
		return nil, err
	}
	for b = b[len(b)-r.Len():]; len(b) > 0; {
		var frame Frame
		var header [MaxHeaderSize]byte
		n, err := hello.Format().Decode(b, &frame)
		if err != nil {
			return nil, err
		}
		if _, err := hello.Format().Encode(header[:], &frame); err != nil {
			return nil, err
		}
		payload := b[n:min(len(b), n+int(frame.Header.PayloadLength))]
		b = b[n+len(payload):]
		if info, err := wire.ParsePingInfo(payload); err == nil {
			c.pings++
			// A push fills the sender's whole buffer, which may be longer.
			encoded, err := info.AppendBinary(nil)
			if err != nil {
				return nil, err
			}
			payload = append(encoded, make([]byte, len(payload)-len(encoded))...)
		}
		out = append(append(out, header[:n]...), payload...)
		c.count(&frame)
	}
	return out, nil
}

func (c *streamCounts) count(f *Frame) {
	if f.Type == FrameLNet {
		c.messages[f.Header.Type]++
	}
	if f.ZCRequest() != 0 {
		c.zcRequests++
	}
	if !f.ZCAcks().IsEmpty() {
		c.zcAcks++
	}
}
