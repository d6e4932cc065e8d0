package paths

import (
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/lnd"
)

// State is where an attempt is.
//
//	Unplaced -> (AwaitingPeerCredit ->) (AwaitingRailCredit ->) Sending -> Unanswered
//	  |  ^                                                                     |
//	  v  |                  End leads back from every state but Sending <------'
//	 Parked
type State uint8

// The states.
const (
	Unplaced           State = iota
	Parked                   // it waits for a discovery, and is on no path
	AwaitingPeerCredit       // the next hop has no credit free
	AwaitingRailCredit       // it has the next hop's credit
	Sending                  // a backend holds it
	Unanswered               // the backend is done with it, well or badly
)

// Attempt is one try at sending a message one hop. After End it can serve for the next.
type Attempt struct {
	// Tx is what the backend gets. Its ID is zero until the first attempt is sent.
	Tx lnd.Tx
	// Path is that of the latest attempt.
	Path *Path
	// Since is when the attempt started, and then when the backend was done with it.
	Since time.Duration
	// Epoch is the backend's epoch that carried the attempt.
	Epoch uint64
	// Credited says that the attempt needs credits. ACKs and LNet's own messages do not.
	Credited bool
	// Request says that the message is the node's own PUT or GET.
	Request bool
	// More says that the caller of a request has further messages for the peer.
	More bool

	state                  State
	peerCredit, railCredit bool
	countedUnanswered      bool
	order                  uint32
	link                   list.Link[Attempt]
	list                   *list.List[Attempt]
}

// State returns the attempt's state.
func (a *Attempt) State() State { return a.state }

// become is the one place where the state changes. It keeps the lists and counts in step.
func (a *Attempt) become(next State, into *list.List[Attempt]) {
	if a.list != nil {
		if a.list.Remove(&a.link); a.state != Sending {
			a.count(-1)
		}
	}
	if a.state, a.list = next, into; into != nil {
		if into.PushBack(&a.link, a); next != Sending {
			a.count(1)
		}
	}
}

func (a *Attempt) count(change int) {
	if a.state == Unanswered {
		a.Path.shard.Unanswered += change
	} else {
		a.countWaiting(change)
	}
}

//go:noinline
func (a *Attempt) countWaiting(change int) {
	switch a.state {
	case AwaitingPeerCredit:
		a.Path.Hop.waiting += int32(change)
	case AwaitingRailCredit:
		r := a.Path.Rail
		if waiting := r.waiting.Add(int64(change)); waiting > r.mostWaiting.Load() {
			r.mostWaiting.Store(waiting)
		}
	}
}

// Park puts an unplaced attempt in a list of the caller's.
func (a *Attempt) Park(in *list.List[Attempt]) { a.become(Parked, in) }

// ParkedIn reports whether Park has put the attempt in that list.
func (a *Attempt) ParkedIn(in *list.List[Attempt]) bool { return a.list == in }

// Start places an unplaced attempt on the path. It takes a credit of the next hop and
// then one of the rail, waiting for each, and goes to the Outbox.
func (p *Path) Start(a *Attempt, now time.Duration) {
	h := p.Hop
	a.Path, a.Since = p, now
	h.attempts++
	p.Review()
	if !a.Credited {
		p.send(a)
		return
	}
	if h.SetCredits(p.Rail.PeerCredits); h.taken < h.credits {
		h.taken++
		p.takeRailCredit(a, now)
	} else {
		p.shard.Serial.Next()
		a.order = p.shard.Serial.Generation
		a.become(AwaitingPeerCredit, p.In(AwaitingPeerCredit))
	}
	h.fewest = min(h.fewest, h.credits-h.taken-h.waiting)
	h.publishLoad()
}

func (p *Path) claim() share.Claim { return share.Claim{From: p.account, Units: 1} }

func (p *Path) takeRailCredit(a *Attempt, now time.Duration) {
	a.peerCredit = true
	// A hop that was never heard may not exist, and one sender can name any number of those.
	if cell := p.Hop.Cell; cell != nil && !cell.EverHeard() {
		p.send(a)
		return
	}
	p.use.addLoad(1)
	if pool := &p.Rail.credits; p.In(AwaitingRailCredit).Len() == 0 && (pool.TakeLeased(&p.lease) || pool.Take(&p.use.stock, p.claim(), now)) {
		a.railCredit = true
		p.send(a)
		return
	}
	a.become(AwaitingRailCredit, p.In(AwaitingRailCredit))
	p.waitForRail(now)
}

// waitForRail queues the path, not its attempts, so that paths get credits in turn.
func (p *Path) waitForRail(now time.Duration) {
	if p.waitsForRail {
		return
	}
	if p.waiter == nil {
		p.waiter = &share.Waiter{Claim: p.claim(), Owner: p}
	}
	p.waitsForRail = true
	p.shard.wake(p.Rail.credits.Wait(p.waiter, now))
}

// CreditGranted uses the rail's credit for which the path has waited.
func (p *Path) CreditGranted(now time.Duration) {
	p.waitsForRail = false
	waiting := p.In(AwaitingRailCredit)
	if waiting.Len() == 0 {
		p.shard.wake(p.Rail.credits.Give(nil, p.claim(), now, false))
		return
	}
	for granted := true; granted; granted = waiting.Len() > 0 && p.Rail.credits.Take(nil, p.claim(), now) {
		a := waiting.Front().Owner()
		a.railCredit = true
		p.send(a)
	}
	if waiting.Len() > 0 {
		p.waitForRail(now)
	}
}

