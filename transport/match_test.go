package transport_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A twinBuffer is a buffer in the slow, plain model of a portal.
type twinBuffer struct {
	transport.Buffer
	id     transport.BufferID
	memory []byte // what Data should hold
	used   int
	offset int
}

func (b *twinBuffer) has(o transport.Options) bool { return b.Options&o != 0 }

func (b *twinBuffer) exhausted() bool {
	return b.Threshold > 0 && b.used == b.Threshold || b.MaxSize > 0 && b.offset+b.MaxSize > len(b.memory)
}

type twinPortal []*twinBuffer

// take applies the kernel's rules to a message from sender, and returns the buffer
// that takes it, or nil.
func (p twinPortal) take(sender *transport.Node, op transport.Options, r *transport.Request) (b *twinBuffer, offset, length int) {
	loose := slices.DeleteFunc(slices.Clone(p), func(b *twinBuffer) bool { return b.IgnoreBits == 0 })
	exact := slices.DeleteFunc(slices.Clone(p), func(b *twinBuffer) bool { return b.IgnoreBits != 0 })
	for _, b := range slices.Concat(loose, exact) {
		anyNID, anyPID := !b.From.NID.IsValid() || b.From.NID.IsAny(), b.From.PID == 0 || b.From.PID == wire.AnyPID
		if b.exhausted() || !b.has(op) || b.MatchBits|b.IgnoreBits != r.MatchBits|b.IgnoreBits ||
			!anyPID && b.From.PID != sender.ID().PID || !anyNID && !slices.Contains(sender.NIDs(), b.From.NID) {
			continue
		}
		if offset = b.offset; b.has(transport.ManageRemote) {
			offset = int(r.Offset)
		}
		room := len(b.memory) - offset
		if b.MaxSize > 0 {
			room = min(room, b.MaxSize)
		}
		if room < 0 || len(r.Data) > room && !b.has(transport.Truncate) {
			break
		}
		length = min(len(r.Data), room)
		b.used, b.offset = b.used+1, offset+length
		return b, offset, length
	}
	return nil, 0, 0
}

// A matchTrial does random things to a node and to the model.
type matchTrial struct {
	*duo
	*rand.Rand
	senders []*transport.Node
	twin    twinPortal
	taken   int
}

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func (m *matchTrial) bytes(most int) []byte {
	b := make([]byte, m.IntN(most+1))
	for i := range b {
		b[i] = byte(m.Uint32())
	}
	return b
}

func (m *matchTrial) attachOne(tag int) {
	from := oneOf(m.Rand, m.senders...)
	b := &twinBuffer{memory: m.bytes(40), Buffer: transport.Buffer{
		Portal: testPortal, Tag: tag, Handler: m.record, Before: m.IntN(3) == 0,
		MatchBits: oneOf[uint64](m.Rand, 0, 1, 2, 1<<63), IgnoreBits: oneOf[uint64](m.Rand, 0, 0, 1, 1<<63|2),
		Threshold: oneOf(m.Rand, -1, 0, 1, 2, 3),
		Options:   oneOf(m.Rand, transport.OpPut, transport.OpGet, transport.OpPut|transport.OpGet),
		From: wire.ProcessID{
			NID: oneOf(m.Rand, wire.NID{}, wire.AnyNID(), oneOf(m.Rand, from.NIDs()...)),
			PID: oneOf(m.Rand, 0, wire.AnyPID, from.ID().PID),
		},
	}}
	for _, option := range []transport.Options{transport.ManageRemote, transport.Truncate, transport.AckDisable, transport.Retain} {
		b.Options |= oneOf(m.Rand, 0, 0, option)
	}
	b.Data, b.MaxSize = bytes.Clone(b.memory), oneOf(m.Rand, 0, 0, min(12, len(b.memory)))
	real := b.Buffer
	if cut := m.IntN(len(b.Data) + 1); m.IntN(2) == 0 {
		real.Data, real.Segments = nil, [][]byte{b.Data[:cut], nil, b.Data[cut:]}
	}
	var err error
	if b.id, err = m.server.Attach(real); err != nil {
		m.t.Fatal(err)
	}
	if b.Before {
		m.twin = slices.Insert(m.twin, 0, b)
	} else {
		m.twin = append(m.twin, b)
	}
}

