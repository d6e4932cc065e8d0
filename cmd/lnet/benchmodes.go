package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/fleet"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// runAgainst loads the targets from this host.
func (b *benchCommand) runAgainst(cmd *cobra.Command, targets []wire.NID) error {
	specs, err := b.sweep(targets, b.checkSpec)
	if err != nil {
		return err
	}
	nodes, err := b.startWorkers(cmd, targets)
	defer closeAll(nodes)
	if err != nil {
		return err
	}
	return b.measureAll(cmd, specs, func(ctx context.Context, _ int, spec bench.Spec) ([]bench.Result, error) {
		return runOn(nodes)(ctx, spec)
	})
}

func runOn(nodes []*transport.Node) fleet.Runner {
	return func(ctx context.Context, spec bench.Spec) ([]bench.Result, error) {
		spec.Ports = portReader(nodes[0].NIDs())
		return bench.Run(ctx, spec, nodes...)
	}
}

func closeAll(nodes []*transport.Node) {
	for _, node := range nodes {
		node.Close()
	}
}

func isRDMA(ni transport.Interface) bool { return ni.NID.Net().Type() == wire.O2IB }

// startWorkers gives each worker a node. An o2ib NID has one owner, so there they
// share a node that has a connection for each.
func (b *benchCommand) startWorkers(cmd *cobra.Command, targets []wire.NID) (nodes []*transport.Node, err error) {
	plan, err := b.plan(cmd, targets...)
	if err != nil {
		return nil, err
	}
	if b.allRails {
		if err := b.addRails(cmd.Context(), plan, targets); err != nil {
			return nil, err
		}
	}
	plan.Listen = b.listen
	return b.startPlan(cmd.Context(), plan, slices.ContainsFunc(plan.Interfaces, isRDMA))
}

func (b *benchCommand) startPlan(ctx context.Context, plan *plan.Plan, shared bool) (nodes []*transport.Node, err error) {
	if shared && b.workers > 1 {
		plan.TCP.ConnsPerPeer = cmp.Or(plan.TCP.ConnsPerPeer, b.workers)
		plan.RDMA.ConnsPerPeer = cmp.Or(plan.RDMA.ConnsPerPeer, b.workers)
	}
	for len(nodes) < b.workers {
		node, err := plan.Start(ctx)
		if err != nil {
			return nodes, err
		}
		if shared {
			return slices.Repeat([]*transport.Node{node}, b.workers), nil
		}
		nodes = append(nodes, node)
	}
	return nodes, nil
}

