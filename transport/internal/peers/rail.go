package peers

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
	"github.com/lnetgo/lnetgo/wire"
)

// Rail is an open local NI.
type Rail struct {
	paths.Rail
	Driver lnd.Driver
	Info   lnd.Info
	// ClearAt is for the host.
	ClearAt time.Duration

	ready     atomic.Bool
	linkDown  atomic.Bool
	heardAt   stamp
	lastHeard atomic.Pointer[Remote] // one of the peers that were heard at heardAt
	netSilent atomic.Bool            // a router has heard nothing on this network for long

	exhausted bool          // its health fell to zero, and is not yet full again
	witnessAt time.Duration // when an unhealthy rail looks for another peer to probe
	watches   list.List[watch]
}

// RailOf returns the rail of a local NI. It needs no lock.
func RailOf(local *selector.Local) *Rail { return local.Owner.(*Rail) }

// Ready reports whether AddRail has set the rail up. Selection can offer it a moment
// sooner. It needs no lock.
func (r *Rail) Ready() bool { return r.ready.Load() }

// LinkDown reports whether the rail's link is down. It needs no lock.
func (r *Rail) LinkDown() bool { return r.linkDown.Load() }

// HeardAt returns when a message last came by the rail. It needs no lock.
func (r *Rail) HeardAt() time.Duration { return r.heardAt.get() }

// Status returns what the node announces of the rail.
func (r *Rail) Status() wire.NIStatus {
	if r.LinkDown() || r.exhausted || r.netSilent.Load() {
		return wire.StatusDown
	}
	return wire.StatusUp
}

// Rails returns the open rails, with those that are being removed. The caller must not
// change the slice.
func (t *Table) Rails() []*Rail { return t.rails }

// AddRail puts a rail whose NI has opened to use, and tells Multi-Rail peers.
func (t *Table) AddRail(r *Rail, linkDown bool) error {
	r.linkDown.Store(linkDown)
	r.heardAt.set(t.host.Now())
	cell, err := t.Selector.AddLocal(r.NID, r.Info.NUMANode, r)
	if err != nil {
		return err
	}
	cell.SetDown(linkDown)
	r.Cell = cell
	r.ready.Store(true)
	if t.rails = append(slices.Clip(t.rails), r); len(t.rails) > 1 {
		for _, r := range t.rails {
			r.Rank()
		}
	}
	if former := t.Find(wire.ProcessID{NID: r.NID, PID: t.config.PID}); former != nil && !former.Cell.Peer().Static() {
		t.remove(former.Cell.Peer()) // the NID has changed hands
	}
	for peer := range t.Selector.Peers() { // their probes ended with the network's last NI
		t.watchUnhealthy(peer)
	}
	t.Announce()
	return nil
}

// RetireRail takes a rail out of selection, and tells Multi-Rail peers.
func (t *Table) RetireRail(r *Rail) {
	t.Selector.RemoveLocal(r.Cell)
	t.linkLosses++
	t.Announce()
}

// ForgetRail drops a rail whose NI has closed.
func (t *Table) ForgetRail(r *Rail) {
	t.rails = slices.DeleteFunc(slices.Clone(t.rails), func(other *Rail) bool { return other == r })
}

// SetLink records the state of a rail's link. The caller then calls Announce.
func (t *Table) SetLink(r *Rail, up bool) {
	r.linkDown.Store(!up)
	r.Cell.SetDown(!up)
	if up {
		t.probeRailNow(r)
	} else {
		t.linkLosses++
	}
}

// SetForwarding records whether the node is a router, and tells peers.
func (t *Table) SetForwarding(on bool) {
	t.forwarding, t.forwardAt = on, t.host.Now()
	t.ReviewRails()
	t.Announce()
}

// ReviewRails announces an interface down while its health is exhausted and, on a router,
// while its network is silent. It returns when to look again.
func (t *Table) ReviewRails() time.Duration {
	now, next, changed := t.host.Now(), wheel.Never, false
	for _, local := range t.Selector.Locals() {
		r := RailOf(local)
		before := r.Status()
		health := local.Health()
		r.exhausted = health == 0 || r.exhausted && health < selector.MaxHealth
		if health < selector.MaxHealth && !r.LinkDown() && now >= r.witnessAt {
			t.WatchRail(r)
		}
		silent := false
		if c := &t.config; t.forwarding && c.RouterCheckInterval != 0 {
			limit := max(t.netHeardAt(r.NID.Net()), t.forwardAt) + c.RouterCheckInterval + c.RouterPingTimeout
			if silent = now >= limit; !silent {
				next = min(next, limit)
			}
		}
		if silent != r.netSilent.Load() {
			r.netSilent.Store(silent)
		}
		changed = changed || r.Status() != before
	}
	if changed {
		t.Announce()
	}
	return next
}

func (t *Table) netHeardAt(net wire.Net) (last time.Duration) {
	for _, r := range t.rails {
		if r.NID.Net() == net {
			last = max(last, r.HeardAt())
		}
	}
	return last
}
