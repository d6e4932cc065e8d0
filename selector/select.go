package selector

// Request describes a message that needs a path.
type Request struct {
	// Dst is the peer NI that the message is addressed to.
	Dst *PeerNI
	// Source is the local interface that the caller demands, or nil.
	Source *Local
	// Via is the gateway NI that a routed message should take if it is healthy.
	// It needs no route.
	Via *PeerNI
	// OnlyVia allows no other gateway than Via, but any NI of a Multi-Rail one. If
	// Via has a route to Dst, that must be alive.
	OnlyVia bool
	// Exact keeps to Dst even if its peer is Multi-Rail, as a ping must.
	Exact bool
	// Response marks an ACK or REPLY, which goes back from Source to Dst through
	// Via. For a Multi-Rail peer any other path will do once that one has been
	// tried, is down or is suspect.
	Response bool
	// Unpinned neither reads nor sets the pin.
	Unpinned bool
	// Forward marks a message that this node routes. It is Unpinned, and keeps to
	// Dst unless that is down, unhealthy, suspect or has been tried.
	Forward bool
	// Probe goes directly from Source to Dst, unless Source is down.
	Probe bool
	// NUMANode is one more than the NUMA node of the message's memory, or zero.
	NUMANode int
	// History has the message's earlier attempts.
	History History
}

// Path is the way that one attempt takes.
type Path struct {
	Local *Local
	// Next is the next hop, and Dst the header's destination. They are the same
	// unless the message is routed.
	Next, Dst *PeerNI
	// Route is nil for a direct message, and may be for one that took Request.Via.
	Route *Route
	// Repinned reports that this selection moved the peer's pin (S22).
	Repinned bool

	received uint32 // Local's count at the time, for H5
}

func (p *Path) set(l *Local, next, dst *PeerNI, route *Route) {
	*p = Path{Local: l, Next: next, Dst: dst, Route: route, received: l.received.Load()}
}

// Select chooses the path of a message's next attempt and stores it in p, which
// means nothing after an error. It takes no lock and allocates nothing.
func (s *Selector) Select(r *Request, p *Path) error {
	if r.History.count == 0 && s.selectFlawless(r, p) {
		return nil
	}
	c := chooser{s: s, request: r}
	return s.run(&c, p)
}

// HasAlternative reports whether the message could be resent, were it to time
// out on p, by another path that is healthy and not suspect. It changes nothing.
func (s *Selector) HasAlternative(r *Request, p Path) bool {
	resend := *r
	resend.History.Failed(p, Timeout)
	c := chooser{s: s, request: &resend, dry: true, barredLocal: p.Local, barredNext: p.Next}
	var other Path
	return !r.Probe && s.run(&c, &other) == nil &&
		s.healthy(other.Local.own.status.Load()) && !s.Suspect(other.Local, other.Next)
}

// HasDetour reports whether the message, were it Moved from p, would take a path
// that has no flaw and neither end of p. A resend has none, since the rules choose
// its ends. It changes nothing.
func (s *Selector) HasDetour(r *Request, p Path) bool {
	moved := *r
	moved.History.Moved(p)
	c := chooser{s: s, request: &moved, dry: true}
	var other Path
	if r.History.resend || s.run(&c, &other) != nil || other.Local == p.Local || other.Next == p.Next {
		return false
	}
	flaws := other.Local.own.status.Load() | other.Next.state.status.Load()&^flagSuspect
	return flaws == 0 && other.Next.suspectBy.Load()&^p.Local.bit() == 0 // silence from p's source may be that one's fault
}

// A chooser makes one selection. This file decides which interfaces the rules
// leave open, and search.go finds the best among those.
type chooser struct {
	s       *Selector
	request *Request
	view    *view
	peer    *Peer // of the destination

	dry         bool // change nothing
	barredLocal *Local
	barredNext  *PeerNI
	notes       *notes // nil unless explaining

	exact  bool     // only the named peer NI is the destination
	locals localSet // the sources allowed
	fixed  bool     // the rules leave one source, which may be one that has just failed
	// The health that a source needs; none may be down.
	leastHealth int

	turn    uint32
	hasTurn bool
}

// run chooses again after a failure that a newer view might not have.
func (s *Selector) run(c *chooser, p *Path) error {
	for {
		c.view = s.view.Load()
		if err := c.choose(p); err == nil || c.view == s.view.Load() {
			return err
		}
	}
}

func (c *chooser) choose(p *Path) error {
	r, h := c.request, &c.request.History
	c.peer = r.Dst.Peer()
	multiRail := c.peer.multiRail
	c.exact = r.Exact || r.Probe || !multiRail
	switch {
	case h.resend && h.failure >= Unexpected: // S6
		return ErrNoPath
	case r.Probe && r.Source != nil:
		return c.probe(p)
	case r.Response && r.Source != nil && multiRail:
		return c.respond(p)
	case r.Source != nil:
		return c.fromGivenSource(p)
	case !multiRail && !r.Unpinned && !r.Forward && !r.Probe:
		return c.fromPin(p)
	case !multiRail && !r.Forward && h.afterPeerFailure() && !h.local.Removed():
		c.note("a resend after a peer's failure keeps its source")
		return c.from(h.local, p) // S5
	}
	return c.fromAny(p, h.resend)
}