func (m *matchTrial) remove(b *twinBuffer) {
	m.twin = slices.DeleteFunc(m.twin, func(other *twinBuffer) bool { return other == b })
	expectError(m.t, "a second Unlink", m.server.Unlink(b.id), transport.ErrNotFound)
}

func (m *matchTrial) unlinkOne() {
	b := oneOf(m.Rand, m.twin...)
	expectError(m.t, "Unlink", m.server.Unlink(b.id), nil)
	m.expectEvents(fmt.Sprint(b.Tag, ": UNLINK unlinked"))
	m.remove(b)
}

func (m *matchTrial) sendOne() {
	sender, r := oneOf(m.Rand, m.senders...), m.request(m.bytes(16))
	r.MatchBits, r.Offset, r.Source = oneOf[uint64](m.Rand, 0, 1, 2, 3, 1<<63), m.Uint32N(44), oneOf(m.Rand, sender.NIDs()...)
	op, kind, start := transport.OpPut, transport.EventPut, sender.StartPut
	if m.IntN(2) == 0 {
		op, kind, start = transport.OpGet, transport.EventGet, sender.StartGet
	}
	f := launch(m.t, start, r)
	b, offset, length := m.twin.take(sender, op, &r)
	if b == nil || op == transport.OpPut && b.has(transport.AckDisable) {
		f.expectWaiting(m.t)
		sender.Cancel(&f.Op)
		f.expect(m.t, 0, transport.ErrCanceled)
	} else {
		f.expect(m.t, length, nil)
	}
	if b == nil {
		m.expectEvents()
		return
	}
	m.taken++
	last := b.exhausted() && !b.has(transport.Retain)
	m.expectEvents(describeEvent(transport.Event{Kind: kind, Tag: b.Tag, Offset: offset, Length: length, Requested: len(r.Data), Unlinked: last}))
	if op == transport.OpPut {
		copy(b.memory[offset:], r.Data[:length])
	}
	if !bytes.Equal(b.Data, b.memory) || !bytes.Equal(r.Data[:length], b.memory[offset:][:length]) {
		m.t.Fatalf("after a %v of %x the buffer holds %x, want %x", kind, r.Data, b.Data, b.memory)
	}
	if last {
		m.remove(b)
	}
}

func TestMatchingAgreesWithAPlainTwin(t *testing.T) {
	for seed := range uint64(10) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
				m := &matchTrial{duo: d, Rand: rand.New(rand.NewPCG(seed, 0))}
				// One with two NIDs, one that shares its PID, and one that does not.
				m.senders = []*transport.Node{d.Node("tcp", "tcp"), d.Node("tcp"), d.client}
				for step := range 600 {
					switch choice := m.IntN(10); {
					case choice < 2 || len(m.twin) == 0:
						m.attachOne(step)
					case choice == 2 || len(m.twin) > 10:
						m.unlinkOne()
					default:
						m.sendOne()
					}
				}
				if got := d.server.Stats().Buffers; got != len(m.twin) || m.taken < 50 {
					t.Errorf("%d buffers are left, want %d; %d messages matched", got, len(m.twin), m.taken)
				}
			})
		})
	}
}

func TestTooLongStopsTheSearch(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		d.attach(transport.Buffer{Data: make([]byte, 2), Tag: "small"})
		d.attach(transport.Buffer{Data: make([]byte, 9), Tag: "large"})
		d.put("abc").expectWaiting(t)
		d.put("ab").expect(t, 2, nil)
		d.expectEvents("small: PUT 2/2 at 0")
	})
}

func TestIgnoreBitsComeFirst(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		d.attach(transport.Buffer{Threshold: 1, Tag: "exact", Before: true})
		d.attach(transport.Buffer{Threshold: 1, Tag: "loose", IgnoreBits: 1})
		d.attach(transport.Buffer{Threshold: 1, Tag: "loose, before", IgnoreBits: 1, Before: true})
		for _, tag := range []string{"loose, before", "loose", "exact"} {
			d.put("").expect(t, 0, nil)
			d.expectEvents(tag + ": PUT 0/0 at 0 unlinked")
		}
	})
}

