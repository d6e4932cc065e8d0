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
	// IgnorePreferred neither reads nor sets the peer's preferred NI.
	IgnorePreferred bool
	// Forward marks a message that this node routes. It implies IgnorePreferred, and keeps to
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
	// PreferredMoved reports that this selection moved the peer's preferred NI (S22).
	PreferredMoved bool

	received uint32 // Local's count at the time, for H5
}

func (p *Path) set(l *Local, next, dst *PeerNI, route *Route) {
	*p = Path{Local: l, Next: next, Dst: dst, Route: route, received: l.received.Load()}
}

// Select chooses the path of a message's next attempt and stores it in p, which
// means nothing after an error. It takes no lock and allocates nothing.
func (s *Selector) Select(r *Request, p *Path) error {
	if r.History.count == 0 && s.selectFast(r, p) {
		return nil
	}
	c := selection{s: s, request: r}
	return s.run(&c, p)
}

// HasAlternative reports whether the message could be resent after a timeout
// on p, by another path that is healthy and not suspect. It changes nothing.
func (s *Selector) HasAlternative(r *Request, p Path) bool {
	resend := *r
	resend.History.Failed(p, Timeout)
	c := selection{s: s, request: &resend, dry: true, excludedLocal: p.Local, excludedNext: p.Next}
	var other Path
	return !r.Probe && s.run(&c, &other) == nil &&
		s.healthy(other.Local.own.status.Load()) && !s.Suspect(other.Local, other.Next)
}

// HasDetour reports whether the message, after it is Moved from p, would take a path
// at full health that has neither end of p. A resend has none, since the rules choose
// its ends. It changes nothing.
func (s *Selector) HasDetour(r *Request, p Path) bool {
	moved := *r
	moved.History.Moved(p)
	c := selection{s: s, request: &moved, dry: true}
	var other Path
	if r.History.resend || s.run(&c, &other) != nil || other.Local == p.Local || other.Next == p.Next {
		return false
	}
	statuses := other.Local.own.status.Load() | other.Next.state.status.Load()&^flagSuspect
	return statuses == 0 && other.Next.suspectBy.Load()&^p.Local.bit() == 0 // Silence seen only from p's source may be that source's fault.
}

// A selection is the state of one call of Select. This file decides which interfaces the rules
// leave open, and search.go finds the best among those.
type selection struct {
	s       *Selector
	request *Request
	view    *view
	peer    *Peer // of the destination

	dry           bool // change nothing
	excludedLocal *Local
	excludedNext  *PeerNI
	notes         *notes // nil unless explaining

	exact  bool     // only the named peer NI is the destination
	locals localSet // the sources allowed
	fixed  bool     // the rules leave one source, which may be one that has just failed
	// leastHealth is the health that a source needs. No source may be down.
	leastHealth int

	sources sourceSet // of the short search

	turn    uint32
	hasTurn bool
}

// run makes a selection, and repeats a failed one if the view changed meanwhile.
func (s *Selector) run(c *selection, p *Path) error {
	for {
		c.view = s.view.Load()
		if err := c.choose(p); err == nil || c.view == s.view.Load() {
			return err
		}
	}
}

func (c *selection) choose(p *Path) error {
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
	case !multiRail && !r.IgnorePreferred && !r.Forward && !r.Probe:
		return c.fromPreferred(p)
	case !multiRail && !r.Forward && h.afterPeerFailure() && !h.local.Removed():
		c.note("a resend after a peer's failure keeps its source")
		return c.from(h.local, p) // S5
	}
	return c.fromAny(p, h.resend)
}

func (c *selection) probe(p *Path) error {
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
func (c *selection) respond(p *Path) error {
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
func (c *selection) fromGivenSource(p *Path) error {
	r := c.request
	if r.History.afterLocalFailure() && !r.Source.Down() {
		return ErrNoHealthyLocal // S25: no other may be used
	}
	c.note("the source was given")
	err := c.from(r.Source, p)
	if err == nil && !c.dry && !c.peer.multiRail && !r.IgnorePreferred && !r.Forward && !r.Response {
		holder := r.Dst.preferredHolder()
		if preferred := holder.preferred.Load(); !c.stillPreferred(preferred) {
			holder.preferred.CompareAndSwap(preferred, r.Source)
		}
	}
	return err
}

// fromPreferred follows S11 to S13, S19 to S22 and S45 to S47.
func (c *selection) fromPreferred(p *Path) error {
	h, dst := &c.request.History, c.request.Dst
	holder := dst.preferredHolder()
	for {
		preferred := holder.preferred.Load()
		bound := c.stillPreferred(preferred)
		healthy := bound && c.s.healthy(preferred.own.status.Load())
		switch {
		case h.afterPeerFailure() && !h.local.Removed(): // S5 beats S22
			if preferred == h.local && bound && !healthy {
				return ErrPreferredUnhealthy
			}
			c.note("a resend after a peer's failure keeps its source")
			return c.from(h.local, p)
		case healthy:
			if h.afterLocalFailure() && preferred == h.local && !c.hasHealthySibling(preferred) {
				return ErrNoHealthyLocal // S25
			}
			c.note("the peer is not known to be Multi-Rail, and this is its preferred NI")
			return c.from(preferred, p)
		case bound && (!c.s.config.Repin || preferred.nid.Net() != dst.nid.Net()):
			return ErrPreferredUnhealthy
		}
		if err := c.fromAny(p, true); err != nil {
			return err
		}
		p.PreferredMoved = bound && p.Local != preferred
		c.note("the peer is not known to be Multi-Rail, so this source becomes its preferred NI")
		if c.dry || holder.preferred.CompareAndSwap(preferred, p.Local) {
			return nil
		}
		// Another message set the preferred NI first, and this one follows it.
	}
}

// stillPreferred reports whether a preferred NI still counts. It lapses when its interface is
// removed, when a routed peer's network has become local, and when a peer that
// cannot be dialled is connected only to other interfaces.
func (c *selection) stillPreferred(preferred *Local) bool {
	if unlessRemoved(preferred) == nil {
		return false
	}
	dst := c.request.Dst
	if preferred.nid.Net() != dst.nid.Net() {
		return c.view.localsOn(dst.nid.Net()) == 0
	}
	heardBy := dst.heardBy.Load()
	return !dst.pid.IsUser() || heardBy == 0 || heardBy&preferred.bit() != 0
}

func (c *selection) hasHealthySibling(l *Local) bool {
	for set := c.view.localsOn(l.nid.Net()) &^ l.bit(); set != 0; set &= set - 1 {
		if c.s.healthy(c.view.first(set).own.status.Load()) {
			return true
		}
	}
	return false
}

// from searches the paths that leave from l, whatever its health.
func (c *selection) from(l *Local, p *Path) error {
	if l.Down() || c.view.slots[l.slot] != l {
		return ErrSourceDown
	}
	c.locals, c.fixed, c.leastHealth = l.bit(), true, 0
	return c.search(p)
}

// fromAny searches the paths from every source but one that has just failed (S24).
func (c *selection) fromAny(p *Path, healthyOnly bool) error {
	c.locals, c.fixed, c.leastHealth = c.view.all, false, 0
	if healthyOnly {
		c.leastHealth = c.s.config.Threshold
	}
	return c.search(p)
}
