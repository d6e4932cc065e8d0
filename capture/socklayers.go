package capture

import (
	"encoding/binary"
	"errors"
	"io"
	"math/bits"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/wire"
)

// startsWith reports whether b starts with magic, in either byte order.
func startsWith(b []byte, magic uint32) bool {
	if len(b) < 4 {
		return false
	}
	got := binary.LittleEndian.Uint32(b)
	return got == magic || got == bits.ReverseBytes32(magic)
}

func decodeSock(data []byte, p gopacket.PacketBuilder) error {
	for len(data) > 0 {
		var layer decodingLayer = new(Frame)
		if startsWith(data, sockwire.RequestMagic) {
			layer = new(Acceptor)
		} else if startsWith(data, sockwire.HelloMagic) {
			layer = new(Hello)
		}
		if err := layer.DecodeFromBytes(data, p); err != nil {
			return err
		}
		p.AddLayer(layer)
		data = data[len(layer.LayerContents()):]
		if frame, ok := layer.(*Frame); ok && len(frame.Payload) > 0 {
			payload := gopacket.Payload(frame.Payload)
			p.AddLayer(&payload)
			data = data[len(payload):]
		}
	}
	return nil
}

// Acceptor is the request that opens a socklnd connection.
type Acceptor struct {
	layers.BaseLayer
	Version   uint32   // 1, or 2 for a large NID
	NID       wire.NID // the listener's
	BigEndian bool
}

// LayerType returns LayerTypeAcceptor.
func (*Acceptor) LayerType() gopacket.LayerType { return LayerTypeAcceptor }

// CanDecode returns LayerTypeAcceptor.
func (*Acceptor) CanDecode() gopacket.LayerClass { return LayerTypeAcceptor }

// NextLayerType returns LayerTypeHello.
func (*Acceptor) NextLayerType() gopacket.LayerType { return LayerTypeHello }

// DecodeFromBytes implements gopacket.DecodingLayer.
func (a *Acceptor) DecodeFromBytes(data []byte, feedback gopacket.DecodeFeedback) error {
	var r sockwire.Request
	n, err := r.Decode(data)
	*a = Acceptor{layers.BaseLayer{Contents: data[:n], Payload: data[n:]}, r.Version, r.NID, r.BigEndian}
	return noteCut(err, feedback)
}

// SerializeTo implements gopacket.SerializableLayer.
func (a *Acceptor) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	encoded, err := (&sockwire.Request{Version: a.Version, NID: a.NID, BigEndian: a.BigEndian}).AppendBinary(nil)
	if err != nil {
		return err
	}
	return prepend(b, encoded)
}

// ConnType is what a socklnd connection carries, as the sender of a Hello sees it.
type ConnType uint32

// The connection types.
const (
	ConnAny     = ConnType(sockwire.ConnAny)
	ConnControl = ConnType(sockwire.ConnControl)
	ConnBulkIn  = ConnType(sockwire.ConnBulkIn)
	ConnBulkOut = ConnType(sockwire.ConnBulkOut)
	ConnNone    = ConnType(sockwire.ConnNone) // refused: dial again
)

// String returns the name that Lustre gives the type, such as "BULK_IN".
func (t ConnType) String() string { return sockwire.ConnType(t).String() }

// Hello is the greeting that each end of a socklnd connection sends once.
type Hello struct {
	layers.BaseLayer
	Version                        uint32 // 2, 3, or 4 for large NIDs
	Src, Dst                       wire.ProcessID
	SrcIncarnation, DstIncarnation uint64
	Type                           ConnType
	BigEndian                      bool
}

// LayerType returns LayerTypeHello.
func (*Hello) LayerType() gopacket.LayerType { return LayerTypeHello }

// CanDecode returns LayerTypeHello.
func (*Hello) CanDecode() gopacket.LayerClass { return LayerTypeHello }

// NextLayerType returns LayerTypeFrame.
func (*Hello) NextLayerType() gopacket.LayerType { return LayerTypeFrame }

// DecodeFromBytes implements gopacket.DecodingLayer.
func (h *Hello) DecodeFromBytes(data []byte, feedback gopacket.DecodeFeedback) error {
	var w sockwire.Hello
	n, err := w.Decode(data)
	*h = Hello{
		BaseLayer: layers.BaseLayer{Contents: data[:n], Payload: data[n:]},
		Version:   w.Version, Type: ConnType(w.Type), BigEndian: w.BigEndian,
		Src: wire.ProcessID{NID: w.Src, PID: w.SrcPID}, SrcIncarnation: w.SrcIncarnation,
		Dst: wire.ProcessID{NID: w.Dst, PID: w.DstPID}, DstIncarnation: w.DstIncarnation,
	}
	return noteCut(err, feedback)
}

