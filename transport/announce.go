package transport

import (
	"errors"
	"slices"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// announcement is what the node says of itself. The byte slices are replaced,
// never changed, since replies under way point into them.
type announcement struct {
	state     wire.PingInfo
	info      []byte
	forNative []byte // info and nativeTrailer
	pushing   int
}

// discoverable reports whether a kernel can dial the node at every NID, which it
// will if it is told of them.
func (n *Node) discoverable() bool { return n.config.Listen && n.config.PID == wire.LustrePID }

const soleFeatures = wire.FeatureNIStatus | wire.FeatureRoutingDisabled | wire.FeatureMultiRail

// soleInfo is all that a node that is not discoverable tells a kernel: one NID,
// with discovery off.
func (n *Node) soleInfo(r *rail) []byte {
	return encodeInfo(&wire.PingInfo{
		Features: soleFeatures, PID: n.config.PID, Sequence: n.announced.state.Sequence,
		NIs: []wire.PingNI{{NID: r.spec.NID, Status: wire.StatusUp}},
	})
}

func encodeInfo(info *wire.PingInfo) []byte {
	b, err := info.AppendBinary(nil)
	if err != nil {
		panic("transport: the node's own NIDs do not encode: " + err.Error()) // openRail checked them
	}
	return b
}

func (r *rail) status() wire.NIStatus {
	if r.linkDown || r.exhausted || r.deserted {
		return wire.StatusDown
	}
	return wire.StatusUp
}

// announce rebuilds the ping info and, if it changed, pushes it to the peers that
// hold the old one.
func (n *Node) announce() {
	a := &n.announced
	info := wire.PingInfo{Features: soleFeatures, PID: n.config.PID, Sequence: a.state.Sequence}
	if n.router.on {
		info.Features &^= wire.FeatureRoutingDisabled
	}
	if !n.config.DisableDiscovery {
		info.Features |= wire.FeatureDiscovery
	}
	for _, local := range n.sel.Locals() {
		info.NIs = append(info.NIs, wire.PingNI{NID: local.NID(), Status: railOf(local).status()})
	}
	if a.info != nil && info.Features == a.state.Features && slices.Equal(info.NIs, a.state.NIs) {
		return
	}
	if a.info == nil || info.Features != a.state.Features || len(info.NIs) != len(a.state.NIs) {
		info.Sequence++
	}
	encoded := encodeInfo(&info)
	a.state, a.forNative = info, append(encoded, nativeTrailer...)
	a.info = a.forNative[:len(encoded)]
	for peer := range n.sel.Peers() {
		if known := n.remoteOf(peer.NIs()[0]).known; known != nil && known.knowsUs {
			n.pushChange(known, peer.NIs()[0])
		}
	}
}

// pushChange keeps one push a peer under way, so that the last to arrive is the newest.
func (n *Node) pushChange(known *acquaintance, to *selector.PeerNI) {
	if known.pushing {
		known.pushAgain = true
		return
	}
	known.pushing, known.pushAgain = true, false
	n.announced.pushing++
	push := Request{Target: to.ID(), Data: n.announced.info}
	if from := known.routedFrom; from != nil && n.sel.Healthy(from.cell) {
		push.Source = from.spec.NID
	}
	n.sendPush(push, func(err error) {
		n.announced.pushing--
		known.pushing = false
		known.stale = known.stale || err != nil
		if known.pushAgain && n.phase == running {
			n.pushChange(known, known.current)
		}
	})
}

func (n *Node) sendPush(r Request, then func(error)) {
	r.Portal, r.MatchBits, r.Ack, r.Repeatable = wire.PingPortal, wire.PingMatchBits, true, true
	n.sendOwn(r, wire.Put, purposeDiscovery, func(_ outcome, err error) {
		if errors.Is(err, lnd.ErrTranslated) { // as on a shared NID, the node goes unannounced
			err = nil
		}
		then(err)
	})
}

// reviewRails announces an interface down while its health is exhausted and, on a
// router, while its network is silent. It returns when to look again.
func (n *Node) reviewRails(now instant) instant {
	next, changed := never, false
	for _, local := range n.sel.Locals() {
		r := railOf(local)
		before := r.status()
		health := local.Health()
		r.exhausted = health == 0 || r.exhausted && health < selector.MaxHealth
		if health < selector.MaxHealth && !r.linkDown && now >= r.witnessAt {
			n.watchRail(r)
		}
		r.deserted = false
		if n.router.on && n.config.RouterCheckInterval != Off {
			limit := max(n.netHeardAt(r.spec.NID.Net()), n.router.since) + n.config.routerSilence()
			if r.deserted = now >= limit; !r.deserted {
				next = min(next, limit)
			}
		}
		changed = changed || r.status() != before
	}
	if changed {
		n.announce()
	}
	return next
}

func (n *Node) netHeardAt(net wire.Net) (last instant) {
	for _, r := range n.rails {
		if r.spec.NID.Net() == net {
			last = max(last, r.heardAt)
		}
	}
	return last
}
