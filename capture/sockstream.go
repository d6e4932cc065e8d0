package capture

import (
	"bytes"
	"io"
	"slices"
	"time"

	"github.com/google/gopacket"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// sockState is what a stream is expected to hold next.
//
//	handshake --HELLO--> framed <--a believable header-- hunting
//	    |                  '------a gap, or bad bytes----->  ^
//	    |----------------------joined midway-----------------'
//	    '--the first bytes are not LNet's--> foreign
type sockState uint8

const (
	handshake sockState = iota
	framed
	hunting
	foreign
)

// sockStream finds socklnd's frames in one direction of a TCP connection.
type sockStream struct {
	d         *decoder
	flow      flow
	fromStart bool // the capture holds the SYN
	isLNet    bool
	state     sockState
	format    sockwire.Format
	when      stamp

	carry []byte // the start of a header that the last segment did not finish

	// The message whose payload is passing.
	frame     Frame
	began     time.Time
	cut       bool
	remaining int
	kept      []byte // the start of a payload that may be ping info or an RPC
	keep      int
}

// feed takes the next bytes of the stream.
func (s *sockStream) feed(data []byte) {
	for len(data) > 0 && s.state != foreign {
		switch {
		case s.remaining > 0:
			n := min(s.remaining, len(data))
			s.kept = append(s.kept, data[:min(n, s.keep-len(s.kept))]...)
			s.pass(n)
			data = data[n:]
		case len(s.carry) > 0:
			data = s.feedCarry(data)
		default:
			n := s.parse(data)
			if n == 0 {
				s.carry = append(s.carry, data...)
				return
			}
			data = data[n:]
		}
	}
}

// feedCarry completes the carried bytes from data, and returns the rest of data.
func (s *sockStream) feedCarry(data []byte) []byte {
	carried, added := len(s.carry), min(len(data), sockwire.MaxHeaderSize)
	s.carry = append(s.carry, data[:added]...)
	n := s.parse(s.carry)
	if n == 0 {
		return data[added:]
	}
	unused := slices.Clone(s.carry[min(n, carried):carried])
	s.carry = s.carry[:0]
	s.feed(unused)
	return data[max(0, n-carried):]
}

// parse handles what data starts with and returns the bytes used, or 0 if it
// needs more, which is never the case with much over sockwire.MaxHeaderSize.
func (s *sockStream) parse(data []byte) int {
	switch s.state {
	case handshake:
		return s.parseHandshake(data)
	case hunting:
		return s.hunt(data)
	}
	if err := s.frame.decode(data, s.format); err != nil {
		return s.refuse(err)
	}
	n := len(s.frame.Contents)
	s.startMessage(0)
	return n
}

func (s *sockStream) parseHandshake(data []byte) int {
	var layer decodingLayer
	name := "HELLO"
	switch {
	case len(data) < 4:
		return 0
	case startsWith(data, sockwire.RequestMagic):
		layer, name = new(Acceptor), "ACCEPTOR"
	case startsWith(data, sockwire.HelloMagic) || s.isLNet:
		layer = new(Hello)
	case !s.fromStart:
		s.state = hunting
		return s.hunt(data)
	default:
		if s.flow.from.Port() == sockwire.DefaultPort || s.flow.to.Port() == sockwire.DefaultPort {
			s.d.emitNote(s.when, s.flow, "MALFORMED", "not LNet: the stream starts with %+q", data[:min(len(data), 16)])
		}
		s.state = foreign
		return len(data)
	}
	s.isLNet = true
	if err := layer.DecodeFromBytes(data, gopacket.NilDecodeFeedback); err != nil {
		return s.refuse(err)
	}
	if hello, ok := layer.(*Hello); ok {
		s.state, s.format = framed, sockwire.Format{Version: hello.Version, BigEndian: hello.BigEndian}
	}
	s.d.emit(s.d.begin(s.when, s.flow, name, layer))
	return len(layer.LayerContents())
}

// refuse returns what parse should after a decoder's error.
func (s *sockStream) refuse(err error) int {
	if err == io.ErrUnexpectedEOF {
		return 0
	}
	s.d.emitNote(s.when, s.flow, "MALFORMED", "%v", err)
	s.state = hunting
	return 1
}

// hunt skips to the next place where an LNet frame could start, or parses the
// frame if that is here.
func (s *sockStream) hunt(data []byte) int {
	// Too little of a NOOP can be checked, unless it has a segment to itself.
	if len(data) == sockwire.NoopSize && startsWith(data, uint32(sockwire.FrameNoop)) &&
		s.frame.decode(data, sockwire.Format{BigEndian: data[0] == 0}) == nil && s.frame.Checksum == 0 && s.frame.Cookies[1] != 0 {
		s.startMessage(0)
		return len(data)
	}
	// The type is one byte with three zeros after it or, if big-endian, before.
	const zeros = 3
	for at := 0; ; at++ {
		skipped := bytes.IndexByte(data[at:], byte(sockwire.FrameLNet))
		if skipped < 0 {
			return max(0, len(data)-zeros)
		}
		at += skipped
		undecided := -1
		for _, start := range [...]int{at, at - zeros} {
			if start < 0 || len(data) >= start+4 && !startsWith(data[start:], uint32(sockwire.FrameLNet)) {
				continue
			}
			switch format, err := guessFormat(data[start:]); {
			case err == nil && start > 0:
				return start
			case err == nil:
				s.state, s.format, s.isLNet = framed, format, true
				return s.parse(data)
			case err == io.ErrUnexpectedEOF:
				undecided = start
			}
		}
		if undecided >= 0 {
			return undecided
		}
	}
}

// startMessage awaits the payload of s.frame, and first the bytes that its
// header lacks.
func (s *sockStream) startMessage(lacking int) {
	s.frame.Contents, s.frame.Payload = nil, nil
	s.cut, s.remaining, s.keep = lacking > 0, lacking+int(s.frame.Header.PayloadLength), 0
	if s.began = s.when.time; mayHoldPing(&s.frame.Header) {
		s.keep = wire.MaxPingInfoSize
	} else if mayHoldRPC(&s.frame.Header) {
		s.keep = rpcwire.HeadSize
	}
	if s.remaining == 0 {
		s.emitFrame()
	}
}

// pass notes that n bytes of the payload have gone by.
func (s *sockStream) pass(n int) {
	if s.remaining -= n; s.remaining == 0 {
		s.emitFrame()
	}
}

// finishMessage emits a message whose end will not come.
func (s *sockStream) finishMessage() {
	if s.remaining > 0 {
		s.pass(s.remaining)
	}
}

func (s *sockStream) emitFrame() {
	e := s.d.begin(s.when, s.flow, "NOOP", &s.frame)
	if e.Cut, e.began = s.cut, s.began; s.frame.Noop {
		s.d.emit(e)
	} else {
		s.d.emitMessage(e, &s.frame.Header, s.kept)
	}
	if s.kept = s.kept[:0]; cap(s.kept) > 2*rpcwire.HeadSize {
		s.kept = nil // most streams are idle
	}
}

// miss notes that the capture lacks the next n bytes. Within a payload that
// does no harm.
func (s *sockStream) miss(n int) {
	if s.state == foreign {
		return
	}
	s.salvageHeader()
	s.keep, s.carry = len(s.kept), s.carry[:0]
	if n <= s.remaining {
		s.pass(n)
		return
	}
	n -= s.remaining
	s.finishMessage()
	if s.isLNet && s.state != hunting || s.state == handshake && s.flow.to.Port() == sockwire.DefaultPort {
		s.d.gaps++
		s.d.emitNote(s.when, s.flow, "GAP", "the capture lacks %d bytes here", n)
	}
	s.state = hunting
}

// salvageHeader uses a carried header that got as far as its payload length.
func (s *sockStream) salvageHeader() {
	const typeSpecificSize = 40
	if len(s.carry) == 0 || s.state == handshake {
		return
	}
	padded := append(slices.Clone(s.carry), make([]byte, sockwire.MaxHeaderSize)...)
	format, err := s.format, error(nil)
	if s.state == hunting {
		format, err = guessFormat(padded)
	}
	lacking := format.HeaderSize() - len(s.carry)
	if err != nil || lacking <= 0 || lacking > typeSpecificSize {
		return
	}
	clear(padded[format.HeaderSize()-typeSpecificSize:])
	if s.frame.decode(padded, format) == nil && !s.frame.Noop {
		s.state, s.format, s.isLNet = framed, format, true
		s.d.cuts++
		s.startMessage(lacking)
	}
}