// SerializeTo implements gopacket.SerializableLayer. It refuses a wildcard in
// Src, which can halt a kernel.
func (h *Hello) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	w := sockwire.Hello{
		Version: h.Version, Type: sockwire.ConnType(h.Type), BigEndian: h.BigEndian,
		Src: h.Src.NID, SrcPID: h.Src.PID, SrcIncarnation: h.SrcIncarnation,
		Dst: h.Dst.NID, DstPID: h.Dst.PID, DstIncarnation: h.DstIncarnation,
	}
	encoded, err := w.AppendBinary(nil)
	if err != nil {
		return err
	}
	return prepend(b, encoded)
}

// Frame is a socklnd frame: a NOOP, or an LNet header followed by its payload.
type Frame struct {
	layers.BaseLayer
	Noop     bool
	Checksum uint32 // 0 for none
	// Cookies[0] asks for a zero-copy acknowledgement and Cookies[1] gives one.
	// In a NOOP both acknowledge, and {0, 1} is a keepalive.
	Cookies   [2]uint64
	Header    wire.Header
	Large     bool // the header has the large form of version 4
	BigEndian bool
}

// LayerType returns LayerTypeFrame.
func (*Frame) LayerType() gopacket.LayerType { return LayerTypeFrame }

// CanDecode returns LayerTypeFrame.
func (*Frame) CanDecode() gopacket.LayerClass { return LayerTypeFrame }

// NextLayerType returns gopacket.LayerTypePayload.
func (*Frame) NextLayerType() gopacket.LayerType { return gopacket.LayerTypePayload }

// IsKeepalive reports whether f is a NOOP that only shows life.
func (f *Frame) IsKeepalive() bool { return f.Noop && f.Cookies == sockwire.Keepalive().Cookies }

// DecodeFromBytes implements gopacket.DecodingLayer. With no HELLO to go by, it
// tells the two header forms apart by which one makes sense.
func (f *Frame) DecodeFromBytes(data []byte, feedback gopacket.DecodeFeedback) error {
	format, err := guessFormat(data)
	if err == nil {
		err = f.decode(data, format)
	}
	if err == nil && len(f.Payload) < int(f.Header.PayloadLength) {
		feedback.SetTruncated()
	}
	return noteCut(err, feedback)
}

func (f *Frame) decode(data []byte, format sockwire.Format) error {
	var w sockwire.Frame
	n, err := format.Decode(data, &w)
	if err != nil {
		return err
	}
	f.Contents, f.Payload = data[:n], data[n:min(len(data), n+int(w.Header.PayloadLength))]
	f.Noop, f.Checksum, f.Cookies, f.Header = w.Type == sockwire.FrameNoop, w.Checksum, w.Cookies, w.Header
	f.Large, f.BigEndian = format.Version == sockwire.V4, format.BigEndian
	return nil
}

var errNotFrame = errors.New("not a socklnd frame")

// guessFormat returns the format in which data starts with a believable frame.
func guessFormat(data []byte) (sockwire.Format, error) {
	if len(data) < sockwire.NoopSize {
		return sockwire.Format{}, io.ErrUnexpectedEOF
	}
	format := sockwire.Format{Version: sockwire.V3, BigEndian: data[0] == 0}
	if startsWith(data, uint32(sockwire.FrameNoop)) {
		return format, nil
	} else if !startsWith(data, uint32(sockwire.FrameLNet)) {
		return format, errNotFrame
	}
	for _, format.Version = range [...]uint32{sockwire.V3, sockwire.V4} {
		var frame sockwire.Frame
		_, err := format.Decode(data, &frame)
		if err == io.ErrUnexpectedEOF || err == nil && believable(frame.Header.Src) && believable(frame.Header.Dst) {
			return format, err
		}
	}
	return format, errNotFrame
}

func believable(nid wire.NID) bool {
	t := nid.Net().Type()
	return nid.IsValid() && (t == wire.TCP || t == wire.O2IB || wire.GNI <= t && t <= wire.BXI3F)
}

// SerializeTo implements gopacket.SerializableLayer. FixLengths takes all that
// follows as the payload. The checksum is written as it is.
func (f *Frame) SerializeTo(b gopacket.SerializeBuffer, opts gopacket.SerializeOptions) error {
	w := sockwire.Frame{Type: sockwire.FrameNoop, Checksum: f.Checksum, Cookies: f.Cookies}
	if !f.Noop {
		if opts.FixLengths {
			f.Header.PayloadLength = uint32(len(b.Bytes()))
		}
		w.Type, w.Header = sockwire.FrameLNet, f.Header
	}
	format := sockwire.Format{Version: sockwire.V3, BigEndian: f.BigEndian}
	if f.Large {
		format.Version = sockwire.V4
	}
	var encoded [sockwire.MaxHeaderSize]byte
	n, err := format.Encode(encoded[:], &w)
	if err != nil {
		return err
	}
	return prepend(b, encoded[:n])
}
