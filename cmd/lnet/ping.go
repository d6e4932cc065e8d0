package main

import (
	"fmt"
	"math"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/ping"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/targets"
)

type pingCommand struct {
	*nodeFlags
	ping            ping.Options
	quiet, failures bool
}

func newPingCommand() *cobra.Command {
	p := pingCommand{ping: ping.Options{Count: 3, Parallel: 256, Interval: 200 * time.Millisecond}}
	cmd := &cobra.Command{
		Use:   "ping TARGET...",
		Short: "Ping LNet nodes, and time the round trip",
		Long: fmt.Sprintf(`Ping asks each target for its NIDs, and exits 1 if one never answered.
Times do not include connecting. It is safe beside a live mount.

A target is a NID, a host name in a NID, a range of either, or a mount source.
Ranges of up to %d NIDs are swept in parallel. Unless -c is given, a sweep
tries a NID that does not answer only once.`, targets.Max),
		Example: `  lnet ping 192.0.2.1@tcp
  lnet ping '192.0.2.[10-99]@o2ib'
  lnet ping 'oss[01-16]@o2ib' --targets clients.txt
  lnet ping --all-paths 192.0.2.1@tcp
  lnet ping --route o2ib=192.0.2.254@tcp 198.51.100.1@o2ib`,
		Args: someTargets,
		RunE: p.run,
	}
	p.nodeFlags = addNodeFlags(cmd, oneShot, pingTimeout, "how long to wait for each ping")
	addTargetsFlag(cmd)
	fs := cmd.Flags()
	fs.VarP(countFlag(&p.ping.Count, 0, math.MaxInt32), "count", "c", "pings to each NID; 0 is until interrupted")
	fs.VarP(durationFlag(&p.ping.Interval), "interval", "i", "the time between pings to one NID")
	fs.Var(countFlag(&p.ping.Parallel, 1, 4096), "parallel", "NIDs to ping at once")
	fs.BoolVar(&p.ping.AllPaths, "all-paths", false, "try every local NI against every NI of the peer")
	fs.BoolVarP(&p.quiet, "quiet", "q", false, "print only the summary; in a sweep, only the NIDs that answered")
	fs.BoolVar(&p.failures, "failures", false, "in a table, print only what failed, lost pings or packets, or has a rail down")
	fs.VarP(parsedFlag(&p.ping.Size, "SIZE", parseMessageSize), "size", "s", "carry SIZE bytes there and back, to a node that runs 'lnet serve'")
	cmd.MarkFlagsMutuallyExclusive("quiet", "failures")
	return cmd
}

func (p *pingCommand) run(cmd *cobra.Command, args []string) error {
	list, err := readTargets(cmd, p.timeout, args...)
	if err != nil {
		return err
	}
	o := p.ping
	if o.AllPaths {
		showNames(cmd, list.Targets)
	}
	o.Node, o.Timeout, o.OneTry = p.options(cmd), p.timeout, list.Ranged && !cmd.Flags().Changed("count")
	if len(list.Targets) == 1 && !p.json && !p.quiet {
		o.Progress = narrate(cmd, o.Count == 0)
	}
	results, err := ping.Run(cmd.Context(), o, list.Targets)
	if err != nil {
		return err
	}
	return p.report(cmd, results)
}