func (c *chooser) probe(p *Path) error {
	r := c.request
	switch {
	case r.Source.Down():
		return ErrSourceDown
	case r.Source.nid.Net() != r.Dst.nid.Net():
		return ErrNoRoute
	}
	c.note("a probe takes the pair that it names")
	p.set(r.Source, r.Dst, r.Dst, nil)
	return nil
}

// respond finds the way for a response to a Multi-Rail peer.
func (c *chooser) respond(p *Path) error {
	r := c.request
	if r.History.count == 0 {
		c.exact = true
		if c.from(r.Source, p) == nil && !c.s.Suspect(p.Local, p.Next) {
			c.note("a response goes back the way that its request came")
			return nil
		}
		c.exact = r.Exact
	}
	c.note("the request's path has failed, and the peer is Multi-Rail")
	return c.fromAny(p, r.History.resend)
}

// fromGivenSource follows S37 to S40.
func (c *chooser) fromGivenSource(p *Path) error {
	r := c.request
	if r.History.afterLocalFailure() && !r.Source.Down() {
		return ErrNoHealthyLocal // S25: no other may be used
	}
	c.note("the source was given")
	err := c.from(r.Source, p)
	if err == nil && !c.dry && !c.peer.multiRail && !r.Unpinned && !r.Forward && !r.Response {
		holder := r.Dst.pinHolder()
		if pin := holder.pin.Load(); !c.binds(pin) {
			holder.pin.CompareAndSwap(pin, r.Source)
		}
	}
	return err
}

// fromPin follows S11 to S13, S19 to S22 and S45 to S47.
func (c *chooser) fromPin(p *Path) error {
	h, dst := &c.request.History, c.request.Dst
	holder := dst.pinHolder()
	for {
		pin := holder.pin.Load()
		bound := c.binds(pin)
		healthy := bound && c.s.healthy(pin.own.status.Load())
		switch {
		case h.afterPeerFailure() && !h.local.Removed(): // S5 beats S22
			if pin == h.local && bound && !healthy {
				return ErrPinUnhealthy
			}
			c.note("a resend after a peer's failure keeps its source")
			return c.from(h.local, p)
		case healthy:
			if h.afterLocalFailure() && pin == h.local && !c.hasHealthySibling(pin) {
				return ErrNoHealthyLocal // S25
			}
			c.note("the peer is not known to be Multi-Rail, and this is its preferred NI")
			return c.from(pin, p)
		case bound && (!c.s.config.Repin || pin.nid.Net() != dst.nid.Net()):
			return ErrPinUnhealthy
		}
		if err := c.fromAny(p, true); err != nil {
			return err
		}
		p.Repinned = bound && p.Local != pin
		c.note("the peer is not known to be Multi-Rail, so this source becomes its preferred NI")
		if c.dry || holder.pin.CompareAndSwap(pin, p.Local) {
			return nil
		}
		// Another message set the pin first, and this one follows it.
	}
}

// binds reports whether a pin still counts. It lapses when its interface is
// removed, when a routed peer's network has become local, and when a peer that
// cannot be dialled is connected only to other interfaces.
func (c *chooser) binds(pin *Local) bool {
	if present(pin) == nil {
		return false
	}
	dst := c.request.Dst
	if pin.nid.Net() != dst.nid.Net() {
		return c.view.localsOn(dst.nid.Net()) == 0
	}
	heardBy := dst.heardBy.Load()
	return !dst.pid.IsUser() || heardBy == 0 || heardBy&pin.bit() != 0
}

func (c *chooser) hasHealthySibling(l *Local) bool {
	for set := c.view.localsOn(l.nid.Net()) &^ l.bit(); set != 0; set &= set - 1 {
		if c.s.healthy(c.view.first(set).own.status.Load()) {
			return true
		}
	}
	return false
}

// from searches the paths that leave from l, whatever its health.
func (c *chooser) from(l *Local, p *Path) error {
	if l.Down() || c.view.slots[l.slot] != l {
		return ErrSourceDown
	}
	c.locals, c.fixed, c.leastHealth = l.bit(), true, 0
	return c.search(p)
}

// fromAny searches the paths from every source but one that has just failed (S24).
func (c *chooser) fromAny(p *Path, healthyOnly bool) error {
	c.locals, c.fixed, c.leastHealth = c.view.all, false, 0
	if healthyOnly {
		c.leastHealth = c.s.config.Threshold
	}
	return c.search(p)
}
