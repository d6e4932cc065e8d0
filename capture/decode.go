package capture

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// Event is one thing that a capture shows. It and all that it points to last
// only until the function that was given it returns.
type Event struct {
	// Time and Packet, counted from 1, are those of the packet that completed it.
	Time   time.Time
	Packet int
	// Type is PUT, GET, ACK or REPLY for an LNet message, whichever frame carried
	// it. Otherwise it is the frame's own name: ACCEPTOR, HELLO, NOOP, CONNREQ,
	// CONNACK, REJECT, DISCONNECT, PUT_ACK, PUT_NAK, PUT_DONE or GET_DONE. RESET
	// is a TCP reset, GAP is where the capture lacks bytes that held headers, and
	// MALFORMED is what a receiver would refuse.
	Type     string
	From, To netip.AddrPort
	// Layer is an *Acceptor, *Hello, *Frame, *O2IB, *O2IBReject or *CM, or nil.
	// Payloads are not kept.
	Layer gopacket.Layer
	// Header is nil unless this is an LNet message. If Cut is set, the snap
	// length left only its NIDs, PIDs, type and payload length.
	Header *wire.Header
	Cut    bool
	// Ping is the content of a ping's answer, or of a discovery push.
	Ping *wire.PingInfo
	// Request is what this answers, if the capture holds it: the PUT of an ACK,
	// the GET of a REPLY or GET_DONE, or the PUT that began a Lustre RPC.
	Request *Request
	// RPC is set if the message is the request or a reply of a Lustre RPC. Call is
	// that RPC as known so far, if the capture holds its request; its bulk has it too.
	RPC  *RPC
	Call *Call
	// Note explains a REJECT, RESET, GAP or MALFORMED, in printable ASCII.
	Note string

	began time.Time // when its header passed, if that may be before Time
}

// NIDs returns the NIDs that the event names, either of which may be zero.
func (e *Event) NIDs() (src, dst wire.NID) {
	if e.Header != nil {
		return e.Header.Src, e.Header.Dst
	}
	switch layer := e.Layer.(type) {
	case *Acceptor:
		dst = layer.NID
	case *Hello:
		src, dst = layer.Src.NID, layer.Dst.NID
	case *O2IB:
		src, dst = layer.Src, layer.Dst
	}
	return src, dst
}

// Latency returns the time since the request that the event answers. An early
// reply is no answer.
func (e *Event) Latency() (time.Duration, bool) {
	if e.Request == nil || e.RPC != nil && e.RPC.Kind == RPCEarlyReply {
		return 0, false
	}
	return e.Time.Sub(e.Request.Time), true
}

// Opcode returns that of the RPC to which the event belongs, or UnknownOpcode.
func (e *Event) Opcode() rpcwire.Opcode {
	switch {
	case e.Call != nil:
		return e.Call.Opcode
	case e.RPC != nil && e.RPC.Body != nil:
		return e.RPC.Body.Opcode
	}
	return UnknownOpcode
}

// Request is a message that expects an answer.
type Request struct {
	Time   time.Time
	Packet int
	Header wire.Header

	hop netip.Addr // who sent it on this hop
}

// stamp says which packet something came in.
type stamp struct {
	time   time.Time
	packet int
}

// decoder takes packets through these stages: packet.go strips the link and IP
// layers; tcp.go and sockstream.go, or roce.go, find the frames; emit pairs and
// counts them.
type decoder struct {
	visit func(*Event) error
	err   error // from visit, or from reading
	now   stamp

	streams   recent[flow, *tcpStream]
	heldBytes int
	queues    recent[queueID, *sendQueue]
	cmIDs     recent[cmID, struct{}]
	pairs     pairer
	calls     callTracker
	tally     tally

	gaps, cuts, unknownLinkPackets int
	unknownLink                    linkType
	headless                       int // packets cut within their IP or TCP header
	events                         int

	// Reused for every packet.
	tcp     layers.TCP
	roce    RoCE
	o2ib    O2IB
	event   Event
	rpc     RPC
	message rpcwire.Message
}

func newDecoder(visit func(*Event) error, f Filter) *decoder {
	d := &decoder{visit: visit}
	d.tally.filter, d.tally.opcodes = newFilter(f), map[rpcwire.Opcode]*opcodeTally{}
	d.streams = recent[flow, *tcpStream]{limit: maxStreams, forget: closeStreams}
	d.queues = recent[queueID, *sendQueue]{limit: maxQueues, forget: d.closeQueues}
	d.cmIDs.limit = maxQueues
	d.pairs.init(&d.tally)
	d.calls.init(&d.tally)
	return d
}

// advanceClock starts on the next packet, which need not be the latest.
func (d *decoder) advanceClock(now time.Time) {
	d.now = stamp{now, d.now.packet + 1}
	if d.now.packet == 1 || now.Before(d.tally.Start) {
		d.tally.Start = now
	}
	if now.After(d.tally.End) {
		d.tally.End = now
	}
}

func (d *decoder) finish() *Summary {
	d.streams.forgetAll()
	d.queues.forgetAll()
	d.pairs.waiting.forgetAll()
	d.calls.open.forgetAll()
	s := d.tally.summary()
	d.tally.summarizeCalls(s, s.End)
	s.Packets = d.now.packet
	if d.unknownLinkPackets > 0 {
		s.warnf("%d packets have link type %d, which is not supported; capture on an Ethernet interface, or on \"any\"", d.unknownLinkPackets, d.unknownLink)
	}
	if d.headless > 0 {
		s.warnf("the snap length left too little of %d packets to read them; capture with \"tcpdump -s 0\"", d.headless)
	}
	if d.cuts > 0 {
		s.warnf("the snap length cut %d headers short; capture with \"tcpdump -s 0\" to see them whole", d.cuts)
	}
	if d.gaps > 0 {
		s.warnf("messages may be missing in %d places, where packets were dropped or cut by the snap length", d.gaps)
	}
	if d.events == 0 && len(s.Warnings) == 0 {
		s.warnf("no LNet traffic was found in %d packets; check the interface, the filter and the snap length", s.Packets)
	}
	return s
}

// begin returns the event to fill in and emit.
func (d *decoder) begin(when stamp, f flow, name string, layer gopacket.Layer) *Event {
	d.event = Event{Time: when.time, Packet: when.packet, Type: name, From: f.from, To: f.to, Layer: layer}
	return &d.event
}

func (d *decoder) emit(e *Event) {
	if d.events++; !d.tally.filter.takesEnds(e) {
		return
	}
	d.pairs.observe(e)
	d.calls.observe(e)
	d.tally.count(e)
	if d.visit != nil && d.err == nil && d.tally.filter.shows(e) {
		d.err = d.visit(e)
	}
}

// emitMessage emits an LNet message, given the start of its payload.
func (d *decoder) emitMessage(e *Event, h *wire.Header, payload []byte) {
	const pingMagic = 0x70696e67
	e.Type, e.Header = h.Type.String(), h
	if mayHoldPing(h) && startsWith(payload, pingMagic) {
		if info, err := wire.ParsePingInfo(payload); err == nil {
			e.Ping = &info
		}
	} else if mayHoldRPC(h) && !e.Cut {
		e.RPC = d.readRPC(h, payload)
	}
	d.emit(e)
}

func mayHoldPing(h *wire.Header) bool {
	return h.Type == wire.Reply || h.Type == wire.Put && h.Portal == wire.PingPortal
}

func (d *decoder) emitNote(when stamp, f flow, name, format string, args ...any) {
	e := d.begin(when, f, name, nil)
	e.Note = fmt.Sprintf(format, args...)
	d.emit(e)
}
