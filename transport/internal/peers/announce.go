package peers

import (
	"slices"

	"github.com/lnetgo/lnetgo/internal/native"
	"github.com/lnetgo/lnetgo/wire"
)

// An announcement is what the node says of itself. It is replaced, never changed, since
// replies that are under way point into it.
type announcement struct {
	state     wire.PingInfo
	info      []byte
	forNative []byte // info and native.Trailer
}

const soleFeatures = wire.FeatureNIStatus | wire.FeatureRoutingDisabled | wire.FeatureMultiRail

// PingInfo returns the answer to a ping that came by r. It needs no lock.
func (t *Table) PingInfo(r *Rail, native bool) []byte {
	switch {
	case native:
		return t.announced.Load().forNative
	case t.config.Discoverable || r.Cell == nil:
		return t.announced.Load().info
	}
	return t.soleInfo(r)
}

// soleInfo is all that a node that is not discoverable tells a kernel: one NID, with
// discovery off.
func (t *Table) soleInfo(r *Rail) []byte {
	return encodeInfo(&wire.PingInfo{
		Features: soleFeatures, PID: t.config.PID, Sequence: t.announced.Load().state.Sequence,
		NIs: []wire.PingNI{{NID: r.NID, Status: wire.StatusUp}},
	})
}

func encodeInfo(info *wire.PingInfo) []byte {
	b, err := info.AppendBinary(nil)
	if err != nil {
		panic("transport: the node's own NIDs do not encode: " + err.Error()) // they were checked when they were added
	}
	return b
}

// Announce rebuilds the ping info and, if it has changed, pushes it to the peers that
// hold the old one.
func (t *Table) Announce() {
	info := wire.PingInfo{Features: soleFeatures, PID: t.config.PID, Sequence: 1}
	if t.forwarding {
		info.Features &^= wire.FeatureRoutingDisabled
	}
	if !t.noDiscovery.Load() {
		info.Features |= wire.FeatureDiscovery
	}
	for _, local := range t.Selector.Locals() {
		info.NIs = append(info.NIs, wire.PingNI{NID: local.NID(), Status: RailOf(local).Status()})
	}
	if old := t.announced.Load(); old != nil {
		if info.Features == old.state.Features && slices.Equal(info.NIs, old.state.NIs) {
			return
		}
		if info.Sequence = old.state.Sequence; info.Features != old.state.Features || len(info.NIs) != len(old.state.NIs) {
			info.Sequence++
		}
	}
	encoded := encodeInfo(&info)
	forNative := append(encoded, native.Trailer...)
	t.announced.Store(&announcement{info, forNative[:len(encoded)], forNative})
	for peer := range t.Selector.Peers() {
		if p := RemoteOf(peer.NIs()[0]); p.Known() && p.known.Load().knowsUs {
			t.pushChange(p.known.Load(), p.ID)
			t.host.Yield()
		}
	}
}

// Announcing reports whether a push of a change is under way.
func (t *Table) Announcing() bool { return t.pushing > 0 }

// pushChange keeps one push per peer under way, so that the last to arrive is the newest.
func (t *Table) pushChange(known *peerState, to wire.ProcessID) {
	if known.pushing {
		known.pushAgain = true
		return
	}
	known.pushing, known.pushAgain = true, false
	t.pushing++
	push := Request{Target: to}
	if from := known.routedFrom; from != nil && t.Selector.Healthy(from.Cell) {
		push.Source = from
	}
	t.host.Push(push, t.announced.Load().info, func(err error) {
		t.pushing--
		if known.pushing = false; err != nil {
			known.become(Stale)
		}
		if known.pushAgain && t.host.Running() {
			t.pushChange(known, known.primary.ID())
		}
	})
}
