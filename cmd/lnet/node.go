package main

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// nodePlan is a node that has yet to start. A command may still change it.
type nodePlan struct {
	transport.Config
	backends
	flags *nodeFlags
	// chosen reports that the user named no NI, so that IP routing picks them.
	chosen bool
}

// start runs the node that the flags describe, fit to reach the targets.
func (f *nodeFlags) start(cmd *cobra.Command, targets ...wire.NID) (*transport.Node, error) {
	p, err := f.plan(cmd, targets...)
	if err != nil {
		return nil, err
	}
	return p.start(cmd.Context())
}

func (p *nodePlan) start(ctx context.Context) (*transport.Node, error) {
	return transport.New(ctx, p.Config)
}

// plan turns the flags into a configuration. Flags override the file, and the
// NIs of --nid or --networks replace its NIs.
func (f *nodeFlags) plan(cmd *cobra.Command, targets ...wire.NID) (*nodePlan, error) {
	p := &nodePlan{flags: f}
	if err := p.load(cmd); err != nil {
		return nil, err
	}
	p.Listen = bool(f.role)
	p.Forward = p.Forward && p.Listen
	p.Repin = p.Repin || f.repin
	p.Routes = append(p.Routes, f.routes...)
	p.Logger = f.logger(cmd)
	p.Allow = wire.MustParseNIDList(strings.Join(f.allow, " ")) // each part has been parsed
	for _, set := range f.limits {
		set(p)
	}
	for i := range p.Interfaces {
		p.setCredits(&p.Interfaces[i])
	}
	if err := p.addNIDs(f.nids...); err != nil {
		return nil, err
	}
	if p.chosen = len(p.Interfaces) == 0; p.chosen {
		return p, p.chooseNIDs(targets)
	}
	return p, nil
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

func (p *nodePlan) newInterface(nid wire.NID) (ni transport.Interface, err error) {
	ni.NID = nid
	ni.Driver, err = p.driverFor(nid.Net())
	p.setCredits(&ni)
	return ni, err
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
	return slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: level}))
}

// joinNIDs writes NIDs with commas, as lnetctl takes them.
func joinNIDs(nids []wire.NID) string {
	texts := make([]string, len(nids))
	for i, nid := range nids {
		texts[i] = nid.String()
	}
	return strings.Join(texts, ",")
}
