package roce

import (
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
)

const (
	// standbyTime is how often the standby goroutine looks whether others still read.
	standbyTime = time.Millisecond
	// spinTime is how long a goroutine that has just handled a completion or a packet polls for the next.
	spinTime = 100 * time.Microsecond
	// maxSpinRest is the most waits that go without spinning after a spin in vain.
	maxSpinRest = 256
	// fewPackets is the largest batch whose ACK may wait for the program's answer.
	fewPackets = 32

	ecnBits = 3 // both are set on a packet that met congestion
)

// A reader takes packets from the link and gives them to their queue pairs.
//
// Handing a message from one goroutine to another costs more than receiving it. So
// a goroutine that waits for completions reads the packets itself: it becomes the
// leader, which is the one that may sleep on the link. Others that wait are parked,
// and a leader that wakes one of them steps down for it. When nobody has read for
// a moment, perhaps because a callback blocks, the standby goroutine leads.
type reader struct {
	adapter *adapter
	link    packet.Link

	led     atomic.Bool
	reads   atomic.Uint64 // calls of read
	wakeUps atomic.Uint64 // of parked goroutines

	standby    *time.Timer
	standbySet atomic.Bool
	stopping   atomic.Bool
	stopped    chan struct{}

	// The leader has these to itself.
	maySpin            bool
	spinRest, lastRest int

	mu       sync.Mutex // held while reading
	icrc     rocewire.ICRC
	header   rocewire.Header
	touched  []*qp // have had a packet of this batch
	deferred *qp   // owes an ACK, which the next read sends
}

func (r *reader) start(a *adapter) {
	r.adapter, r.link, r.maySpin = a, a.link, runtime.GOMAXPROCS(0) > 1
	r.standby, r.stopped = time.NewTimer(0), make(chan struct{})
	r.standbySet.Store(true)
	go r.standBy()
}

// stop returns once nobody reads, or ever will. Every cq is closed.
func (r *reader) stop() {
	r.stopping.Store(true)
	r.standby.Reset(0)
	r.link.Interrupt()
	<-r.stopped
	for !r.led.CompareAndSwap(false, true) {
		time.Sleep(standbyTime) // the goroutine of a closed cq is on its way out
	}
	r.mu.Lock()
	r.deferred = nil
	r.mu.Unlock()
}

func (r *reader) standBy() {
	defer close(r.stopped)
	for seen := uint64(0); !r.stopping.Load(); {
		<-r.standby.C
		if reads := r.reads.Load(); reads != seen {
			seen = reads
			r.standby.Reset(standbyTime)
			continue
		}
		r.standbySet.Store(false)
		if r.led.CompareAndSwap(false, true) {
			r.lead(nil)
			r.stepDown()
			seen = r.reads.Load()
		}
	}
}

func (r *reader) stepDown() {
	r.led.Store(false)
	if !r.standbySet.Load() && !r.standbySet.Swap(true) {
		r.standby.Reset(standbyTime)
	}
}

// poll reads one batch on behalf of c, unless another goroutine is reading.
func (r *reader) poll(c *cq) (any bool) {
	if !r.mu.TryLock() {
		return false
	}
	defer r.mu.Unlock()
	if r.led.Load() {
		c = nil // the leader may be asleep, and would not send a deferred ACK
	}
	packets, _ := r.read(c)
	return packets > 0
}

// waitFor leads, if nobody does, and reports whether it has taken c's wake-up.
func (r *reader) waitFor(c *cq) bool {
	if !r.led.CompareAndSwap(false, true) {
		return false
	}
	defer r.stepDown()
	return r.lead(c)
}

// lead reads until c is woken, which it reports, or another goroutine will read.
// The standby goroutine has no c.
func (r *reader) lead(c *cq) (woken bool) {
	spinUntil := r.planSpin(c)
	reads, wakeUps := r.reads.Load(), r.wakeUps.Load()
	for round := 1; !r.stopping.Load(); round++ {
		r.mu.Lock()
		packets, more := r.read(c)
		r.mu.Unlock()
		reads++
		switch {
		case c != nil && c.woken():
			if spinUntil != 0 {
				r.endSpin(now() < spinUntil)
			}
			return true
		case more:
			shareProcessor(round)
		case r.wakeUps.Load() != wakeUps, r.reads.Load() != reads:
			return false
		case packets > 0:
			// The rest of a transfer follows, and waking us would cost its sender more than a packet does.
			if spinUntil != 0 {
				r.endSpin(now() < spinUntil)
			}
			spinUntil = r.planSpin(c)
			shareProcessor(round)
		case spinUntil != 0 && now() < spinUntil:
			yield() // what we wait for may need this processor
		default:
			if spinUntil != 0 {
				r.endSpin(false)
			}
			if spinUntil = 0; r.sleep(c) {
				return true
			}
		}
	}
	return false
}

