package control

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/internal/lnetyaml"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func (c *Controller) showGlobals(*Request) (document, error) {
	values := config.Export(c.Node, c.Drivers).Global
	values["max_interfaces"], values["lnd_timeout"] = wire.MaxInterfaces, int(c.Node.Config().LNDTimeout.Seconds())
	var m lnetyaml.Map
	for _, name := range []string{
		"numa_range", "max_interfaces", "discovery", "drop_asym_route", "retry_count", "transaction_timeout", "health_sensitivity", "lnd_timeout", "recovery_limit",
	} {
		m.Add(name, values[name])
	}
	return fields("global", m), nil
}

func (c *Controller) showRouting(*Request) (document, error) {
	node := c.Node.Config()
	b := node.RouterBuffers
	return fields("routing", fields("enable", map[bool]int{true: 1}[node.Forward]), "buffers", fields("tiny", b.Tiny, "small", b.Small, "large", b.Large)), nil
}

// importSettings adds a file's settings to those in force or, with Delete, takes its NIs,
// routes, peers and policies away.
func (c *Controller) importSettings(ctx context.Context, r *Request) error {
	// Its NIs have their NIDs already, so no host is needed.
	given, err := config.Parse(nil, config.File{Name: "the import", Text: r.Settings})
	if err != nil {
		return invalid("%v", err)
	} else if err := CheckFlags(c.Flags, given.Serve, r.Positions); err != nil && len(given.Serve) > 0 && !r.Delete {
		return err
	}
	from, to := Setup{}, Setup{Positions: r.Positions}
	settings := config.Export(c.Node, c.Drivers)
	if from.Config, from.Drivers, err = settings.NodeConfig(); err != nil {
		return err
	}
	if r.Delete {
		subtract(settings, given)
	} else if err := merge(settings, given); err != nil {
		return locate(r.Positions, invalid("%v", err), "retry_count", "transaction_timeout")
	}
	if to.Config, to.Drivers, err = settings.NodeConfig(); err != nil {
		return err
	}
	usable := indexBy(to.Routes, func(r transport.Route) transport.Route { return r })
	for _, route := range given.Routes {
		if _, ok := usable[route]; !ok && !r.Delete {
			err := invalid("the route to %s through %s does not suit the node: %s", route.Net, route.Gateway, whyUnusable(route, to.Interfaces))
			return locate(r.Positions, err, config.RouteName(route))
		}
	}
	return c.apply(ctx, from, to)
}

func whyUnusable(route transport.Route, nis []transport.Interface) string {
	switch {
	case slices.ContainsFunc(nis, func(ni transport.Interface) bool { return ni.NID.Net() == route.Net }):
		return "it has an NI on " + route.Net.String()
	case slices.ContainsFunc(nis, func(ni transport.Interface) bool { return ni.NID == route.Gateway }):
		return "it is that gateway"
	}
	return "it has no NI on " + route.Gateway.Net().String()
}

// without returns the items that have no counterpart among others.
func without[T any, K comparable](items, others []T, key func(T) K) []T {
	index := indexBy(others, key)
	return slices.DeleteFunc(items, func(item T) bool { _, ok := index[key(item)]; return ok })
}

func subtract(s, given *config.Settings) {
	s.NIs = without(s.NIs, given.NIs, func(ni config.NI) wire.NID { return ni.NID })
	s.Routes = without(s.Routes, given.Routes, func(r transport.Route) transport.Route { return transport.Route{Net: r.Net, Gateway: r.Gateway} })
	s.Peers = without(s.Peers, given.Peers, func(p transport.StaticPeer) wire.NID { return p.NIDs[0] })
	s.Policies = without(s.Policies, given.Policies, policyKey)
}

// exactKeys are those of Settings.Own that would hide a new value of Lustre's key.
var exactKeys = map[string]string{
	"tiny": "tiny-buffers", "small": "small-buffers", "large": "large-buffers", "transaction_timeout": "transaction-timeout", "recovery_limit": "recovery-limit",
	"ksocklnd.sock_timeout": "lnd-timeout", "ko2iblnd.timeout": "lnd-timeout",
	"lnet.alive_router_check_interval": "router-check-interval", "lnet.router_ping_timeout": "router-ping-timeout",
}

func merge(s, given *config.Settings) error {
	var added []config.NI
	for _, ni := range given.NIs {
		if i := slices.IndexFunc(s.NIs, func(has config.NI) bool { return has.NID == ni.NID }); i >= 0 {
			maps.Copy(s.NIs[i].Tunables, ni.Tunables)
		} else {
			added = append(added, ni)
		}
	}
	subtract(s, &config.Settings{Routes: given.Routes, Peers: given.Peers, Policies: given.Policies})
	s.NIs, s.Routes = append(s.NIs, added...), append(s.Routes, given.Routes...)
	s.Peers, s.Policies = append(s.Peers, given.Peers...), append(s.Policies, given.Policies...)
	if s.Buffers == nil {
		s.Buffers = map[string]int{}
	}
	// As in a kernel, turning health off ends the resends too.
	if sensitivity, ok := given.Global["health_sensitivity"]; ok && sensitivity == 0 && s.Global["health_sensitivity"] != 0 {
		s.Global["retry_count"] = 0
	}
	for _, values := range [][2]map[string]int{{s.Global, given.Global}, {s.Buffers, given.Buffers}} {
		for name, value := range values[1] {
			values[0][name] = value
			delete(s.Own, exactKeys[name])
		}
	}
	for id, value := range given.Options {
		s.Options[id] = value
		delete(s.Own, exactKeys[id])
	}
	maps.Copy(s.Own, given.Own)
	if s.Global["retry_count"] > s.Global["transaction_timeout"] {
		return errors.New("retry_count would exceed transaction_timeout, which leaves an attempt under a second")
	}
	return nil
}

// discover asks each peer for its NIDs, and fails if any does not answer.
func (c *Controller) discover(ctx context.Context, r *Request) (document, error) {
	nids, err := r.expandNIDs()
	if err != nil {
		return nil, err
	} else if len(nids) == 0 {
		return nil, invalid("give a NID")
	}
	// The client must get the cause before its own wait ends.
	ctx, cancel := context.WithTimeout(ctx, r.Timeout-r.Timeout/10)
	defer cancel()
	entries, errs := make([]lnetyaml.Map, len(nids)), make([]error, len(nids))
	var wg sync.WaitGroup
	for i, nid := range nids {
		wg.Go(func() {
			answer, err := c.Node.Discover(ctx, nid)
			if errs[i] = err; errors.Is(err, context.DeadlineExceeded) {
				errs[i] = errors.New(nid.String() + " did not answer")
			}
			entries[i] = fields("primary nid", c.Node.PrimaryNID(nid), "Multi-Rail", answer.Features&wire.FeatureMultiRail != 0,
				"peer ni", list(answer.NIs, func(ni wire.PingNI) lnetyaml.Map { return fields("nid", ni.NID) }))
		})
	}
	wg.Wait()
	return fields("discover", entries), errors.Join(errs...)
}