// addRails asks the targets for their NIDs, and plans a local NI for each that
// this host has a route to.
func (b *benchCommand) addRails(ctx context.Context, plan *plan.Plan, targets []wire.NID) error {
	scout, err := plan.Start(ctx)
	if err != nil {
		return err
	}
	defer scout.Close()
	for _, target := range targets {
		ctx, cancel := context.WithTimeout(ctx, b.timeout)
		info, err := scout.Ping(ctx, target)
		cancel()
		if err != nil {
			return err
		}
		for _, ni := range info.NIs {
			if source, err := plan.SourceFor(ni.NID); err == nil {
				if err := plan.AddNIDs(source); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// runAlone loads a peer in this process, on the loopback and a free port.
func (b *benchCommand) runAlone(cmd *cobra.Command) error {
	if len(b.NIDs) > 0 || b.Networks != "" || b.ConfigFile != "" || b.listen {
		return usagef("give the NID to load; without one, bench uses only the loopback")
	}
	self := wire.MustParseNID("127.0.0.1@tcp")
	if _, err := b.sweep([]wire.NID{self}, b.checkSpec); err != nil {
		return err
	}
	peer, err := b.startLoopbackPeer(cmd, self)
	if err != nil {
		return err
	}
	defer peer.Close()
	stop, err := serveBenchmarks(peer, b.spec.Selftest, wire.NIDList{}, nil)
	if err != nil {
		return err
	}
	defer stop()
	b.say(cmd, "no NID given: loading a peer in this process, over the loopback")
	return b.runAgainst(cmd, []wire.NID{self})
}

func (b *benchCommand) startLoopbackPeer(cmd *cobra.Command, self wire.NID) (*transport.Node, error) {
	const tries = 5 // another process can take a free port before we do
	chosen := b.Port != 0
	for try := 1; ; try++ {
		if !chosen {
			probe, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				return nil, withStatus(exitHost, err)
			}
			b.Port = probe.Addr().(*net.TCPAddr).Port
			probe.Close()
		}
		plan, err := b.plan(cmd, self)
		if err != nil {
			return nil, err
		}
		plan.Listen = true
		peer, err := plan.Start(cmd.Context())
		if chosen || try == tries || !errors.Is(err, lnd.ErrInUse) {
			return peer, err
		}
	}
}

// runGroup is the console of selftest nodes that load each other.
func (b *benchCommand) runGroup(cmd *cobra.Command) error {
	clients, clientsErr := parseNIDs(b.from)
	servers, serversErr := parseNIDs(b.to)
	if err := cmp.Or(clientsErr, serversErr); err != nil {
		return err
	}
	group := func(spec bench.Spec) bench.Group {
		return bench.Group{Spec: spec, Clients: clients, Distribute: b.distribute, Span: b.span}
	}
	specs, err := b.sweep(servers, func(spec bench.Spec) error { return group(spec).Validate() })
	if err != nil {
		return err
	}
	nodes, err := b.startWorkers(cmd, slices.Concat(clients, servers))
	defer closeAll(nodes)
	if err != nil {
		return err
	}
	return b.measureAll(cmd, specs, func(ctx context.Context, _ int, spec bench.Spec) ([]bench.Result, error) {
		return bench.RunGroup(ctx, group(spec), nodes[0])
	})
}

// runFleet is one task of many that srun has started. Only the first reports.
func (b *benchCommand) runFleet(cmd *cobra.Command, job *fleet.Job) error {
	ctx := cmd.Context()
	if b.spec.Selftest || b.allRails {
		return usagef("under srun the tasks load each other: leave out --selftest, and name the rails with --networks")
	}
	specs, err := b.sweep([]wire.NID{wire.LoopbackNID()}, b.checkSpec) // each round has its own target
	if err != nil {
		return err
	}
	job.Port = cmp.Or(b.Port, job.Port)
	b.Port = job.Port
	nodes, err := b.startRank(cmd, job)
	defer closeAll(nodes)
	if err != nil {
		return fmt.Errorf("%s: %w", job.Hosts[job.Rank], err)
	}
	stop, err := serveBenchmarks(nodes[0], false, wire.NIDList{}, nil)
	if err != nil {
		return fmt.Errorf("%s: %w", job.Hosts[job.Rank], err)
	}
	defer stop()
	if job.Rank > 0 {
		return fleet.Follow(ctx, job, nodes[0].ID().NID, specs, runOn(nodes))
	}
	leader, err := fleet.Lead(ctx, job, nodes[0].ID().NID)
	if err != nil {
		return err
	}
	defer leader.Close()
	b.say(cmd, fmt.Sprintf("%d nodes have joined, on port %d", len(job.Hosts), job.Port))
	return b.measureAll(cmd, specs, func(ctx context.Context, index int, spec bench.Spec) ([]bench.Result, error) {
		return leader.Measure(ctx, index, spec, b.allPairs, runOn(nodes))
	})
}

// startRank runs a full node. Unless NIs are named, it takes the one that routes
// to the other tasks' hosts.
func (b *benchCommand) startRank(cmd *cobra.Command, job *fleet.Job) ([]*transport.Node, error) {
	neighbour, err := job.Neighbour(cmd.Context())
	if err != nil {
		return nil, withStatus(exitHost, err)
	}
	plan, err := b.plan(cmd, neighbour)
	if err != nil {
		return nil, err
	}
	plan.Listen = true
	return b.startPlan(cmd.Context(), plan, true)
}
