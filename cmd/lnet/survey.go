package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/fleet"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/probe"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

type surveyCommand struct {
	*nodeFlags
	output
	survey survey.Options
	noLoad bool
}

func newSurveyCommand() *cobra.Command {
	s := surveyCommand{survey: survey.Options{Load: time.Second}}
	cmd := &cobra.Command{
		Use:   "survey [TARGET...]",
		Short: "Test every rail of a cluster, and name the faulty ones",
		Long: `Survey tests each rail of each target in both directions, and each gateway between
them: pings, large messages, loss, latency and bandwidth. It changes partners until
each fault has a node, a rail and a direction, and exits 1 if there is any.

The targets run "lnet serve --selftest", or have Lustre's lnet_selftest module loaded.
Under srun, give no target: the tasks survey each other.`,
		Example: `  lnet survey 'node[001-128]@o2ib' --html fabric.html
  lnet survey --targets nodes.txt --no-load
  lnet survey '192.0.2.[11-34]@tcp' --expect 90Gbit --json > accepted.json
  srun -N 128 --ntasks-per-node=1 lnet survey --networks 'o2ib(ib0),o2ib1(ib1)'`,
		Args: operands(0, unlimited, ""),
		RunE: s.run,
	}
	s.nodeFlags = addNodeFlags(cmd, oneShot, 2*time.Second, "fail a test that gets no answer for this long")
	addTargetsFlag(cmd)
	fs := cmd.Flags()
	fs.VarP(durationFlag(&s.survey.Load), "time", "t", "the length of each bandwidth test")
	fs.BoolVar(&s.noLoad, "no-load", false, "leave bandwidth out")
	fs.Var(parsedFlag(&s.survey.Expect, "RATE", parseBandwidth), "expect", "the least bandwidth that passes: 10G (bytes a second) or 90Gbit")
	fs.BoolVar(&s.survey.AllPairs, "all-pairs", false, "test every rail against every other of its network")
	s.addFlags(cmd)
	cmd.MarkFlagsMutuallyExclusive("no-load", "time")
	cmd.MarkFlagsMutuallyExclusive("no-load", "expect")
	return cmd
}

// parseBandwidth reads bytes a second as sizes are written, or decimal bits as link speeds are.
func parseBandwidth(text string) (rate float64, err error) {
	text = strings.TrimSuffix(strings.TrimSpace(text), "/s")
	for _, unit := range []string{"bit", "bps", "b"} {
		for prefix, bits := range map[string]float64{"M": 1e6, "G": 1e9, "m": 1e6, "g": 1e9} {
			if number, found := strings.CutSuffix(text, prefix+unit); found {
				text = ""
				rate, _ = strconv.ParseFloat(strings.TrimSpace(number), 64) // what is no number is zero
				rate *= bits / 8
			}
		}
	}
	if size, err := units.ParseSize(text); err == nil {
		rate = float64(size)
	}
	if !(rate > 0 && rate < 1e15) {
		return 0, errors.New("write bytes a second, such as 10G or 800MiB/s, or bits, such as 90Gbit")
	}
	return rate, nil
}

func (s *surveyCommand) run(cmd *cobra.Command, args []string) error {
	const shortest = 100 * time.Millisecond
	if s.survey.Load < shortest || max(s.survey.Load, s.timeout) > probe.MaxTime {
		return usagef("--time must be from %v to %v, and --timeout no longer", shortest, probe.MaxTime)
	}
	if s.survey.Timeout = s.timeout; s.noLoad {
		s.survey.Load = 0
	}
	defer outliveTerminal(cmd)()
	if len(args) > 0 || cmd.Flags().Changed("targets") {
		return s.fromConsole(cmd, args)
	}
	job, err := fleet.FromSlurm(os.Getenv)
	if err != nil {
		return withStatus(exitUsage, err)
	} else if job == nil {
		return usagef("name the nodes to survey, such as 'node[01-16]@o2ib', or start one task on each with srun")
	}
	if job.Rank == 0 {
		if err := s.checkHTMLPath(); err != nil {
			return err
		}
	}
	return job.Survey(cmd.Context(), s.options(cmd), func(node *transport.Node, ranks []survey.Target) error { return s.perform(cmd, node, ranks) })
}

func (s *surveyCommand) fromConsole(cmd *cobra.Command, args []string) error {
	list, err := s.readNodes(cmd, args)
	if err == nil {
		err = s.checkHTMLPath()
	}
	if err != nil {
		return err
	}
	var targets []survey.Target
	for _, t := range list.Targets {
		if _, small := t.NID.Uint64(); !small || t.NID == wire.LoopbackNID() {
			return usagef("%s: name each node by an IPv4 NID, as selftest needs", t)
		}
		targets = append(targets, survey.Target{NID: t.NID, Name: t.Name})
	}
	plan, err := s.plan(cmd, list.NIDs()...)
	if err != nil {
		return err
	}
	node, err := plan.Start(cmd.Context())
	if err != nil {
		return err
	}
	defer node.Close()
	if plan.Chosen {
		s.survey.AddRail = func(ctx context.Context, remote wire.NID) error {
			return survey.AddRail(ctx, plan, node, remote)
		}
	}
	return s.perform(cmd, node, targets)
}

func (s *surveyCommand) perform(cmd *cobra.Command, node *transport.Node, targets []survey.Target) error {
	bar := progressBar{w: cmd.ErrOrStderr(), redraw: isTerminal(cmd.ErrOrStderr())}
	if s.quiet {
		bar.w = io.Discard
	}
	s.survey.Progress = bar.show
	s.survey.Planned = func(p survey.Plan) {
		bar.clear()
		s.say(cmd, describePlan(p, s.survey.Load))
	}
	r := survey.Run(cmd.Context(), node, targets, s.survey)
	bar.clear()
	r.Environment.Version, r.Environment.Command = cmd.Root().Version, os.Args
	if err := s.print(cmd, r, r.WriteText, s.json); err != nil || r.OK {
		return err
	}
	if r.Partial {
		return errors.New("interrupted")
	}
	return errors.New(units.Plural(len(r.Findings), "finding"))
}

func describePlan(p survey.Plan, load time.Duration) string {
	parts, work := units.Plural(p.Rails, "rail")+" of "+units.Plural(p.Nodes, "node"), "with no full load"
	if p.Gateways > 0 {
		parts += ", and " + units.Plural(p.Gateways, "gateway")
	}
	if load > 0 {
		work = fmt.Sprintf("each with %v of full load", load)
	}
	return fmt.Sprintf("plan: %s, in %s %s: about %v, and longer if there are suspects to retest",
		parts, units.Plural(p.Rounds, "round"), work, p.Time.Round(time.Second))
}

// A progressBar redraws one line of a terminal. Elsewhere it writes a line for each step.
type progressBar struct {
	w      io.Writer
	redraw bool
}

func (b progressBar) show(p survey.Progress) {
	const width = 24
	line := p.Stage
	if p.Total > 0 {
		filled := width * p.Done / p.Total
		line = fmt.Sprintf("[%s%s] %s: round %d of %d, %v left",
			strings.Repeat("#", filled), strings.Repeat(".", width-filled), p.Stage, p.Done+1, p.Total, p.Left.Round(time.Second))
	}
	if b.clear(); !b.redraw {
		line += "\n"
	}
	fmt.Fprint(b.w, line)
}

func (b progressBar) clear() {
	if b.redraw {
		fmt.Fprint(b.w, "\r\x1b[K")
	}
}
