package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// nodePlan is a node that has yet to start. A command may still change it.
type nodePlan struct {
	transport.Config
	config.Drivers
	flags *nodeFlags
	// chosen reports that the user named no NI, so that IP routing picks them.
	chosen bool
	// spare lists the NIs of --config that a one-shot command can do without.
	spare []wire.NID
	warn  io.Writer
}

// start runs the node that the flags describe, fit to reach the targets.
func (f *nodeFlags) start(cmd *cobra.Command, targets ...wire.NID) (*transport.Node, error) {
	p, err := f.plan(cmd, targets...)
	if err != nil {
		return nil, err
	}
	return p.start(cmd.Context())
}

// start falls back on the NIs that the targets need: on a host with a live mount,
// the kernel has the o2ib NIDs of the site's file.
func (p *nodePlan) start(ctx context.Context) (*transport.Node, error) {
	node, err := transport.New(ctx, p.Config)
	if statusOf(err) != exitHost || len(p.spare) == 0 {
		return node, err
	}
	p.Interfaces = slices.DeleteFunc(p.Interfaces, func(ni transport.Interface) bool { return slices.Contains(p.spare, ni.NID) })
	p.Routes = slices.DeleteFunc(p.Routes, func(r transport.Route) bool {
		return slices.ContainsFunc(p.spare, func(nid wire.NID) bool { return nid.Net() == r.Gateway.Net() })
	})
	node, again := transport.New(ctx, p.Config)
	if again == nil {
		fmt.Fprintf(p.warn, "warning: going on without %s: %v\n", joinNIDs(p.spare), err)
	}
	p.spare = nil
	return node, again
}

// spareNIs returns the NIs whose kind of network leads to none of the targets.
func (p *nodePlan) spareNIs(targets []wire.NID) (spare []wire.NID) {
	needed := map[wire.NetType]bool{}
	for _, target := range targets {
		net := target.Net()
		if i := slices.IndexFunc(p.Routes, func(r transport.Route) bool { return r.Net == net }); i >= 0 {
			net = p.Routes[i].Gateway.Net()
		}
		needed[net.Type()] = true
	}
	for _, ni := range p.Interfaces {
		if !needed[ni.NID.Net().Type()] {
			spare = append(spare, ni.NID)
		}
	}
	if len(spare) == len(p.Interfaces) {
		return nil
	}
	return spare
}

// plan turns the flags into a configuration. Flags override the file.
func (f *nodeFlags) plan(cmd *cobra.Command, targets ...wire.NID) (*nodePlan, error) {
	settings, err := f.settings(cmd)
	if err != nil {
		return nil, err
	}
	p := &nodePlan{flags: f, chosen: len(settings.NIs) == 0, warn: cmd.ErrOrStderr()}
	routes := f.routes
	if p.chosen {
		p.Routes = slices.Concat(f.routes, settings.Routes)
		nids, err := p.chooseNIDs(targets)
		if err != nil {
			return p, err
		}
		settings.NIs = withNIDs(nil, nids)
		if len(targets) > 0 { // a route that no target takes would need an NI of its own
			routes = slices.DeleteFunc(slices.Clone(routes), func(r transport.Route) bool {
				return !slices.ContainsFunc(nids, func(nid wire.NID) bool { return nid.Net() == r.Gateway.Net() })
			})
		}
	}
	if p.Config, p.Drivers, err = settings.NodeConfig(); err != nil {
		return nil, err
	}
	p.Routes = slices.DeleteFunc(p.Routes, func(old transport.Route) bool {
		return slices.ContainsFunc(routes, func(r transport.Route) bool { return r.Net == old.Net })
	})
	p.Routes = append(p.Routes, routes...)
	if !p.chosen && len(f.nids) == 0 && f.networks == "" {
		p.spare = p.spareNIs(targets)
	}
	p.Logger = f.logger(cmd)
	p.applyFlags()
	return p, nil
}

