package control

import (
	"context"
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A Setup is a node as files and flags describe it.
type Setup struct {
	transport.Config
	config.Drivers
	Positions config.Positions
}

// locate puts before err the position of the first of the names that a file has.
func locate(positions config.Positions, err error, names ...string) error {
	for _, name := range names {
		if at, ok := positions[name]; ok && err != nil {
			return fmt.Errorf("%s: %w", at, err)
		}
	}
	return err
}

// Reload takes the node from what its files said to what they say, all or nothing. NIs,
// routes, peers and policies that commands have added stay. So do routing and its buffers,
// unless the files have changed them, so that a router goes on forwarding.
func (c *Controller) Reload(ctx context.Context, from, to Setup) error {
	c.changing.Lock()
	defer c.changing.Unlock()
	now := c.Node.Config()
	if to.Forward == from.Forward {
		to.Forward = now.Forward
	}
	if to.RouterBuffers == from.RouterBuffers {
		to.RouterBuffers = now.RouterBuffers
	}
	return c.apply(ctx, from, to)
}

func (c *Controller) apply(ctx context.Context, from, to Setup) error {
	if err := needRestart(fixedChanges(from, to), to.Positions); err != nil {
		return err
	}
	now := c.Node.Config()
	var t transaction
	// This comes first, so that new NIs get the new LND timeout.
	t.add(func() error { return c.reconfigure(to.Config) }, func() error { return c.reconfigure(now) }, changedBuffers(&now, &to.Config)...)
	c.planNetworks(ctx, &t, &now, &from.Config, &to.Config, func() {
		c.planPeers(&t, now.Peers, from.Peers, to.Peers)
		c.planPolicies(&t, now.Policies, from.Policies, to.Policies)
		t.add(func() error { return c.Node.SetForwarding(to.Forward) }, func() error { return c.Node.SetForwarding(now.Forward) })
	})
	return allOrNone(t, func(s step) error { return locate(to.Positions, s.do(), s.names...) }, func(s step) error { return s.undo() })
}

// reconfigure notes the LND timeout of the NIs that are open, since they keep it.
func (c *Controller) reconfigure(to transport.Config) error {
	old := c.Node.Config().LNDTimeout
	for _, nid := range c.Node.NIDs() {
		c.keptTimeouts.LoadOrStore(nid, old)
	}
	return c.Node.Reconfigure(to)
}

func changedBuffers(now, to *transport.Config) (names []string) {
	a, b := now.RouterBuffers, to.RouterBuffers
	for name, changed := range map[string]bool{"tiny": a.Tiny != b.Tiny, "small": a.Small != b.Small, "large": a.Large != b.Large} {
		if changed {
			names = append(names, name, exactKeys[name])
		}
	}
	slices.Sort(names)
	return names
}

type step struct {
	do, undo func() error
	names    []string // of what it changes, as config.Positions has them
}

type transaction []step

func (t *transaction) add(do, undo func() error, names ...string) {
	*t = append(*t, step{do, undo, names})
}

func nidOf(ni transport.Interface) wire.NID { return ni.NID }

func indexBy[T any, K comparable](items []T, key func(T) K) map[K]T {
	index := make(map[K]T, len(items))
	for _, item := range items {
		index[key(item)] = item
	}
	return index
}

// difference returns the items of now that from has and to lacks, those that to has with
// another value, and the items of to that are new or have changed.
func difference[T any, K comparable](now, from, to []T, key func(T) K, same func(a, b T) bool) (stale, changed, wanted []T) {
	has, had, wants := indexBy(now, key), indexBy(from, key), indexBy(to, key)
	for _, item := range now {
		_, listed := had[key(item)]
		if want, kept := wants[key(item)]; listed && !kept {
			stale = append(stale, item)
		} else if kept && !same(item, want) {
			changed = append(changed, item)
		}
	}
	for _, item := range to {
		if old, ok := has[key(item)]; !ok || !same(old, item) {
			wanted = append(wanted, item)
		}
	}
	return stale, changed, wanted
}

// planNetworks adds before it removes, so that traffic always has a way. The steps of
// between come before any NI goes, since that cannot be undone without loss.
func (c *Controller) planNetworks(ctx context.Context, t *transaction, now, from, to *transport.Config, between func()) {
	type routeID struct {
		net     wire.Net
		gateway wire.NID
	}
	id := func(r transport.Route) routeID { return routeID{r.Net, r.Gateway} }
	oldNIs, _, newNIs := difference(now.Interfaces, from.Interfaces, to.Interfaces, nidOf, func(_, _ transport.Interface) bool { return true })
	stale, changed, wanted := difference(now.Routes, from.Routes, to.Routes, id, func(a, b transport.Route) bool { return a == b })
	on := func(nis []transport.Interface, r transport.Route) bool {
		return slices.ContainsFunc(nis, func(ni transport.Interface) bool { return ni.NID.Net() == r.Net })
	}
	route := func(r transport.Route) step {
		return step{func() error { return c.Node.AddRoute(r) }, func() error { return c.Node.RemoveRoute(r.Net, r.Gateway) }, []string{config.RouteName(r)}}
	}
	ni := func(want transport.Interface) step {
		return step{func() error { return c.addNI(ctx, want) }, func() error { return c.Node.RemoveInterface(ctx, want.NID) }, []string{want.NID.String()}}
	}
	remove := func(s step) { t.add(s.undo, s.do) }

	// A network cannot be both local and behind a route.
	for _, r := range stale {
		if on(newNIs, r) {
			remove(route(r))
		}
	}
	for _, want := range newNIs {
		*t = append(*t, ni(want))
	}
	replaced := indexBy(changed, id)
	for _, r := range wanted {
		if old, ok := replaced[id(r)]; ok {
			remove(route(old))
		}
		if !on(oldNIs, r) {
			*t = append(*t, route(r))
		}
	}
	for _, r := range stale {
		if !on(newNIs, r) {
			remove(route(r))
		}
	}
	between()
	for _, old := range oldNIs {
		remove(ni(old))
	}
	for _, r := range wanted {
		if on(oldNIs, r) {
			*t = append(*t, route(r))
		}
	}
}

func (c *Controller) planPeers(t *transaction, now, from, to []transport.StaticPeer) {
	primary := func(p transport.StaticPeer) wire.NID { return p.NIDs[0] }
	stale, changed, wanted := difference(now, from, to, primary, func(a, b transport.StaticPeer) bool {
		sorted := func(nids []wire.NID) []wire.NID { return slices.SortedFunc(slices.Values(nids), wire.NID.Compare) }
		return a.NonMultiRail == b.NonMultiRail && slices.Equal(sorted(a.NIDs), sorted(b.NIDs))
	})
	configure := func(p transport.StaticPeer) func() error { return func() error { return c.Node.ConfigurePeer(p) } }
	remove := func(p transport.StaticPeer) func() error {
		return func() error { return c.Node.RemovePeer(primary(p)) }
	}
	for _, p := range stale {
		t.add(remove(p), configure(p))
	}
	// Each first gives up the NIDs that it loses, which another may gain.
	wants := indexBy(wanted, primary)
	for _, p := range changed {
		kept := p
		kept.NIDs = slices.DeleteFunc(slices.Clone(p.NIDs), func(nid wire.NID) bool { return !slices.Contains(wants[primary(p)].NIDs, nid) })
		t.add(configure(kept), configure(p))
	}
	existing := indexBy(changed, primary)
	for _, p := range wanted {
		if old, ok := existing[primary(p)]; ok {
			old.NIDs = slices.DeleteFunc(slices.Clone(old.NIDs), func(nid wire.NID) bool { return !slices.Contains(p.NIDs, nid) })
			t.add(configure(p), configure(old), primary(p).String())
		} else {
			t.add(configure(p), remove(p), primary(p).String())
		}
	}
}

func policyKey(p transport.Policy) [3]string {
	return [3]string{p.Src.String(), p.Dst.String(), p.Router.String()}
}

// planPolicies puts those of to first, in their order, and then those that commands added.
func (c *Controller) planPolicies(t *transaction, now, from, to []transport.Policy) {
	listed := indexBy(slices.Concat(from, to), policyKey)
	next := slices.Concat(to, slices.DeleteFunc(slices.Clone(now), func(p transport.Policy) bool { _, ok := listed[policyKey(p)]; return ok }))
	same := 0
	for same < min(len(now), len(next)) && policyKey(now[same]) == policyKey(next[same]) && now[same].Priority == next[same].Priority {
		same++
	}
	for i, p := range slices.Backward(now[same:]) {
		t.add(func() error { return c.Node.RemovePolicy(same + i) }, func() error { return c.Node.AddPolicy(p, -1) })
	}
	for i, p := range next[same:] {
		t.add(func() error { return c.Node.AddPolicy(p, -1) }, func() error { return c.Node.RemovePolicy(same + i) })
	}
}
