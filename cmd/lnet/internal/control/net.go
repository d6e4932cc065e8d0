package control

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/internal/lnetyaml"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func (c *Controller) identify(*Request) (document, error) {
	return fields("PID", os.Getpid(), "NIDs", c.Node.NIDs()), nil
}

func (c *Controller) showNets(r *Request) (document, error) {
	loopback := transport.InterfaceStatus{NIStatus: transport.NIStatus{NID: wire.LoopbackNID(), Up: true, Priority: -1, NetPriority: -1}, NUMANode: -1}
	var nets []wire.Net
	byNet := map[wire.Net][]lnetyaml.Map{}
	for _, ni := range slices.Insert(c.Node.Interfaces(), 0, loopback) {
		if net := ni.NID.Net(); r.Net == 0 || r.Net == net {
			if byNet[net] == nil {
				nets = append(nets, net)
			}
			byNet[net] = append(byNet[net], c.localNI(&ni, r.Verbose))
		}
	}
	if len(nets) == 0 {
		return nil, notFound("the node has no NI on %s", r.Net)
	}
	return fields("net", list(nets, func(net wire.Net) lnetyaml.Map { return fields("net type", net, "local NI(s)", byNet[net]) })), nil
}

func (c *Controller) localNI(ni *transport.InterfaceStatus, verbose int) lnetyaml.Map {
	m := fields("nid", ni.NID, "status", upOrDown(ni.Up && !ni.LinkDown))
	if ni.Device != "" {
		m.Add("interfaces", fields("0", ni.Device))
	}
	if ni.Verbs != "" && (verbose > 0 || ni.Verbs != rdma.Kernel.String()) {
		m.Add("verbs", ni.Verbs)
	}
	if verbose == 0 {
		return m
	}
	m = append(m, traffic(&ni.NIStatus, verbose)...)
	if f := &ni.Failures; verbose >= 2 {
		m.Add("health stats", append(fields(
			"fatal_error", map[bool]int{true: 1}[ni.LinkDown], "health value", ni.Health,
			"interrupts", f[lnd.LocalInterrupt], "dropped", f[lnd.LocalDropped], "aborted", f[lnd.LocalAborted],
			"no route", f[lnd.LocalNoRoute], "timeouts", f[lnd.LocalTimeout], "error", f[lnd.LocalError],
		), probes(&ni.NIStatus)...))
		var counters lnetyaml.Map
		for _, name := range slices.Sorted(maps.Keys(ni.Counters)) {
			counters.Add(name, ni.Counters[name])
		}
		m.AddFilled("lnd stats", counters)
	}
	return append(m, c.tunables(ni)...)
}

// tunables gives 0, which to a kernel means off, for peer_timeout, and has one CPU
// partition. An interface's "dev cpt" is its NUMA node.
func (c *Controller) tunables(ni *transport.InterfaceStatus) lnetyaml.Map {
	node := c.Node.Config()
	m := fields("tunables", fields("peer_timeout", 0, "peer_credits", ni.PeerCredits,
		"peer_buffer_credits", node.RouterBuffers.PerPeer, "credits", ni.Credits))
	if kept, ok := c.keptTimeouts.Load(ni.NID); ok {
		node.LNDTimeout = kept.(time.Duration)
	}
	ofLND := func(conns, tos int) {
		m.Add("lnd tunables", fields("conns_per_peer", conns, "timeout", int(node.LNDTimeout.Seconds()), "tos", cmp.Or(tos, -1)))
	}
	switch d := c.Drivers.For(ni.NID.Net()).(type) {
	case *tcp.Driver:
		ofLND(d.CurrentConnsPerPeer(), d.TOS)
	case *rdma.Driver:
		ofLND(max(1, d.ConnsPerPeer), d.TOS)
	}
	return append(m, fields("dev cpt", ni.NUMANode, "CPT", "[0]")...)
}

func (c *Controller) addNIs(ctx context.Context, r *Request) error {
	nids, err := r.namedNIDs()
	if err != nil {
		return err
	} else if max(r.Credits, r.PeerCredits) > MaxCredits {
		return invalid("an NI has at most %d credits", MaxCredits)
	}
	return allOrNone(nids, func(nid wire.NID) error {
		return c.addNI(ctx, transport.Interface{NID: nid, Credits: r.Credits, PeerCredits: r.PeerCredits})
	}, func(nid wire.NID) error { return c.Node.RemoveInterface(ctx, nid) })
}

