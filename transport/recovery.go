package transport

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	firstProbeAfter = 100 * time.Millisecond
	longestProbeGap = 5 * time.Second
	probeTimeout    = time.Second
)

// pathKey is a local NI and a peer NI on its network.
type pathKey struct {
	rail *rail
	hop  *remote
}

// A watch is a path in doubt. It is probed until both its ends are at full health.
type watch struct {
	silent bool    // the backend says so, and will say when that ends
	cutAt  instant // when a silent path loses its connections, if there is another
	deadAt instant // when a router gives up on it, or zero unless it is suspect
	wanted bool    // a send was refused for the local NI's health: probe even a stranger

	probing  bool
	probeAt  instant
	gap      time.Duration
	patience time.Duration
	probes   int
}

// watch starts to tend a path, if it is not tended already.
func (n *Node) watch(r *rail, hop *remote) *watch {
	n.wake()
	key := pathKey{r, hop}
	w := n.watched[key]
	if w == nil {
		if n.watched == nil {
			n.watched = make(map[pathKey]*watch)
		}
		w = &watch{probeAt: n.clock.now + firstProbeAfter, gap: firstProbeAfter, patience: probeTimeout}
		n.watched[key] = w
		hop.watches++
	}
	return w
}

// watchPeer tends the paths to a peer NI.
func (n *Node) watchPeer(hop *remote) {
	for _, r := range n.rails {
		if r.spec.NID.Net() == hop.id.NID.Net() {
			n.watch(r, hop)
		}
	}
}

// watchAiling tends those of a peer's NIs that failed before the peer was known
// to exist, and so were not probed.
func (n *Node) watchAiling(peer *selector.Peer) {
	for _, cell := range peer.NIs() {
		for _, r := range n.rails {
			if r.spec.NID.Net() == cell.NID().Net() && (cell.Health() < selector.MaxHealth || n.sel.Suspect(r.cell, cell)) {
				n.watch(r, n.remoteOf(cell))
			}
		}
	}
}

// watchRail tends a local NI by way of a witness: of the peers last heard on any
// rail, the NI on its network that is likeliest to answer.
func (n *Node) watchRail(r *rail) {
	r.witnessAt = n.clock.now + longestProbeGap
	var witness *selector.PeerNI
	var heardAt instant
	for _, other := range n.rails {
		p := other.lastHeard
		if p == nil || p.id.PID.IsUser() {
			continue
		}
		for _, cell := range p.cell.Peer().NIs() {
			if cell.NID().Net() == r.spec.NID.Net() && !cell.Removed() && !n.remoteOf(cell).unlisted &&
				(witness == nil || p.heardAt > heardAt || p.heardAt == heardAt && cell.Health() > witness.Health()) {
				witness, heardAt = cell, p.heardAt
			}
		}
	}
	if witness != nil {
		n.watch(r, n.remoteOf(witness))
	}
}

// probeToward gives the unhealthy local NIs that kept a message from dst a chance
// to recover. Without it, one whose witnesses are dead would never be tried again.
func (n *Node) probeToward(dst *selector.PeerNI) {
	for _, local := range n.sel.Locals() {
		if local.Down() || n.sel.Healthy(local) {
			continue
		}
		way, err := n.sel.Explain(&selector.Request{Dst: dst, Source: local})
		if err == nil {
			n.watch(railOf(local), n.remoteOf(way.Path.Next)).wanted = true
		}
	}
}

func (n *Node) probeRailNow(r *rail) {
	n.watchRail(r)
	for key, w := range n.watched {
		if key.rail == r {
			w.probeAt, w.gap = 0, firstProbeAfter
		}
	}
	n.tendPaths(n.clock.read())
}

// charge lowers the health of whichever end of a path is to blame.
func (n *Node) charge(path selector.Path, kind selector.Failure, incident uint64) {
	r, hop := railOf(path.Local), n.remoteOf(path.Next)
	hop.failedAgain = incident != 0 && hop.failedOn == r && hop.failedEpoch == incident
	hop.failedOn, hop.failedEpoch = r, incident
	if kind == selector.Unexpected || r.linkDown { // the link's state already says it all
		return
	}
	before := r.cell.Health()
	n.sel.Fail(path, kind, incident)
	if hop.failedAgain {
		return
	}
	if hop.id.PID.IsUser() && kind != selector.LocalFailure {
		n.sel.Forget(r.cell, hop.cell)
	}
	n.watch(r, hop)
	if r.cell.Health() < before {
		n.watchRail(r)
	}
	if g := n.gatewayOf(hop); g != nil && g.reachable {
		g.checkAt = 0
	}
	// That looks at every message, so once a tick must do for a run of failures.
	if min(hop.gate.Balance(), r.gate.Balance()) < 0 && n.clock.now >= hop.relocateAt {
		hop.relocateAt = n.clock.now + tickInterval
		n.leavePath(pathKey{r, hop}.carries)
		if n.sel.Suspect(r.cell, hop.cell) {
			n.clearQueues(r, hop)
		}
	}
}