// shareProcessor lets other goroutines run now and then, since nothing in a read
// tells the scheduler of its system calls.
func shareProcessor(round int) {
	if round%64 == 0 {
		runtime.Gosched()
	}
}

// planSpin returns until when to poll before sleeping, or 0.
func (r *reader) planSpin(c *cq) time.Duration {
	switch {
	case c == nil || !r.maySpin:
	case r.spinRest > 0:
		r.spinRest--
	default:
		return now() + spinTime
	}
	return 0
}

// endSpin makes spins rare while they seldom pay, as on a busy host or a long path.
func (r *reader) endSpin(paid bool) {
	if paid {
		r.lastRest -= (r.lastRest + 7) / 8
	} else {
		r.spinRest, r.lastRest = r.lastRest, min(2*r.lastRest+1, maxSpinRest)
	}
}

func (r *reader) sleep(c *cq) (woken bool) {
	if c != nil {
		c.onLink.Store(true)
		defer c.onLink.Store(false)
		if c.woken() {
			return true
		}
	}
	// With one processor, setting the timer again wakes no thread, and costs less than its firing.
	if !r.maySpin && r.standby.Stop() {
		r.standbySet.Store(false)
	}
	r.link.Wait()
	return false
}

// read handles one batch, with mu held. If it gives c a completion, the ACK may be
// deferred, so that it leaves behind the program's answer and not ahead of it.
func (r *reader) read(c *cq) (packets int, more bool) {
	if r.stopping.Load() {
		return 0, false
	}
	r.reads.Add(1)
	if q := r.deferred; q != nil {
		r.deferred = nil
		q.lockAndTransmit()
	}
	batch, more := r.link.Receive()
	if len(batch) == 0 {
		return 0, more
	}
	at := now()
	for i := range batch {
		packets += r.receiveDatagram(at, &batch[i])
	}
	r.adapter.counters.received.Add(uint64(packets))
	for _, q := range r.touched {
		q.mu.Lock()
		if q.cq == c && q.completed && packets <= fewPackets && !more && r.deferred == nil && q.rc.OwesOnlyACK() {
			r.deferred = q
		} else {
			q.transmit(at)
		}
		q.touched, q.completed = false, false
		q.mu.Unlock()
	}
	clear(r.touched)
	r.touched = r.touched[:0]
	return packets, more
}

func (r *reader) receiveDatagram(at time.Duration, d *packet.Datagram) (packets int) {
	envelope := d.Envelope
	for rest := d.Data; len(rest) > 0 || packets == 0; envelope.ID++ {
		size := min(len(rest), max(d.Segment, 1))
		r.receivePacket(at, d, &envelope, rest[:size])
		rest = rest[size:]
		packets++
	}
	return packets
}

// receivePacket drops in silence whatever is not from the peer of a queue pair.
func (r *reader) receivePacket(at time.Duration, d *packet.Datagram, e *rocewire.Envelope, data []byte) {
	h, count := &r.header, &r.adapter.counters
	payload, err := h.Decode(data, len(data))
	if err != nil || h.Version != 0 || h.PKey|0x8000 != rocewire.DefaultPKey {
		count.malformed.Add(1)
		return
	}
	if !r.checkICRC(d, e, data) {
		count.badICRC.Add(1)
		return
	}
	if h.DestQP == rocewire.CMQP {
		if !r.adapter.receiveMAD(netip.AddrFrom4(e.Src), h, payload) {
			count.malformed.Add(1)
		}
		return
	}
	switch q := r.findQP(h.DestQP); {
	case q == nil:
		count.unknownQP.Add(1)
	case q.peer != e.Src:
		count.badSource.Add(1)
	default:
		if class := uint32(d.Class &^ ecnBits); h.Opcode.IsRequest() && class != count.peerClass.Load() {
			count.peerClass.Store(class)
		}
		if !q.touched {
			q.touched, r.touched = true, append(r.touched, q)
		}
		q.receive(at, h, payload, d.Class&ecnBits == ecnBits)
	}
}

func (r *reader) checkICRC(d *packet.Datagram, e *rocewire.Envelope, data []byte) bool {
	if d.KnowsID {
		return r.icrc.Verify(e, data)
	}
	id, ok := r.icrc.RecoverID(e, data)
	if ok {
		e.ID = id // the next packet of the datagram has the next id
	}
	return ok
}

func (r *reader) findQP(number uint32) *qp {
	if n := len(r.touched); n > 0 && r.touched[n-1].number == number {
		return r.touched[n-1]
	}
	return r.adapter.findQP(number)
}
