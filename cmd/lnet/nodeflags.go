package main

import (
	"log/slog"
	"strconv"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/control"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/rdma"
	_ "github.com/lnetgo/lnetgo/rdma/xdp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// The values of Options.Listen.
const oneShot, listener = false, true

// pingTimeout is the default bound on a ping.
const pingTimeout = 5 * time.Second

const maxCredits = control.MaxCredits

// nodeFlags are the flags of every command that runs a node.
type nodeFlags struct {
	plan.Options
	configs configFiles
	timeout time.Duration
	json    bool
}

// addNodeFlags gives cmd the shared flags. The usage of --timeout says what it bounds.
func addNodeFlags(cmd *cobra.Command, listen bool, timeout time.Duration, timeoutUsage string) *nodeFlags {
	f := &nodeFlags{Options: plan.Options{Listen: listen}, timeout: timeout}
	cmd.Flags().Var(timeoutFlag(&f.timeout), "timeout", timeoutUsage)
	cmd.Flags().BoolVar(&f.json, "json", false, "print results as JSON")
	cmd.Flags().BoolVarP(&f.Verbose, "verbose", "v", false, "log what the node does to standard error")

	var fs pflag.FlagSet
	ownSwitch := func(name, usage string) {
		fs.BoolFunc(name, usage, func(text string) error {
			on, err := strconv.ParseBool(text)
			f.Own = append(f.Own, config.Setting{Name: name, Value: strconv.FormatBool(on)})
			return err
		})
	}
	fs.Var(listFlag(&f.NIDs, "NID", wire.ParseNID), "nid", "a local NID; repeat it for more rails")
	fs.StringVar(&f.Networks, "networks", "", "the local NIs, as a `LIST` in Lustre's syntax: 'tcp(eth0),o2ib(ib0)'")
	fs.StringArrayVar(&f.configs.paths, "config", nil, "take settings from an lnet.conf or modprobe `FILE`, a directory or -; repeatable")
	beforeRun(cmd, func() (err error) {
		f.Files, err = f.configs.read(cmd)
		return err
	})
	fs.Var(routesFlag(cmd, &f.timeout, &f.Routes), "route", "reach NET through a router; repeatable")
	fs.Var(countFlag(&f.Port, 1, 65535), "port", "the TCP port (988) and rdma_cm service (987), the same on both ends")
	fs.Var(countFlag(&f.BulkPort, 1, 65535), "bulk-port", "the TCP port of bulk connections, as accept_port_bulk (the same as --port)")
	fs.Func("verbs", "what carries o2ib: `auto|kernel|udp|xdp`; udp and xdp are RoCE in software (auto)", func(text string) error {
		_, err := rdma.ParseVerbs(text)
		f.Own = append(f.Own, config.Setting{Name: "verbs", Value: text})
		return err
	})
	fs.Var(textFlag(&f.Accept, "secure|all"), "accept", "which source ports may connect (secure; all on a port above 1023)")
	fs.Var(nidListFlag(&f.Allow), "allow", "the only NIDs that may connect, as a Lustre NID list; repeatable")
	ownSwitch("allow-nat", "accept a peer whose NID is not the address it connects from")
	fs.Var(countFlag(&f.ConnsPerPeer, 1, 127), "conns-per-peer", "bulk connections to each peer NI (default depends on link speed)")
	fs.Var(countFlag(&f.Credits, 1, maxCredits), "credits", "sends in flight on each NI (default depends on the backend)")
	fs.Var(countFlag(&f.PeerCredits, 1, maxCredits), "peer-credits", "sends in flight to each peer NI (default depends on the backend)")
	ownSwitch("repin", "replace an unhealthy preferred NI instead of failing the send")
	ownSwitch("busy-poll", "keep a core busy for the lowest latency")
	fs.Var(listFlag(&f.Own, "NAME=VALUE", parseLimit), "limit", "set a limit; 'lnet help limits' lists them")
	if !listen {
		fs.BoolVar(&f.NoKernel, "no-kernel", false, "ignore the routes and ports of this host's kernel LNet")
	}
	fs.VisitAll(func(flag *pflag.Flag) {
		flag.Annotations = map[string][]string{nodeFlagMark: nil}
		cmd.Flags().AddFlag(flag)
	})
	_ = cmd.RegisterFlagCompletionFunc("accept", cobra.FixedCompletions([]string{"secure", "all"}, cobra.ShellCompDirectiveNoFileComp))
	_ = cmd.RegisterFlagCompletionFunc("verbs", cobra.FixedCompletions([]string{"auto", "kernel", "udp", "xdp"}, cobra.ShellCompDirectiveNoFileComp))
	_ = cmd.RegisterFlagCompletionFunc("limit", completeLimit)
	return f
}

// options returns what the flags say, with cmd's log and warnings.
func (f *nodeFlags) options(cmd *cobra.Command) plan.Options {
	o := f.Options
	o.Logger, o.Warn, o.KernelTimeout = f.logger(cmd), warner(cmd), f.timeout/2
	return o
}

func (f *nodeFlags) plan(cmd *cobra.Command, targets ...wire.NID) (*plan.Plan, error) {
	return plan.New(f.options(cmd), targets...)
}

// start runs the node that the flags describe, fit to reach the targets.
func (f *nodeFlags) start(cmd *cobra.Command, targets ...wire.NID) (*transport.Node, error) {
	p, err := f.plan(cmd, targets...)
	if err != nil {
		return nil, err
	}
	return p.Start(cmd.Context())
}

// logger is silent for a one-shot command, whose errors say what went wrong.
func (f *nodeFlags) logger(cmd *cobra.Command) *slog.Logger {
	level := slog.LevelWarn
	if f.Verbose {
		level = slog.LevelDebug
	} else if !f.Listen {
		return slog.New(slog.DiscardHandler)
	}
	options := &slog.HandlerOptions{Level: level}
	if f.json {
		return slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), options))
	}
	return slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), options))
}

func joinNIDs(nids []wire.NID) string { return plan.JoinNIDs(nids) }
