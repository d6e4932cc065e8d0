package rdma

import (
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// An oldKernel scripts the handshake and the credits of a Lustre release that
// cannot run in a guest, at nidB. It receives, and sends nothing of its own accord.
type oldKernel struct {
	*script
	peerCredits, highWater, frags uint16
	// clampsHighWater keeps the mark below the agreed depth, as from 2.12.3.
	clampsHighWater bool

	complaints int // lines that its console would show
	holding    atomic.Bool
	messages   chan *o2ibwire.Msg // IMMEDIATEs
	pings      atomic.Int32
}

var oldReleases = map[string]func(*rig, uint16) *oldKernel{
	"2.10":             func(r *rig, credits uint16) *oldKernel { return r.oldKernel(credits, 256, false) },
	"2.10/MapOnDemand": func(r *rig, credits uint16) *oldKernel { return r.oldKernel(credits, 32, false) },
	"2.14":             func(r *rig, credits uint16) *oldKernel { return r.oldKernel(credits, 256, true) },
}

func (r *rig) oldKernel(peerCredits, frags uint16, clamps bool) *oldKernel {
	k := &oldKernel{
		script: r.script(nidB), peerCredits: peerCredits, highWater: peerCredits / 2, frags: frags,
		clampsHighWater: clamps, messages: make(chan *o2ibwire.Msg, 1024),
	}
	k.recvs = 2*uint64(peerCredits) + 2
	return k
}

func (k *oldKernel) limits() o2ibwire.ConnParams {
	return o2ibwire.ConnParams{QueueDepth: k.peerCredits, MaxFrags: k.frags, MaxMsgSize: o2ibwire.MaxMsgSize}
}

// answer rejects requests until one is within its limits, and returns that connection.
func (k *oldKernel) answer() *line {
	for {
		l := k.next()
		reject := o2ibwire.Reject{Incarnation: k.local.Stamp, Params: k.limits()}
		switch m := &l.request; {
		case m.Dst.Stamp != 0 && m.Dst.Stamp != k.local.Stamp:
			reject.Why = o2ibwire.RejectStale
		case m.Params.QueueDepth > k.peerCredits:
			reject.Why = o2ibwire.RejectQueueDepth
		case m.Params.MaxFrags > k.frags:
			reject.Why = o2ibwire.RejectFragments
		default:
			k.serve(l.accept(nil), m.Params.QueueDepth)
			return l
		}
		k.complaints++
		l.reject(reject)
	}
}

// connect dials a node, and dials again with the depth that a reject offers.
func (k *oldKernel) connect(to *node) *line {
	for m := (o2ibwire.Msg{Type: o2ibwire.ConnReq, Src: k.local, Dst: o2ibwire.Endpoint{NID: to.nid}, Params: k.limits()}); ; {
		l, ack, reject := k.ask(to.nid, k.encode(&m))
		if reject == nil {
			equal(k.rig, "the CONNACK", ack.Params, m.Params)
			k.serve(l, m.Params.QueueDepth)
			synctest.Wait()
			return l
		}
		equal(k.rig, "the reason", reject.Why, o2ibwire.RejectQueueDepth)
		m.Params.QueueDepth, m.Dst.Stamp = reject.Params.QueueDepth, reject.Incarnation
	}
}

// serve returns credits with its answers, and unasked only at the high-water mark.
func (k *oldKernel) serve(l *line, depth uint16) {
	mark := k.highWater
	if k.clampsHighWater {
		mark = min(mark, depth-1)
	}
	var server sync.WaitGroup
	k.Cleanup(func() {
		_ = l.id.Close()
		server.Wait()
	})
	server.Go(func() {
		var owed, held uint16
		send := func(m o2ibwire.Msg) {
			m.Credits, owed = uint8(owed), 0
			_ = l.sendBytes(l.encode(l.addressed(m)))
		}
		for {
			var m *o2ibwire.Msg
			select {
			case m = <-l.inbox:
			case <-l.id.Done():
				return
			}
			if m.Type == o2ibwire.Immediate {
				k.messages <- m
				held++
			}
			if !k.holding.Load() {
				owed, held = owed+held, 0
			}
			if h := m.Header; m.Type == o2ibwire.GetReq && h.Portal == wire.PingPortal && h.MatchBits == wire.PingMatchBits {
				k.pings.Add(1)
				send(o2ibwire.Msg{Type: o2ibwire.GetDone, Cookie: m.Cookie})
				owed++
			}
			if owed >= mark {
				send(o2ibwire.Msg{Type: o2ibwire.Noop})
			}
		}
	})
}

const streamLength = 300

// startStream sends messages that draw no answer, and so bring back no credit.
func startStream(a *node) {
	for i := range streamLength {
		a.send(a.tx([]wire.MsgType{wire.Put, wire.Ack}[i%2], nidB, nil))
	}
}

func (k *oldKernel) receivesStream(a *node) {
	k.Helper()
	for range streamLength {
		k.succeeds(a.sent())
		next(k.rig, "a message", k.messages)
	}
	none(k.rig, "report", a.paths)
}

func TestOneWayTrafficToOldReleases(t *testing.T) {
	for release, newKernel := range oldReleases {
		for _, test := range []struct{ setting, peerCredits, depth int }{{0, 8, 8}, {0, 32, 32}, {0, 128, 128}, {64, 16, 16}, {8, 32, 8}, {16, 128, 16}} {
			check := func(a *node, k *oldKernel) {
				k.receivesStream(a)
				equal(a.rig, "queue_depth", a.counter("queue_depth"), test.depth)
				if test.depth == test.peerCredits {
					equal(a.rig, "the number of credit requests", k.pings.Load(), 0)
				}
			}
			subtest(t, fmt.Sprint(release, "/WeDial", test), func(r *rig) {
				a, k := r.openWith(&Driver{QueueDepth: test.setting}, nidA), newKernel(r, uint16(test.peerCredits))
				startStream(a)
				k.answer()
				check(a, k)
			})
			subtest(t, fmt.Sprint(release, "/ItDials", test), func(r *rig) {
				a, k := r.openWith(&Driver{QueueDepth: test.setting}, nidA), newKernel(r, uint16(test.peerCredits))
				k.connect(a)
				startStream(a)
				check(a, k)
			})
		}
	}
}

func TestOldReleaseGetsNoMoreThanHalfOfTheMemory(t *testing.T) {
	onModel(t, func(r *rig) {
		r.host(nidA).SetMemlock(4 << 20)
		a, k := r.open(nidA), r.oldKernel(128, 256, false)
		startStream(a)
		k.answer()
		k.receivesStream(a)
		equal(r, "queue_depth", a.counter("queue_depth"), kernelDepth)
	})
}

// A router holds messages, and their credits, while it has no buffer for them.
func TestOldReleaseThatHoldsMessages(t *testing.T) {
	onModel(t, func(r *rig) {
		a, k := r.openWith(&Driver{QueueDepth: 8}, nidA), r.oldKernel(32, 256, false)
		k.holding.Store(true)
		startStream(a)
		k.answer()
		time.Sleep(time.Second)
		if pings := k.pings.Load(); pings > int32(time.Second/tickTime)+1 {
			r.Errorf("%d credit requests in a second", pings)
		}
		k.holding.Store(false)
		k.receivesStream(a)
	})
}

func TestLimitsAreRemembered(t *testing.T) {
	redial := func(a *node, k *oldKernel) o2ibwire.ConnParams {
		a.put(nidB, nil)
		l := k.answer()
		a.succeeds(a.sent())
		_ = l.id.Close()
		a.lost()
		return l.request.Params
	}
	for name, test := range map[string]struct {
		setting int
		frags   uint16
	}{"Fragments": {0, 256}, "Depth": {64, 257}, "Both": {64, 256}} {
		subtest(t, name, func(r *rig) {
			a, k := r.openWith(&Driver{QueueDepth: test.setting}, nidA), r.oldKernel(16, test.frags, true)
			for range 3 {
				equal(r, "the parameters", redial(a, k), k.limits())
			}
			equal(r, "its complaints", k.complaints, 1)

			// It is upgraded and tuned anew.
			k.local.Stamp++
			k.peerCredits, k.frags = 64, 257
			for range 2 {
				equal(r, "the parameters", redial(a, k), connParams(max(test.setting, kernelDepth)))
			}
			equal(r, "its complaints", k.complaints, 2)
		})
	}
	subtest(t, "FromItsOwnDial", func(r *rig) {
		a, k := r.open(nidA), r.oldKernel(32, 256, false)
		l := k.connect(a)
		_ = l.id.Close()
		a.lost()
		equal(r, "the parameters", redial(a, k), k.limits())
		equal(r, "its complaints", k.complaints, 0)
	})
	subtest(t, "UpToABound", func(r *rig) {
		a := r.open(nidA)
		for i := range maxKnownLimits + 100 {
			nid := wire.NIDFromAddr(nidA.Net(), netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)}))
			a.ni.rememberLimits(nid, peerLimits{kernelStamp, 8, 256})
		}
		equal(r, "the number remembered", len(a.ni.knownLimits), maxKnownLimits)
	})
}

// A kernel reaches an assertion if a GET_DONE reports more than its header asked for.
func TestReplyNeverExceedsTheHeader(t *testing.T) {
	onModel(t, func(r *rig) {
		a, l := r.pair()
		l.send(l.getReq(bulk, l.sink(2*bulk)))
		a.arrived().Reply(a.tx(wire.Reply, nidB, pattern(bulk+1)))
		r.fails(a.sent(), lnd.LocalError, "does not fit")
		equal(r, "the status", l.expect(o2ibwire.GetDone).Status, o2ibwire.StatusNoMatch)
	})
}