// settings reads --config, and puts the NIs of --networks and --nid in place of its own.
func (f *nodeFlags) settings(cmd *cobra.Command) (*config.Settings, error) {
	for _, nid := range f.nids {
		if err := checkNet(nid.Net()); err != nil {
			return nil, err
		}
	}
	file, named := new(config.Settings), new(config.Settings)
	if f.configFile != "" || f.networks != "" {
		host, err := config.LocalHost()
		if err != nil {
			return nil, withStatus(exitHost, err)
		}
		if f.configFile != "" {
			file, err = config.Load(f.configFile, host)
		}
		if f.networks != "" && err == nil {
			named, err = config.ParseNetworks(f.networks, host)
		}
		if err != nil {
			return nil, withStatus(exitUsage, err)
		}
	}
	if f.role == listener || f.verbose {
		for _, warning := range slices.Concat(file.Warnings, named.Warnings) {
			fmt.Fprintf(cmd.ErrOrStderr(), "warning: %s\n", warning)
		}
	}
	nis := withNIDs(named.NIs, f.nids)
	for i := range nis {
		if j := slices.IndexFunc(file.NIs, func(ni config.NI) bool { return ni.Net == nis[i].Net }); j >= 0 {
			nis[i].Tunables = file.NIs[j].Tunables
		}
	}
	if len(nis) > 0 {
		file.NIs = nis
	}
	return file, nil
}

// withNIDs adds the NIDs that nis lack.
func withNIDs(nis []config.NI, nids []wire.NID) []config.NI {
	for _, nid := range nids {
		if !slices.ContainsFunc(nis, func(ni config.NI) bool { return ni.NID == nid }) {
			nis = append(nis, config.NI{Net: nid.Net(), NID: nid})
		}
	}
	return nis
}

func checkNet(net wire.Net) error {
	if t := net.Type(); t != wire.TCP && t != wire.O2IB {
		return fmt.Errorf("%w: the network %s is neither tcp nor o2ib", errors.ErrUnsupported, net)
	}
	return nil
}

func (p *nodePlan) applyFlags() {
	f, t, r := p.flags, p.TCP, p.RDMA
	p.Listen = bool(f.role)
	p.Forward = p.Forward && p.Listen
	p.Repin = f.repin
	p.Allow = f.allow
	t.Port, r.Port = cmp.Or(f.port, t.Port), cmp.Or(f.port, r.Port)
	t.ConnsPerPeer, r.ConnsPerPeer = cmp.Or(f.connsPerPeer, t.ConnsPerPeer), cmp.Or(f.connsPerPeer, r.ConnsPerPeer)
	if f.peerCredits > 0 { // on o2ib it is also the queue depth, as in a kernel
		r.QueueDepth = min(max(f.peerCredits, 8), 255)
	}
	t.Accept = cmp.Or(f.accept, t.Accept)
	t.BusyPoll, r.BusyPoll = f.busyPoll, f.busyPoll
	t.AllowNAT, r.AllowNAT = f.allowNAT, f.allowNAT
	for _, set := range f.limits {
		set(p)
	}
	for i := range p.Interfaces {
		p.setCredits(&p.Interfaces[i])
	}
}

// addNIDs adds those that are not local NIs yet.
func (p *nodePlan) addNIDs(nids ...wire.NID) error {
	for _, nid := range nids {
		if slices.ContainsFunc(p.Interfaces, func(ni transport.Interface) bool { return ni.NID == nid }) {
			continue
		}
		ni, err := p.newInterface(nid)
		if err != nil {
			return err
		}
		p.Interfaces = append(p.Interfaces, ni)
	}
	return nil
}

func (p *nodePlan) newInterface(nid wire.NID) (transport.Interface, error) {
	ni := transport.Interface{NID: nid, Driver: p.For(nid.Net())}
	p.setCredits(&ni)
	return ni, checkNet(nid.Net())
}

func (p *nodePlan) setCredits(ni *transport.Interface) {
	ni.Credits = cmp.Or(p.flags.credits, ni.Credits)
	ni.PeerCredits = cmp.Or(p.flags.peerCredits, ni.PeerCredits)
}

// logger is silent for a one-shot command, whose errors say what went wrong.
func (f *nodeFlags) logger(cmd *cobra.Command) *slog.Logger {
	level := slog.LevelWarn
	if f.verbose {
		level = slog.LevelDebug
	} else if f.role == oneShot {
		return slog.New(slog.DiscardHandler)
	}
	options := &slog.HandlerOptions{Level: level}
	if f.json {
		return slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), options))
	}
	return slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), options))
}

// joinNIDs writes NIDs with commas, as lnetctl takes them.
func joinNIDs(nids []wire.NID) string {
	texts := make([]string, len(nids))
	for i, nid := range nids {
		texts[i] = nid.String()
	}
	return strings.Join(texts, ",")
}
