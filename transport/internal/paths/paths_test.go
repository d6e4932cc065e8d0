package paths

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
)

// A rig is one shard, and its Outbox.
type rig struct {
	Shard
	now   time.Duration
	sent  []*Attempt // those that a backend would hold, oldest first
	woken []*Path
}

func newRig() *rig {
	r := &rig{now: time.Second}
	r.Outbox = r
	return r
}

func (r *rig) Send(a *Attempt) { r.sent = append(r.sent, a) }

func (r *rig) Wake(woken share.Woken) {
	for woken.Any() {
		r.woken = append(r.woken, woken.Next().Owner.(*Path))
	}
}

// grant does what the node does once it has released the shard's lock.
func (r *rig) grant() {
	for len(r.woken) > 0 {
		p := r.woken[0]
		r.woken = r.woken[1:]
		p.CreditGranted(r.now)
	}
}

func newRail(total, perPeer int) *Rail {
	rail := new(Rail)
	rail.SetCredits(total, perPeer)
	return rail
}

func (r *rig) newHop() *Hop { return &Hop{Address: &Address{Shard: &r.Shard}} }

func (r *rig) start(p *Path) *Attempt {
	a := &Attempt{Credited: true}
	p.Start(a, r.now)
	r.grant()
	return a
}

// finish has the backend end the i'th attempt that it holds.
func (r *rig) finish(i int, succeeded bool) *Attempt {
	a := r.sent[i]
	r.sent = slices.Delete(r.sent, i, i+1)
	a.Sent(1, r.now)
	a.ReturnCredits(r.now, succeeded, true)
	r.grant()
	return a
}

func (r *rig) tick() {
	r.now += wheel.Tick
	r.Tick(r.now, func(*Path) time.Duration { return r.now + time.Second })
	r.grant()
}

func TestPeerCreditsGoInOrderAcrossRails(t *testing.T) {
	r, rails := newRig(), []*Rail{newRail(64, 1), newRail(64, 1)}
	hop := r.newHop()
	var started []*Attempt
	for _, rail := range []int{0, 1, 1, 0, 1} {
		started = append(started, r.start(hop.From(rails[rail])))
	}
	for i, want := range started {
		if len(r.sent) != 1 || r.finish(0, true) != want {
			t.Fatalf("attempt %d was not sent alone and in its turn", i)
		}
	}
}

func TestStalledAddressForfeitsTheRailsCredits(t *testing.T) {
	r, rail := newRig(), newRail(4, 4)
	stalled, other := r.newHop().From(rail), r.newHop().From(rail)
	for range 4 {
		r.start(stalled)
	}
	waiter := r.start(other)
	if waiter.State() != AwaitingRailCredit || stalled.ForfeitCredits(r.now) != 0 {
		t.Fatalf("the waiter's state is %d, or credits were taken at once", waiter.State())
	}
	r.now += creditPatience
	taken := stalled.ForfeitCredits(r.now)
	if r.grant(); taken != 4 || waiter.State() != Sending {
		t.Errorf("%d credits were taken, and the waiter's state is %d", taken, waiter.State())
	}
}

func TestCreditsAreBoundedAndAllComeBack(t *testing.T) {
	const total, perPeer = 32, 4
	random := rand.New(rand.NewPCG(1, 2))
	r, rails := newRig(), []*Rail{newRail(total, perPeer), newRail(6, perPeer)}
	hops := []*Hop{r.newHop(), r.newHop(), r.newHop(), r.newHop(), r.newHop()}
	var all []*Attempt
	for range 5000 {
		switch step := random.IntN(10); {
		case step < 4:
			all = append(all, r.start(hops[random.IntN(len(hops))].From(rails[random.IntN(2)])))
		case step < 7 && len(r.sent) > 0:
			r.finish(random.IntN(len(r.sent)), step > 4)
		case step < 9 && len(all) > 0:
			if a := all[len(all)-1-random.IntN(min(len(all), 30))]; a.State() != Sending {
				a.End(r.now)
				r.grant()
			}
		default:
			r.tick()
		}
		byHop, byRail := map[*Hop]int{}, map[*Rail]int{}
		for _, a := range r.sent {
			byHop[a.Path.Hop]++
			if byRail[a.Path.Rail]++; byHop[a.Path.Hop] > perPeer || byRail[a.Path.Rail] > a.Path.Rail.Credits() {
				t.Fatal("more attempts are being sent than there are credits")
			}
		}
	}
	for r.tick(); len(r.sent) > 0; r.tick() {
		r.finish(0, true)
	}
	for _, a := range all {
		if a.State() != Unplaced && a.State() != Unanswered {
			t.Fatalf("an attempt is left in state %d", a.State())
		}
		a.End(r.now)
	}
	r.tick()
	for _, hop := range hops {
		if _, free, _ := hop.Credits(); free != perPeer || hop.Busy() {
			t.Errorf("a hop has %d credits, busy %v", free, hop.Busy())
		}
	}
	if out := rails[0].credits.Out() + rails[1].credits.Out(); out != 0 || r.Unanswered != 0 || !r.Idle() {
		t.Errorf("%d credits of the rails are out, %d attempts are unanswered, idle %v", out, r.Unanswered, r.Idle())
	}
}
