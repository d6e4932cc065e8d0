package rc

import (
	"bytes"
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// faults are what a simulated network does to packets.
type faults struct {
	loss, duplication, reordering, marking float64
	delay                                  time.Duration
	cutAt                                  time.Duration // from when nothing passes, or 0
	dropsSegmented                         bool
}

type flight struct {
	at time.Duration
	to *side
	sentPacket
}

// A side sends a series of messages, and checks those of its peer. A message is a
// SEND, or a WRITE and then a SEND that says so.
type side struct {
	*end
	peer      *side
	messages  [][]byte
	writes    []bool
	posted    int
	completed int
	received  int
	buffers   [][]byte
	failure   verbs.Status
}

type simulation struct {
	faults
	random  *rand.Rand
	now     time.Duration
	sides   [2]*side
	flights []flight // by time
}

func newSimulation(t testing.TB, seed uint64, messages int, f func(*rand.Rand) faults) *simulation {
	random := rand.New(rand.NewPCG(seed, 0))
	s := &simulation{faults: f(random), random: random, now: time.Second}
	terms := testTerms()
	terms.MTU, terms.JoinACKs = 256<<random.IntN(5), seed%2 == 0
	terms.Segments = []int{1, 3, 15}[seed%3]
	terms.SendPSN, terms.RecvPSN = rocewire.Mask24-random.Uint32N(40), rocewire.Mask24-random.Uint32N(40)
	for i := range s.sides {
		d := &side{end: newEnd(t, terms)}
		d.memory, d.room = nil, random.IntN(2)*random.IntN(40)
		terms.SendPSN, terms.RecvPSN = terms.RecvPSN, terms.SendPSN
		for range messages {
			write := random.IntN(3) == 0
			size := []int{0, 1, terms.MTU - 1, terms.MTU, terms.MTU + 1, random.IntN(4 * terms.MTU)}[random.IntN(6)]
			if write && random.IntN(4) == 0 {
				size = random.IntN(40_000)
			}
			data := make([]byte, size)
			_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32()), byte(i)}).Read(data)
			d.messages, d.writes = append(d.messages, data), append(d.writes, write)
		}
		s.sides[i] = d
	}
	for i, d := range s.sides {
		d.peer = s.sides[1-i]
		d.memory = make([]byte, d.peer.offset(messages))
	}
	return s
}

// offset returns where in the peer's memory a message is written.
func (d *side) offset(message int) (at int) {
	for i := range message {
		if d.writes[i] {
			at += len(d.messages[i])
		}
	}
	return at
}

func (d *side) post(random *rand.Rand) {
	for ; d.posted < len(d.messages) && d.SendRoom() >= 2 && random.IntN(8) > 0; d.posted++ {
		send := verbs.Send{ID: uint64(d.posted), Data: d.messages[d.posted], Signal: true}
		if d.writes[d.posted] {
			d.PostSend(&verbs.Send{ID: send.ID, Op: verbs.OpWrite, Data: send.Data, Remote: verbs.Remote{Addr: testBase + uint64(d.offset(d.posted)), Key: testKey}}, verbs.Success)
			send.Data = nil
		}
		send.Inline = len(send.Data) <= 64
		d.PostSend(&send, verbs.Success)
	}
	for len(d.buffers) < len(d.peer.messages) && d.RecvRoom() > 0 && random.IntN(4) > 0 {
		b := make([]byte, 4*d.terms.MTU)
		d.PostRecv(&verbs.Recv{ID: recvID | uint64(len(d.buffers)), Data: b}, verbs.Success)
		d.buffers = append(d.buffers, b)
	}
}

func (d *side) checkCompletions() {
	for _, c := range d.done {
		i := int(c.ID &^ recvID)
		switch {
		case c.Status != verbs.Success:
			d.failure = cmp.Or(d.failure, c.Status)
		case d.failure != verbs.Success:
			d.t.Fatalf("%+v follows the failure %v", c, d.failure)
		case c.ID&recvID == 0:
			if i != d.completed || d.peer.resp.head <= i {
				d.t.Fatalf("send %d completed after %d others, and the peer has %d", i, d.completed, d.peer.resp.head)
			}
			d.completed++
		default:
			got, want := d.buffers[i][:c.Bytes], d.peer.messages[i]
			if d.peer.writes[i] {
				got = d.memory[d.peer.offset(i):][:len(want)]
			}
			if i != d.received || !bytes.Equal(got, want) {
				d.t.Fatalf("message %d came after %d others, or changed", i, d.received)
			}
			d.received++
		}
	}
	d.done = d.done[:0]
}

func (s *simulation) chance(p float64) bool { return s.random.Float64() < p }

func (s *simulation) launch(from *side, p sentPacket) {
	for again := true; again; again = s.chance(s.duplication) {
		if s.chance(s.loss) || s.cutAt != 0 && s.now >= s.cutAt || s.dropsSegmented && p.joined {
			continue
		}
		at := s.now + s.delay
		if s.chance(s.reordering) {
			at += time.Duration(s.random.Int64N(int64(4*s.delay + 10*time.Millisecond)))
		}
		i, _ := slices.BinarySearchFunc(s.flights, at+1, func(f flight, at time.Duration) int { return cmp.Compare(f.at, at) })
		s.flights = slices.Insert(s.flights, i, flight{at, from.peer, p})
	}
}