// addNI takes only the NID and any credits from want.
func (c *Controller) addNI(ctx context.Context, want transport.Interface) error {
	ni, err := c.NewInterface(want.NID)
	if err != nil {
		return err
	}
	ni.Credits, ni.PeerCredits = cmp.Or(want.Credits, ni.Credits), cmp.Or(want.PeerCredits, ni.PeerCredits)
	if err = c.Node.AddInterface(ctx, ni); err == nil {
		c.keptTimeouts.Delete(want.NID)
	}
	return err
}

// namedNIDs returns the NIDs that a request to add NIs stands for on this host.
func (r *Request) namedNIDs() (nids []wire.NID, err error) {
	byName := r.Net != 0 && len(r.Interfaces) > 0
	switch {
	case r.NID.IsValid() && len(r.Interfaces) == 0 && r.IP2Nets == "" && cmp.Or(r.Net, r.NID.Net()) == r.NID.Net():
		return []wire.NID{r.NID}, nil
	case r.NID.IsValid() || byName == (r.IP2Nets != ""):
		return nil, invalid("give --net with --if, or --nid, or --ip2net")
	case strings.ContainsAny(r.IP2Nets, "\"'\n\r"):
		return nil, invalid("--ip2net cannot hold quotes or line breaks")
	}
	host, err := config.LocalHost()
	if err != nil {
		return nil, err
	}
	var settings *config.Settings
	if byName {
		settings, err = config.ParseNetworks(fmt.Sprintf("%s(%s)", r.Net, strings.Join(r.Interfaces, ",")), host)
	} else {
		settings, err = config.Read("--ip2net", strings.NewReader(`options lnet ip2nets="`+r.IP2Nets+`"`), host)
	}
	if err != nil {
		return nil, invalid("%v", err)
	}
	node, _, err := settings.NodeConfig()
	for _, ni := range node.Interfaces {
		nids = append(nids, ni.NID)
	}
	if err == nil && len(nids) == 0 {
		err = fmt.Errorf("%w: none on this host matches", lnd.ErrNoInterface)
	}
	return nids, err
}

// chosenNIs returns the local NIDs that fit every one of the request's filters.
func (c *Controller) chosenNIs(r *Request) (nids []wire.NID, err error) {
	if r.Net == 0 && !r.NID.IsValid() && !r.All {
		return nil, invalid("give --net or --nid")
	} else if lo := wire.LoopbackNID(); r.NID == lo || r.Net == lo.Net() {
		return nil, invalid("%s is fixed", lo)
	}
	var devices []string
	for _, ni := range c.Node.Interfaces() {
		if cmp.Or(r.Net, ni.NID.Net()) == ni.NID.Net() && cmp.Or(r.NID, ni.NID) == ni.NID &&
			(len(r.Interfaces) == 0 || slices.Contains(r.Interfaces, ni.Device)) {
			nids, devices = append(nids, ni.NID), append(devices, ni.Device)
		}
	}
	if len(nids) == 0 || slices.ContainsFunc(r.Interfaces, func(name string) bool { return !slices.Contains(devices, name) }) {
		return nil, notFound("the node has no such NI; 'lnet net show' lists them")
	}
	return nids, nil
}

func (c *Controller) deleteNIs(ctx context.Context, r *Request) error {
	nids, err := c.chosenNIs(r)
	if err != nil {
		return err
	}
	return each(nids, func(nid wire.NID) error { return c.Node.RemoveInterface(ctx, nid) })
}

func (c *Controller) setNIs(_ context.Context, r *Request) error {
	if r.Health == nil && r.ConnsPerPeer == 0 {
		return invalid("give --health or --conns-per-peer")
	}
	nids, err := c.chosenNIs(r)
	if err != nil {
		return err
	}
	if r.ConnsPerPeer != 0 {
		err = c.setConnsPerPeer(nids, r.ConnsPerPeer)
	}
	if err != nil || r.Health == nil {
		return err
	}
	return each(nids, func(nid wire.NID) error { return c.Node.SetHealth(nid, *r.Health) })
}

func (c *Controller) setConnsPerPeer(chosen []wire.NID, n int) error {
	isTCP := func(nid wire.NID) bool { return nid.Net().Type() == wire.TCP }
	if !slices.ContainsFunc(chosen, isTCP) {
		return invalid("only a restart can change conns_per_peer on o2ib")
	} else if slices.ContainsFunc(c.Node.NIDs(), func(nid wire.NID) bool { return isTCP(nid) && !slices.Contains(chosen, nid) }) {
		return invalid("one conns_per_peer covers all tcp NIs; give --all")
	} else if err := c.Drivers.TCP.SetConnsPerPeer(n); err != nil {
		return invalid("%v", err)
	}
	return nil
}
