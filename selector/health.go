package selector

import (
	"math/bits"
	"strconv"
)

// Failure says whose fault a failed attempt was.
type Failure uint8

// The first four are the ways of failing to reach a peer NI.
const (
	AddressError Failure = iota
	Unreachable
	ConnectError
	Rejected
	PeerFailure  // any other fault of the next hop
	LocalFailure // a fault of the local interface
	Timeout      // of either end, or of the network between
	Unexpected   // of no known kind: nobody is charged, and nothing is resent
)

var failureNames = [...]string{
	"address error", "unreachable", "connect error", "connection rejected",
	"peer failure", "local failure", "timeout", "unexpected failure",
}

func (f Failure) String() string {
	if int(f) < len(failureNames) {
		return failureNames[f]
	}
	return "failure " + strconv.Itoa(int(f))
}

func (f Failure) blamesPeer() bool { return f <= PeerFailure }

// Healthy reports whether a *Local or a *PeerNI is not down and has at least
// Config.Threshold of health (H2).
func (s *Selector) Healthy(cell interface {
	Health() int
	Down() bool
}) bool {
	return !cell.Down() && cell.Health() >= s.config.Threshold
}

func (s *Selector) healthy(status uint32) bool {
	return status&unusable == 0 && healthOf(status) >= s.config.Threshold
}

// PathTo returns a Path for charging an incident that has no message. A Timeout
// on it charges l only if l has received nothing since its previous Timeout.
func (s *Selector) PathTo(l *Local, ni *PeerNI) Path {
	return Path{Local: l, Next: ni, Dst: ni, received: l.receivedAtTimeout.Load()}
}

// Fail records that a message failed on p. Health falls only once for each incident
// of p.Local (H3), such as one broken connection. Incident 0 is always new.
func (s *Selector) Fail(p Path, f Failure, incident uint64) {
	if f >= Unexpected {
		return
	}
	if s.sensitivity.Load() == 0 || !p.Local.isNew(incident) {
		return
	}
	if f == LocalFailure {
		s.charge(p.Local.state, 0)
		return
	}
	s.charge(p.Next.state, 0)
	if f != Timeout {
		return
	}
	// H5: one dead peer must not disable this node.
	received := p.Local.received.Load()
	p.Local.receivedAtTimeout.Store(received)
	if received == p.received {
		floor := 0
		if bits.OnesCount64(s.view.Load().localsOn(p.Local.nid.Net())) == 1 {
			floor = s.config.Threshold
		}
		s.charge(p.Local.state, floor)
	}
}

// charge takes one incident's worth of health, but does not go below floor.
func (s *Selector) charge(st *state, floor int) {
	st.changeHealth(func(h int) int {
		if h == MaxHealth { // H4
			return max(h-int(s.sensitivity.Load()), s.config.Threshold)
		}
		return max(h-int(s.sensitivity.Load()), min(h, floor))
	})
}

// incidentMemory is how many later incidents a Local can have before it may
// forget one. The messages of one incident fail together, so this is ample.
const incidentMemory = 1024

func (l *Local) isNew(incident uint64) bool {
	if incident == 0 {
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	_, recent := l.incidents[incident]
	_, old := l.oldIncidents[incident]
	if recent || old {
		return false
	}
	if l.incidents == nil || len(l.incidents) == incidentMemory {
		l.oldIncidents, l.incidents = l.incidents, make(map[uint64]struct{})
	}
	l.incidents[incident] = struct{}{}
	return true
}

// Heard records that l received a message whose last hop was ni, which earns
// both some health (H6). It does not clear suspicion: a path can fail one way.
func (s *Selector) Heard(l *Local, ni *PeerNI) {
	if !l.counted.Load() {
		l.received.Add(1)
		l.counted.Store(s.ticking.Load())
	}
	if !ni.everHeard.Load() {
		ni.everHeard.Store(true)
	}
	if ni.heardBy.Load()&l.bit() == 0 && !l.Removed() {
		ni.heardBy.Or(l.bit())
	}
	if (l.own.status.Load()|ni.state.status.Load())&lostHealthMask != 0 && s.sensitivity.Load() != 0 {
		earn := func(h int) int { return max(h+int(s.sensitivity.Load()), s.config.Threshold) }
		l.own.changeHealth(earn)
		ni.state.changeHealth(earn)
	}
}

// HeardAgain reports whether Heard would change nothing, on a pair that is at full health and
// is not suspect.
func (s *Selector) HeardAgain(l *Local, ni *PeerNI) bool {
	return l.own.status.Load()|ni.state.status.Load() == 0 && l.counted.Load() && ni.heardBy.Load()&l.bit() != 0
}

// Tick tells the Selector that some time has passed, much less than any timeout. A
// caller that calls it while messages are under way spares Heard a write to memory
// that all peers share: a local interface then notes only its first message of a tick.
func (s *Selector) Tick() {
	if !s.ticking.Load() {
		s.ticking.Store(true)
	}
	for _, l := range s.Locals() {
		l.counted.Store(false)
	}
}

// Forget records that l has lost its connection with ni. A peer with the user
// flag cannot be dialled, so the pair is passed over until it is next heard.
func (s *Selector) Forget(l *Local, ni *PeerNI) {
	if !l.Removed() {
		ni.heardBy.And(^l.bit())
	}
}

// SetSuspect marks a pair as having gone silent, or clears the mark. A suspect
// pair is used only when no other healthy one is left. It does not change a preferred NI.
func (s *Selector) SetSuspect(l *Local, ni *PeerNI, suspect bool) {
	if s.Suspect(l, ni) == suspect {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !l.Removed() {
		ni.setSuspect(l, suspect)
	}
}

// setSuspect must be called with the Selector's lock held, to keep the flag in step with the set.
func (ni *PeerNI) setSuspect(l *Local, suspect bool) {
	set := ni.suspectBy.Load() &^ l.bit()
	if suspect {
		set |= l.bit()
	}
	ni.suspectBy.Store(set)
	ni.state.setFlag(flagSuspect, set != 0)
}

// Suspect reports whether SetSuspect has marked the pair.
func (s *Selector) Suspect(l *Local, ni *PeerNI) bool {
	return ni.suspectBy.Load()&l.bit() != 0 && !l.Removed()
}
