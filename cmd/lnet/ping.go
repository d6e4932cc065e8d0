package main

import (
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// maxTargets bounds the NIDs that ranges may stand for.
const maxTargets = 1 << 16

type pingCommand struct {
	*nodeFlags
	count, parallel int
	interval        time.Duration
	allPaths, quiet bool

	// oneTry gives up on a target whose first ping fails, as suits a sweep.
	oneTry bool
	plan   *nodePlan
	node   *transport.Node
	adding sync.Mutex // an NI to node
}

func newPingCommand() *cobra.Command {
	p := pingCommand{count: 3, parallel: 256, interval: 200 * time.Millisecond}
	cmd := &cobra.Command{
		Use:   "ping NID...",
		Short: "Ping LNet nodes, and time the round trip",
		Long: fmt.Sprintf(`Ping asks each NID for its node's description, and exits 1 if one never answered.
Times leave out the dial. It is safe beside a live mount.

Ranges of up to %d NIDs are swept in parallel. Unless -c is given, a sweep
tries a NID that does not answer only once.`, maxTargets),
		Example: `  lnet ping 192.0.2.1@tcp
  lnet ping '192.0.2.[10-99]@o2ib'
  lnet ping --all-paths 192.0.2.1@tcp
  lnet ping --route o2ib=192.0.2.254@tcp 198.51.100.1@o2ib`,
		Args: operands(1, unlimited, "a NID, such as 192.0.2.1@tcp"),
		RunE: p.run,
	}
	p.nodeFlags = addNodeFlags(cmd, oneShot, pingTimeout, "the bound on each ping")
	fs := cmd.Flags()
	fs.VarP(countFlag(&p.count, 0, math.MaxInt32), "count", "c", "pings to each NID; 0 is until interrupted")
	fs.VarP(durationFlag(&p.interval), "interval", "i", "the time between pings to one NID")
	fs.Var(countFlag(&p.parallel, 1, 4096), "parallel", "NIDs to ping at once")
	fs.BoolVar(&p.allPaths, "all-paths", false, "try every local NI against every NI of the peer")
	fs.BoolVarP(&p.quiet, "quiet", "q", false, "print only the summary; of a sweep, only the NIDs that answered")
	return cmd
}

// parseTargets expands NIDs, PID-NIDs and ranges, and reports whether there was a range.
func parseTargets(args []string) (targets []wire.ProcessID, ranged bool, err error) {
	seen := map[wire.ProcessID]bool{}
	add := func(id wire.ProcessID) {
		if !seen[id] {
			seen[id] = true
			targets = append(targets, id)
		}
	}
	for _, arg := range args {
		if id, err := parseTarget(arg); err == nil {
			add(id)
			continue
		}
		list, err := wire.ParseNIDList(arg)
		if err != nil {
			return nil, false, withStatus(exitUsage, err)
		}
		nids, err := list.Expand(maxTargets)
		if err != nil {
			return nil, false, withStatus(exitUsage, err)
		} else if len(nids) == 0 {
			return nil, false, usagef("%q names no NID", arg)
		}
		for _, nid := range nids {
			add(wire.ProcessID{NID: nid, PID: wire.LustrePID})
		}
		if ranged = true; len(targets) > maxTargets {
			return nil, false, usagef("the ranges name more than %d NIDs", maxTargets)
		}
	}
	return targets, ranged, nil
}

// parseTarget reads one NID, or PID-NID.
func parseTarget(text string) (wire.ProcessID, error) {
	id, err := wire.ParseProcessID(text)
	if err == nil && (id.NID.IsAny() || id.PID == wire.AnyPID) {
		err = fmt.Errorf("%q is a wildcard; name one node", text)
	}
	return id, withStatus(exitUsage, err)
}

func (p *pingCommand) run(cmd *cobra.Command, args []string) error {
	targets, ranged, err := parseTargets(args)
	if err != nil {
		return err
	}
	if atOnce := min(p.parallel, p.batchSize()); p.count == 0 && (p.allPaths || len(targets) > atOnce) {
		return usagef("-c 0 never ends, so it cannot go with --all-paths or with more than the %d NIDs that are pinged at once", atOnce)
	}
	p.oneTry = ranged && !cmd.Flags().Changed("count")
	results := make([]*pingResult, len(targets))
	for i, target := range targets {
		results[i] = &pingResult{series: series{target: target}}
	}
	if len(results) == 1 && !p.json && !p.quiet && !p.allPaths {
		results[0].progress = narrate(cmd, &results[0].series, p.count == 0)
	}
	if err := p.sweep(cmd, results); err != nil {
		return err
	}
	return p.report(cmd, results)
}

// ping runs one series.
func (p *pingCommand) ping(ctx context.Context, s *series) {
	connected := false
	for {
		next := time.After(p.interval)
		answer, err := rails.Ping(ctx, p.node, s.source, s.target, p.timeout)
		if err == nil && !connected { // that one included the dial
			s.connected(answer)
			answer, err = rails.Ping(ctx, p.node, s.source, s.target, p.timeout)
		}
		if ctx.Err() != nil {
			return
		}
		connected = err == nil
		s.record(answer, err)
		if s.sent == p.count || s.received == 0 && (p.oneTry || isFinal(err)) {
			return
		}
		select {
		case <-next:
		case <-ctx.Done():
			return
		}
	}
}

// isFinal reports a failure that another ping would only repeat.
func isFinal(err error) bool {
	return failureStatus(err) == lnd.Rejected || statusOf(err) != exitFailure
}

// pingAllPaths pings the target from each local NI, and then the other NIDs that
// it lists.
func (p *pingCommand) pingAllPaths(ctx context.Context, r *pingResult) {
	try := func(nids ...wire.NID) {
		var fresh []*series
		for _, nid := range nids {
			fresh = append(fresh, p.pathsTo(ctx, wire.ProcessID{NID: nid, PID: r.target.PID})...)
		}
		inParallel(ctx, p.parallel, fresh, func(s *series) {
			if s.err == nil {
				p.ping(ctx, s)
			}
		})
		for _, s := range fresh {
			r.merge(s)
		}
		r.paths = append(r.paths, fresh...)
	}
	try(r.target.NID)
	try(slices.DeleteFunc(r.nids(), func(nid wire.NID) bool { return nid == r.target.NID })...)
}

// pathsTo returns a series for each local NI that leads to target or, if none
// does, one without a source that says why.
func (p *pingCommand) pathsTo(ctx context.Context, target wire.ProcessID) (paths []*series) {
	why := fmt.Errorf("no local NI or route leads to %s", target.NID.Net())
	if p.plan.chosen {
		if err := p.addSourceFor(ctx, target.NID); err != nil {
			why = err
		}
	}
	for _, local := range rails.Sources(p.node, target.NID) {
		paths = append(paths, &series{source: local, target: target})
	}
	if len(paths) == 0 {
		return []*series{{target: target, err: why}}
	}
	return paths
}

func (p *pingCommand) addSourceFor(ctx context.Context, target wire.NID) error {
	p.adding.Lock()
	defer p.adding.Unlock()
	source, err := p.plan.sourceFor(target)
	if err != nil || !source.IsValid() || slices.Contains(p.node.NIDs(), source) {
		return err
	}
	ni, err := p.plan.newInterface(source)
	if err != nil {
		return err
	}
	return p.node.AddInterface(ctx, ni)
}