// run goes on until each side has failed, or has had all its messages acknowledged.
func (s *simulation) run() {
	for over := false; !over; {
		for ; len(s.flights) > 0 && s.flights[0].at <= s.now; s.flights = s.flights[1:] {
			f := s.flights[0]
			f.to.Receive(s.now, &f.Header, f.payload, s.chance(s.marking))
		}
		next := s.now + 50*time.Millisecond
		over = true
		for _, d := range s.sides {
			d.post(s.random)
			for _, p := range d.transmit(s.now) {
				s.launch(d, p)
			}
			d.checkCompletions()
			next = min(next, cmp.Or(d.Deadline(), next))
			over = over && (d.failure != verbs.Success || d.completed == len(d.messages))
		}
		if len(s.flights) > 0 {
			next = min(next, s.flights[0].at)
		}
		if s.now = next; s.now > time.Hour {
			s.sides[0].t.Fatalf("no end in sight with %+v", s.faults)
		}
	}
}

func anyFaults(random *rand.Rand) faults {
	some := func(most float64) float64 { return float64(random.IntN(2)) * random.Float64() * most }
	return faults{
		loss: some(0.15), duplication: some(0.2), reordering: some(0.2), marking: some(0.2),
		delay: time.Microsecond << random.IntN(15), dropsSegmented: random.IntN(10) == 0,
	}
}

func checkEveryByteArrivesOnce(t testing.TB, seed uint64) {
	s := newSimulation(t, seed, 60, anyFaults)
	s.run()
	for _, d := range s.sides {
		if d.failure != verbs.Success || d.received != len(d.peer.messages) || d.stored != len(d.memory) {
			t.Fatalf("with %+v: %v; %d messages came, and %d bytes were stored of %d", s.faults, d.failure, d.received, d.stored, len(d.memory))
		}
	}
}

func TestEveryByteArrivesOnce(t *testing.T) {
	for seed := range uint64(150) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { checkEveryByteArrivesOnce(t, seed) })
	}
}

func TestCutFailsWithRetriesExceeded(t *testing.T) {
	for seed := range uint64(30) {
		s := newSimulation(t, seed, 200, func(random *rand.Rand) faults {
			f := anyFaults(random)
			f.cutAt = time.Second + time.Duration(random.IntN(4))*f.delay + 1
			return f
		})
		s.run()
		for _, d := range s.sides {
			if took := s.now - s.cutAt; d.failure != verbs.RetriesExceeded || took < 3900*time.Millisecond || took > 5*time.Second {
				t.Fatalf("seed %d: %v, %v after the cut", seed, d.failure, took)
			}
		}
	}
}

func TestSegmentationIsTurnedOffOnlyIfItFails(t *testing.T) {
	for _, drops := range []bool{false, true} {
		s := newSimulation(t, 1, 200, func(*rand.Rand) faults { return faults{delay: time.Millisecond, loss: 0.01, dropsSegmented: drops} })
		s.run()
		if d := s.sides[0]; d.req.segmentation.off() != drops || d.failure != verbs.Success {
			t.Errorf("segmented packets are dropped: %v; segmentation is %+v; %v", drops, d.req.segmentation, d.failure)
		}
	}
}

// FuzzQP has a peer that sends anything. Whatever it does, each request completes
// once and in order, and only packets that an adapter would take are sent.
func FuzzQP(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x09\x01\x00\x00\x01\x03\x04\x00\x00\x04\x00\x1f\x00\x05\x20\x00\x00"))
	f.Add([]byte("\x00\x01\x00\xff\x04\x01\x60\x00\x03\x06\x00\x02\x03\x08\x01\x02\x04\x02\x2c\x00\x05\xff\x00\x00"))
	f.Fuzz(func(t *testing.T, script []byte) {
		terms := testTerms()
		terms.Segments = 1 + len(script)%4*2
		e, now := newEnd(t, terms), time.Second
		var posted [2]uint64 // sends and receives
		for step := range slices.Chunk(script[:len(script)&^3], 4) {
			a, b, c := step[1], step[2], step[3]
			switch step[0] % 7 {
			case 0:
				if e.SendRoom() > 0 {
					e.PostSend(&verbs.Send{ID: posted[0], Op: verbs.Op(a % 4), Signal: true, Data: make([]byte, 64*int(c))}, verbs.Status(b/255))
					posted[0]++
				}
			case 1, 2:
				if e.RecvRoom() > 0 {
					e.PostRecv(&verbs.Recv{ID: recvID | posted[1], Data: make([]byte, 1+128*int(c))}, verbs.Status(b/255))
					posted[1]++
				}
			case 3:
				h := rocewire.Header{
					Opcode: rocewire.Opcode(a), PSN: e.resp.expected + uint32(int8(b)/4), AckReq: b&1 != 0, Migrated: b&2 != 0,
					Addr: testBase + 20000*uint64(c>>5), Key: testKey + uint32(c/255), Length: 128 * uint32(c>>2&7),
				}
				e.Receive(now, &h, make([]byte, 128*int(c&3)), b&3 == 3)
			case 4:
				e.take(now, answer(b, int(e.req.acked)+int(int8(a))))
			case 5:
				now += time.Duration(a) * time.Duration(a) * 20 * time.Microsecond
			case 6:
				e.room = int(a % 8)
			}
			e.transmit(now)
		}
		e.Fail()
		var completed [2]uint64
		for _, c := range e.done {
			if queue := c.ID >> 63; c.ID&^recvID == completed[queue] {
				completed[queue]++
			}
		}
		if completed != posted || uint64(len(e.done)) != posted[0]+posted[1] {
			t.Fatalf("posted %v, and got %+v", posted, e.done)
		}
	})
}
