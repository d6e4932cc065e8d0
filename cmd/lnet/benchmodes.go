package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/benchnode"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/fleet"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// runAgainst loads the targets from this host.
func (b *benchCommand) runAgainst(cmd *cobra.Command, targets []wire.NID) error {
	specs, err := b.sweep(targets, b.checkSpec)
	if err != nil {
		return err
	}
	workers, err := b.startWorkers(cmd, targets)
	if err != nil {
		return err
	}
	defer workers.Close()
	defer warnOfSmallBuffer(cmd, workers[0])
	return b.measureAll(cmd, specs, func(ctx context.Context, _ int, spec bench.Spec) ([]bench.Result, error) {
		return workers.Run(ctx, spec)
	})
}

// warnOfSmallBuffer says when the figures of RoCE in software measured this host's receive buffer.
func warnOfSmallBuffer(cmd *cobra.Command, node *transport.Node) {
	for _, ni := range node.Interfaces() {
		room, wasFull := ni.Counters["sink_budget_bytes"], ni.Counters["dropped_overflow_total"]+ni.Counters["sink_waits_total"] > 0
		if wasFull && room < wire.MTU {
			warner(cmd)(fmt.Sprintf("the receive buffer of %s holds only %s, which slowed the load; run `sysctl -w net.core.rmem_max=16777216`, or grant CAP_NET_ADMIN",
				ni.NID, units.Bytes(int64(room))))
		}
	}
}

func (b *benchCommand) startWorkers(cmd *cobra.Command, targets []wire.NID) (benchnode.Workers, error) {
	plan, err := b.plan(cmd, targets...)
	if err == nil && b.allRails {
		err = benchnode.AddRails(cmd.Context(), plan, targets, b.timeout)
	}
	if err != nil {
		return nil, err
	}
	plan.Listen = b.listen
	return benchnode.Start(cmd.Context(), plan, b.workers)
}

// runAlone loads a peer in this process.
func (b *benchCommand) runAlone(cmd *cobra.Command) error {
	if len(b.NIDs) > 0 || b.Networks != "" || len(b.Files) > 0 || b.listen {
		return usagef("give the NID to load; without one, bench uses only the loopback")
	}
	targets := []wire.NID{benchnode.Loopback()}
	if _, err := b.sweep(targets, b.checkSpec); err != nil {
		return err
	}
	var member *selftest.MemberConfig
	if b.spec.Selftest {
		member = new(selftest.MemberConfig)
	}
	port, stop, err := benchnode.ServeLoopback(cmd.Context(), b.options(cmd), member)
	if err != nil {
		return err
	}
	defer stop()
	b.Port = port
	b.say(cmd, "no NID given: loading a peer in this process, over the loopback")
	return b.runAgainst(cmd, targets)
}

// runGroup is the console of selftest nodes that load each other.
func (b *benchCommand) runGroup(cmd *cobra.Command) error {
	clients, clientsErr := b.readNIDs(cmd, b.from)
	servers, serversErr := b.readNIDs(cmd, b.to)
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
	console, err := b.startWorkers(cmd, slices.Concat(clients, servers))
	if err != nil {
		return err
	}
	defer console.Close()
	return b.measureAll(cmd, specs, func(ctx context.Context, _ int, spec bench.Spec) ([]bench.Result, error) {
		return bench.RunGroup(ctx, group(spec), console[0])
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
	workers, stop, err := job.Start(ctx, b.options(cmd), b.workers)
	if err != nil {
		return err
	}
	defer stop()
	if job.Rank > 0 {
		follower, err := fleet.Dial(ctx, job)
		if err != nil {
			return err
		}
		return follower.Follow(ctx, workers[0].ID().NID, specs, workers.Run)
	}
	leader, err := fleet.Lead(ctx, job, workers[0].NIDs(), fleet.JoinTimeout)
	if err != nil {
		return err
	}
	defer leader.Close()
	b.say(cmd, fmt.Sprintf("%d nodes have joined, on port %d", len(leader.Present()), job.Port))
	return b.measureAll(cmd, specs, func(ctx context.Context, index int, spec bench.Spec) ([]bench.Result, error) {
		return leader.Measure(ctx, index, spec, b.allPairs, workers.Run)
	})
}