func TestRequestBufferFillsWithoutAlignment(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		memory := make([]byte, 10)
		d.attach(transport.Buffer{Data: memory, MaxSize: 4})
		d.put("12345").expectWaiting(t)
		for _, text := range []string{"abc", "def", "g"} {
			d.put(text).expect(t, len(text), nil)
		}
		d.expectEvents("PUT 3/3 at 0", "PUT 3/3 at 3", "PUT 1/1 at 6 unlinked")
		if got := string(memory[:7]); got != "abcdefg" {
			t.Errorf("the buffer holds %q", got)
		}
	})
}

func TestOffsetPastTheEndIsDropped(t *testing.T) {
	onDuos(t, func(t *testing.T, d *duo) {
		d.attach(transport.Buffer{Data: make([]byte, 8), Options: transport.OpPut | transport.OpGet | transport.ManageRemote | transport.Truncate})
		for _, offset := range []uint32{9, 1 << 31, 1<<32 - 1} {
			r := d.request(make([]byte, 4))
			r.Offset = offset
			launch(t, d.client.StartPut, r).expectWaiting(t)
			launch(t, d.client.StartGet, r).expectWaiting(t)
		}
		d.expectEvents()
	})
}

func TestEventNamesEveryParty(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		router, far := d.Router("tcp", "o2ib"), d.Node("o2ib", "o2ib")
		memory := make([]byte, 8)
		id := d.attach(transport.Buffer{Data: memory, MatchBits: 0x70, IgnoreBits: 0xf, Options: transport.ManageRemote})
		r := d.request([]byte("hi"))
		r.Source, r.MatchBits, r.HdrData, r.Offset = far.NIDs()[1], 0x77, 1<<63|5, 3
		launch(t, far.StartPut, r).expect(t, 2, nil)

		e := d.takeEvents()[0]
		got := fmt.Sprint(e.Initiator, e.Source.NID, e.Sender, e.Target, e.Portal, e.MatchBits, e.HdrData, e.Buffer == id, string(e.Data), cap(e.Data))
		want := fmt.Sprint(far.ID(), r.Source, router.ID(), d.server.ID(), testPortal, 0x77, r.HdrData, true, "hi", 2)
		if got != want {
			t.Errorf("the event has\n%s, want\n%s", got, want)
		}
		if primary := d.server.PrimaryNID(r.Source); primary != far.ID().NID {
			t.Errorf("the primary NID of %v is %v", r.Source, primary)
		}
		for nid, want := range map[wire.NID]int{d.server.ID().NID: 0, wire.LoopbackNID(): 0, router.ID().NID: 1, r.Source: 2} {
			if path, err := d.server.Explain(nid); path.Distance != want || err != nil {
				t.Errorf("the distance to %v is %d, %v; want %d", nid, path.Distance, err, want)
			}
		}
	})
}

// A client that does not listen can be reached only where it has connected.
func TestBackReachesEveryKindOfSender(t *testing.T) {
	onDuo(t, "tcp", transport.Config{}, func(t *testing.T, d *duo) {
		d.server = d.Node("tcp", "tcp", "tcp1")
		d.Router("tcp", "o2ib")
		d.Router("tcp", "o2ib")
		d.attach(transport.Buffer{})
		for _, sender := range []*transport.Node{d.client, d.Client("tcp", "tcp1"), d.Node("tcp", "tcp1"), d.Client("o2ib"), d.server} {
			offer(t, sender, make([]byte, 1))
			for range 4 {
				launch(t, sender.StartPut, d.request(nil)).expect(t, 0, nil)
				back := d.takeEvents()[0].Back()
				back.Portal, back.Ack = testPortal, true
				launch(t, d.server.StartPut, back).expect(t, 0, nil)
				d.takeEvents()
			}
		}
	})
}