// PathChanged implements lnd.Handler.
func (r *rail) PathChanged(peer wire.ProcessID, state lnd.PathState, result lnd.Result) {
	n := r.lock()
	defer n.unlock()
	if r.cell == nil || n.phase != running {
		return
	}
	n.wake()
	for _, hop := range n.hopsOf(r, peer) {
		switch state {
		case lnd.Silent:
			n.pathSilent(r, hop)
		case lnd.Responsive:
			n.endSilence(r, hop)
			n.pathAnswered(r, hop)
		case lnd.Lost:
			n.pathLost(r, hop, peer.PID, result)
		}
	}
}

// hopsOf returns the peer NIs that a backend's name for a peer covers.
func (n *Node) hopsOf(r *rail, peer wire.ProcessID) (hops []*remote) {
	key := peer
	if peer.PID == wire.AnyPID {
		key.PID = wire.LustrePID
	}
	if cell := n.sel.Lookup(key); cell != nil {
		hops = append(hops, n.remoteOf(cell))
	}
	for m := range n.messages.All() { // other PIDs, and NIs that have left the table
		if m.rail == r && m.state >= sending && covers(peer, m.tx.Peer) && !slices.Contains(hops, m.hop) {
			hops = append(hops, m.hop)
		}
	}
	return hops
}

func covers(name, id wire.ProcessID) bool {
	return name.NID == id.NID && (name.PID == id.PID || name.PID == wire.AnyPID)
}

func (n *Node) pathSilent(r *rail, hop *remote) {
	w := n.watch(r, hop)
	w.silent, w.cutAt = true, n.clock.now+n.config.FailoverDelay
	w.probeAt = max(w.probeAt, w.cutAt+tickInterval)
	w.deadAt = cmp.Or(w.deadAt, n.clock.now+routerPatience)
	news := !n.sel.Suspect(r.cell, hop.cell)
	if news {
		n.sel.SetSuspect(r.cell, hop.cell, true)
		n.notify(Change{Kind: PathSilent, NID: hop.id.NID, Local: r.spec.NID})
	}
	n.unpinFirstPings(pathKey{r, hop})
	n.evacuate(pathKey{r, hop}.carries)
	if news {
		n.clearQueues(r, hop)
	}
	n.abandonDiscovery(r, hop)
}

func (k pathKey) carries(m *message) bool {
	return m.rail == k.rail && m.hop == k.hop && m.state > parked
}

func (n *Node) endSilence(r *rail, hop *remote) {
	if w := n.watched[pathKey{r, hop}]; w != nil {
		w.silent = false
	}
}

// pathAnswered lifts the suspicion from a path that has shown life.
func (n *Node) pathAnswered(r *rail, hop *remote) {
	w := n.watched[pathKey{r, hop}]
	if w == nil && hop.cell.Health() < selector.MaxHealth && !hop.id.PID.IsUser() {
		w = n.watch(r, hop) // recovery had given up on it
	}
	if (w == nil || !w.silent) && n.sel.Suspect(r.cell, hop.cell) {
		if w != nil {
			w.deadAt = 0
		}
		n.sel.SetSuspect(r.cell, hop.cell, false)
		n.notify(Change{Kind: PathRestored, NID: hop.id.NID, Local: r.spec.NID})
	}
	if g := n.gatewayOf(hop); g != nil && !g.reachable {
		g.checkAt = 0
	}
}

// pathLost fails, or resends, what was sent on connections that have closed.
func (n *Node) pathLost(r *rail, hop *remote, pid wire.PID, result lnd.Result) {
	if result.Status == lnd.OK {
		result.Status = lnd.RemoteDropped
	}
	result.MayHaveArrived = true
	if hop.known != nil {
		hop.known.stale = true
	}
	if n.sel.Suspect(r.cell, hop.cell) {
		n.charge(n.sel.PathTo(r.cell, hop.cell), failureKind(result.Status), result.Epoch)
	}
	n.endSilence(r, hop)
	if hop.id.PID.IsUser() {
		n.sel.Forget(r.cell, hop.cell)
	}
	lost := wire.ProcessID{NID: hop.id.NID, PID: pid}
	for m := range n.messages.All() {
		if m.rail == r && m.hop == hop && m.state == awaitingAnswer && m.epoch <= result.Epoch && covers(lost, m.tx.Peer) {
			n.attemptFailed(m, &result)
			n.settle(m)
		}
	}
}