func (p *Path) send(a *Attempt) {
	a.become(Sending, p.In(Sending))
	a.Tx.ID, a.Tx.Lone = p.shard.Serial.Next(), a.Request && !a.More && p.Hop.attempts == 1
	p.shard.Outbox.Send(a)
}

// Sent records that the backend is done with the attempt. Its credits stay with it until
// ReturnCredits, so that the caller can first move what waits behind a failure.
func (a *Attempt) Sent(epoch uint64, now time.Duration) {
	a.Epoch, a.Since = epoch, now
	a.become(Unanswered, a.Path.In(Unanswered))
}

// ReturnCredits passes on the credits of an attempt that has been Sent. One that awaits
// an answer still counts in its hop's load: a credit returns once a socket buffer has
// the message, which says nothing of how fast the path is.
func (a *Attempt) ReturnCredits(now time.Duration, succeeded, awaitsAnswer bool) {
	if !a.Credited {
		return
	}
	p := a.Path
	if a.countedUnanswered = awaitsAnswer; awaitsAnswer {
		p.Hop.unanswered++
	}
	if a.railCredit && succeeded && p.Rail.credits.Keep(&p.lease) {
		a.railCredit = false
		p.use.addLoad(-1)
		p.Review()
	} else {
		a.returnRailCredit(now, succeeded)
	}
	a.returnPeerCredit(now)
	p.Hop.publishLoad()
}

// Complete is Sent, ReturnCredits and End for an attempt that has succeeded and awaits no answer.
func (a *Attempt) Complete(now time.Duration) {
	a.become(Unplaced, nil)
	a.Path.Hop.attempts--
	a.Path.Review() // which drops the path from the wheel if it is then idle
	a.ReturnCredits(now, true, false)
}

func (a *Attempt) returnRailCredit(now time.Duration, progress bool) {
	if p := a.Path; a.railCredit {
		a.railCredit = false
		p.use.addLoad(-1)
		p.shard.wake(p.Rail.credits.Give(&p.use.stock, p.claim(), now, progress))
	}
}

// returnPeerCredit gives the credit to the attempt that has waited longest, on any rail.
func (a *Attempt) returnPeerCredit(now time.Duration) {
	if h := a.Path.Hop; a.peerCredit {
		if a.peerCredit = false; h.waiting == 0 {
			h.taken--
		} else {
			h.passOnCredit(now)
		}
	}
}

func (h *Hop) passOnCredit(now time.Duration) {
	var next *Attempt
	for _, p := range h.paths {
		if first := p.In(AwaitingPeerCredit).Front().Owner(); first != nil && (next == nil || int32(first.order-next.order) < 0) {
			next = first
		}
	}
	next.Path.takeRailCredit(next, now)
}

// End takes an attempt that no backend holds out of its list, and passes on its credits.
func (a *Attempt) End(now time.Duration) {
	was := a.state
	if was == Sending {
		panic("paths: the backend still holds the attempt")
	}
	if was == Unplaced {
		return
	}
	if a.become(Unplaced, nil); was == Parked {
		return
	}
	p := a.Path
	p.Hop.attempts--
	if !p.soon && p.Len() == 0 {
		p.shard.busy.Stop(&p.timer)
	}
	if !a.Credited {
		return
	}
	if was == AwaitingRailCredit {
		p.use.addLoad(-1)
	}
	if a.countedUnanswered {
		a.countedUnanswered = false
		p.Hop.unanswered--
	}
	if a.peerCredit {
		a.returnPeerCredit(now)
	}
	p.Hop.publishLoad()
}

// ForfeitCredits takes the rail's credits from the path's attempts, if their address
// has made no progress while others wait. The attempts go on, bounded by the hop's
// credits. It returns how many credits it took.
func (p *Path) ForfeitCredits(now time.Duration) (taken int) {
	if !p.Rail.credits.Forfeits(p.account, now) || p.Rail.waiting.Load() <= int64(p.In(AwaitingRailCredit).Len()) {
		return 0
	}
	for a := range p.In(Sending).All() {
		if a.railCredit {
			a.returnRailCredit(now, false)
			taken++
		}
	}
	return taken
}

// publishLoad tells the selector of the credits in use, not those left: backends differ
// so much in their totals that TCP would otherwise always beat RDMA.
func (h *Hop) publishLoad() {
	if load := h.taken + h.waiting + h.unanswered; load != h.published && h.ranked.Load() {
		h.published = load
		h.Cell.SetCredits(-int(load))
	}
}

// addLoad publishes a rail's load in steps, since every shard writes the same word.
func (u *railUse) addLoad(change int) {
	if u.load += change; u.published != 0 || u.load >= u.rail.step {
		u.publish()
	}
}

func (u *railUse) publish() {
	r, unpublished := u.rail, u.load-u.published
	if max(unpublished, -unpublished) < r.step && u.load > 0 || !r.ranked.Load() {
		return
	}
	u.published = u.load
	for load, stored := r.load.Add(int64(unpublished)), int64(-1); load != stored; load = r.load.Load() {
		r.Cell.SetCredits(-int(load)) // and again if another shard has changed it meanwhile
		stored = load
	}
}
