package main

import (
	"fmt"
	"math"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/ping"
	"github.com/lnetgo/lnetgo/wire"
)

// maxTargets bounds the NIDs that ranges may stand for.
const maxTargets = 1 << 16

type pingCommand struct {
	*nodeFlags
	ping  ping.Options
	quiet bool
}

func newPingCommand() *cobra.Command {
	p := pingCommand{ping: ping.Options{Count: 3, Parallel: 256, Interval: 200 * time.Millisecond}}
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
	fs.VarP(countFlag(&p.ping.Count, 0, math.MaxInt32), "count", "c", "pings to each NID; 0 is until interrupted")
	fs.VarP(durationFlag(&p.ping.Interval), "interval", "i", "the time between pings to one NID")
	fs.Var(countFlag(&p.ping.Parallel, 1, 4096), "parallel", "NIDs to ping at once")
	fs.BoolVar(&p.ping.AllPaths, "all-paths", false, "try every local NI against every NI of the peer")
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
	o := p.ping
	o.Node, o.Timeout, o.OneTry = p.options(cmd), p.timeout, ranged && !cmd.Flags().Changed("count")
	if len(targets) == 1 && !p.json && !p.quiet {
		o.Progress = narrate(cmd, o.Count == 0)
	}
	results, err := ping.Run(cmd.Context(), o, targets)
	if err != nil {
		return err
	}
	return p.report(cmd, results)
}