// tendPaths cuts silent paths and probes the others. It returns when to look again.
func (n *Node) tendPaths(now instant) instant {
	next := never
	for key, w := range n.watched {
		switch {
		case w.probing:
		case key.rail.cell.Removed() || key.hop.cell.Removed() || !w.silent && !n.needsProbes(key, w, now):
			delete(n.watched, key)
			key.hop.watches--
			continue
		case key.rail.linkDown || key.hop.id.PID.IsUser():
		case now < w.probeAt:
			next = min(next, w.probeAt)
		case w.silent && n.inUse(key): // giving up on a probe could cost the connection
			w.probeAt = now + probeTimeout
		default:
			n.probe(key, w)
		}
		if w.silent && now >= w.cutAt {
			n.cutIfSpare(key, w, now)
		}
		if w.silent {
			next = min(next, w.cutAt)
		}
	}
	return next
}

func (n *Node) cutIfSpare(key pathKey, w *watch, now instant) {
	w.cutAt = now + n.config.FailoverDelay
	spare := n.sel.HasAlternative(&selector.Request{Dst: key.hop.cell}, n.sel.PathTo(key.rail.cell, key.hop.cell))
	for m := range n.messages.All() {
		if spare = spare || key.carries(m) && n.canMove(m); spare {
			break
		}
	}
	if spare {
		n.disconnect(key, w)
	}
}

// disconnect ends the silence too: the backend says nothing of a dial that had no
// message waiting.
func (n *Node) disconnect(key pathKey, w *watch) {
	w.silent = false
	n.later(action{backend: func() { key.rail.ni.Disconnect(key.hop.id) }})
}

func (n *Node) needsProbes(key pathKey, w *watch, now instant) bool {
	local, cell := key.rail.cell, key.hop.cell
	if key.hop.id.PID.IsUser() { // it cannot be dialled, so it must show itself
		return false
	}
	if n.isSelf(key.hop.id) { // the NID has since become ours, and a probe would take the loopback
		return false
	}
	if p := key.hop; p.unlisted && p.known != nil && p.known.knowsUs { // the peer will push if the NID returns
		return false
	}
	if local.Health() == selector.MaxHealth && cell.Health() == selector.MaxHealth && !cell.Down() && !n.sel.Suspect(local, cell) {
		return false
	}
	heard, last := false, instant(0)
	for _, ni := range cell.Peer().NIs() {
		heard, last = heard || ni.EverHeard(), max(last, n.remoteOf(ni).heardAt)
	}
	if cell.EverHeard() {
		last = key.hop.heardAt
	}
	limit := n.config.RecoveryLimit
	return w.wanted || heard && (limit == 0 || now-last < limit)
}

func (n *Node) probe(key pathKey, w *watch) {
	ping := pingRequest(key.hop.id)
	ping.Source, ping.OnlyTarget, ping.NoResend, ping.Timeout = key.rail.spec.NID, true, true, w.patience
	started, usedAt := n.clock.now, key.hop.usedAt
	healthBefore := key.rail.cell.Health() + key.hop.cell.Health()
	w.probing, w.wanted = true, false
	w.probes++
	n.sendPing(ping, purposeProbe, func(result PingResult, err error) {
		w.probing = false
		if err == nil {
			w.silent = false
			n.pathAnswered(key.rail, key.hop)
			n.learnStatus(key.hop, &result.PingInfo)
			if key.rail.cell.Health()+key.hop.cell.Health() > healthBefore {
				w.probeAt, w.gap, w.probes = 0, firstProbeAfter, 0
				return
			}
		} else {
			n.probeFailed(key, w, err)
		}
		w.gap = min(2*w.gap, longestProbeGap)
		w.probeAt = started + w.gap - rand.N(w.gap/4)
	})
	key.hop.usedAt = usedAt // a probe does not keep a dead peer from expiring
}

func (n *Node) probeFailed(key pathKey, w *watch, err error) {
	var failure *Error
	if !errors.As(err, &failure) || !errors.Is(err, ErrTimeout) {
		return
	}
	if !w.silent {
		w.patience = min(2*w.patience, longestProbeGap)
	}
	if (failure.Stage == lnd.StageConnect || failure.Stage == lnd.StageRoute) && !n.inUse(key) {
		n.disconnect(key, w) // the next probe should not wait out this dial's retransmissions
	}
}

func (n *Node) inUse(key pathKey) bool {
	for m := range n.messages.All() {
		if key.carries(m) {
			return true
		}
	}
	return false
}

// SetHealth forces the health, from 0 to 1000, of a local NI or a known peer NI.
func (n *Node) SetHealth(nid wire.NID, health int) error {
	if health < 0 || health > selector.MaxHealth {
		return invalid("health %d is not from 0 to %d", health, selector.MaxHealth)
	}
	n.mu.Lock()
	defer n.unlockAside()
	if r, err := n.findRail(nid); err == nil {
		r.cell.SetHealth(health)
		n.wake()
		n.watchRail(r)
		n.reviewRails(n.clock.now)
		return nil
	}
	p, err := n.findPeer(nid)
	if err != nil {
		return err
	}
	p.cell.SetHealth(health)
	n.watchPeer(p)
	return nil
}
