package capture

import (
	"cmp"
	"slices"
	"time"

	"github.com/google/gopacket/layers"

	"github.com/lnetgo/lnetgo/internal/sockwire"
)

// The bounds on memory. A stream that is forgotten is joined again midway, and
// a hole that outlasts the room behind it counts as lost.
const (
	maxStreams      = 1 << 15
	maxHeldInAll    = 64 << 20
	maxHeldByStream = 8 << 20
	heldOverhead    = 512 // charged to each segment, which bounds their number

	// A hole that the receiver has acknowledged is lost once both of these have
	// passed. Until then the capture may only have the packets out of order.
	lostAfterTime    = time.Second
	lostAfterPackets = 32
)

// segment is a piece of a stream. The snap length took its last lost bytes.
type segment struct {
	seq  uint32
	data []byte
	lost int
	when stamp
}

// tcpStream puts one direction of a connection in order. Unlike gopacket's
// assemblers it knows that what the snap length cut will never come.
type tcpStream struct {
	sockStream
	firstPacket     int
	start, next     uint32 // sequence numbers
	acked           uint32 // by the receiver, as far as we have seen
	reset, finished bool
	seen            time.Time
	held            []segment // those beyond a hole, in order
	heldBytes       int
	opposite        *tcpStream
}

// ahead is how far seq lies after base, with sequence numbers wrapping.
func ahead(seq, base uint32) int { return int(int32(seq - base)) }

func (d *decoder) handleTCP(f flow, tcp *layers.TCP, lost int) {
	seg := segment{tcp.Seq, tcp.Payload, lost, d.now}
	if tcp.SYN {
		seg.seq++
	}
	s, known := d.streams.get(f)
	if !known || tcp.SYN && seg.seq != s.start || !tcp.RST && s.isSuccessor(&seg) {
		if known {
			s.close()
		}
		s = d.openStream(f, seg.seq, tcp.SYN)
	}
	s.seen, s.finished = d.now.time, s.finished || tcp.FIN
	// A keep-alive probe lies one below the next byte, so a stream that was joined at
	// one seems to start a byte early.
	if !s.fromStart && s.next == s.start && seg.seq == s.start+1 {
		s.next++
		s.deliverHeld()
	}
	if opposite := s.opposite; opposite != nil && tcp.ACK {
		if ahead(tcp.Ack, opposite.acked) > 0 {
			opposite.acked = tcp.Ack
		}
		opposite.giveUpHoles()
	}
	if tcp.RST {
		s.noteReset()
	} else if len(seg.data)+lost > 0 && s.state != foreign {
		s.add(seg)
	}
}

// isSuccessor reports whether seg is of a later connection, whose SYN the capture
// lacks. LNet uses the same few ports again and again.
func (s *tcpStream) isSuccessor(seg *segment) bool {
	const far, silence = 2 * maxHeldByStream, 2 * time.Minute
	distance := ahead(seg.seq, s.next)
	return max(distance, -distance) > far && (s.reset || s.finished || seg.when.time.Sub(s.seen) > silence)
}

func (d *decoder) openStream(f flow, seq uint32, fromStart bool) *tcpStream {
	s := &tcpStream{firstPacket: d.now.packet, start: seq, next: seq, acked: seq}
	s.sockStream = sockStream{d: d, flow: f, fromStart: fromStart}
	if opposite, ok := d.streams.get(f.reverse()); ok {
		if opposite.opposite != nil {
			opposite.opposite.opposite = nil
		}
		s.opposite, opposite.opposite = opposite, s
	}
	d.streams.put(f, s)
	return s
}

func (s *tcpStream) noteReset() {
	answersSYN := s.opposite != nil && s.opposite.fromStart && s.opposite.next == s.opposite.start && !s.fromStart
	switch {
	case s.reset:
	case answersSYN && s.flow.from.Port() == sockwire.DefaultPort:
		s.d.emitNote(s.d.now, s.flow, "RESET", "connection refused: nothing listens there, or a firewall rejects it")
	case s.isLNet || s.opposite != nil && s.opposite.isLNet:
		s.d.emitNote(s.d.now, s.flow, "RESET", "connection reset")
	}
	s.reset = true
}

func (s *tcpStream) add(seg segment) {
	if ahead(seg.seq, s.next) <= 0 {
		s.deliver(seg)
		s.deliverHeld()
		return
	}
	at, _ := slices.BinarySearchFunc(s.held, seg, func(a, b segment) int { return cmp.Compare(a.seq-s.next, b.seq-s.next) })
	seg.data = slices.Clone(seg.data)
	s.held = slices.Insert(s.held, at, seg)
	s.charge(len(seg.data) + heldOverhead)
	s.giveUpHoles()
}

func (s *tcpStream) charge(bytes int) {
	s.heldBytes += bytes
	s.d.heldBytes += bytes
}

// deliver hands on the part of seg that is new.
func (s *tcpStream) deliver(seg segment) {
	old := ahead(s.next, seg.seq)
	fresh := len(seg.data) + seg.lost - old
	if old < 0 || fresh <= 0 {
		return
	}
	// A frame is complete only once the hole before it is filled.
	if seg.when.packet > s.when.packet {
		s.when = seg.when
	}
	data := seg.data[min(old, len(seg.data)):]
	s.next += uint32(fresh)
	s.feed(data)
	if fresh > len(data) {
		s.miss(fresh - len(data))
	}
}

func (s *tcpStream) deliverHeld() {
	for len(s.held) > 0 && ahead(s.held[0].seq, s.next) <= 0 {
		seg := s.held[0]
		s.held[0], s.held = segment{}, s.held[1:]
		s.charge(-len(seg.data) - heldOverhead)
		s.deliver(seg)
	}
}

func (s *tcpStream) giveUpHoles() {
	for len(s.held) > 0 {
		first := &s.held[0]
		received := ahead(s.acked, first.seq) >= 0 && s.d.now.time.Sub(first.when.time) > lostAfterTime &&
			s.d.now.packet-first.when.packet > lostAfterPackets
		if !received && s.heldBytes <= maxHeldByStream && s.d.heldBytes <= maxHeldInAll {
			return
		}
		s.skipHole()
	}
}

func (s *tcpStream) skipHole() {
	first := s.held[0]
	if s.when.packet == 0 {
		s.when = first.when
	}
	s.miss(int(first.seq - s.next))
	s.next = first.seq
	s.deliverHeld()
}

// close gives out all that the stream still holds.
func (s *tcpStream) close() {
	for len(s.held) > 0 {
		s.skipHole()
	}
	s.finishMessage()
}

func closeStreams(streams []*tcpStream) {
	slices.SortFunc(streams, func(a, b *tcpStream) int { return a.firstPacket - b.firstPacket })
	for _, s := range streams {
		s.close()
	}
}
