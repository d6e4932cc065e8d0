package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"sync"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/xfer"
	"github.com/lnetgo/lnetgo/transport"
)

type serveCommand struct {
	*nodeFlags
	forward bool
	// typed is what the command line says, before the files add flags to it.
	typed plan.Options
	benchServices
	monitor monitor
}

func newServeCommand() *cobra.Command {
	var s serveCommand
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a node that answers pings, discovery and benchmarks, or routes",
		Long: `Serve runs an LNet node until it is interrupted. It takes the port and PID that a
kernel would, so no other LNet on this host may listen on its NIDs and port.
With no --nid, --networks or --config it takes the first interface, on tcp.
SIGHUP makes it read the files of --config again.`,
		Example: `  lnet serve
  lnet serve --nid 127.0.0.1@tcp --port 9988       # needs no privilege
  lnet serve --networks 'tcp(eth0),o2ib(ib0)' --forward
  lnet serve --metrics 9989 --watch '192.0.2.[10-19]@tcp'`,
		Args: operands(0, 0, ""),
		RunE: func(cmd *cobra.Command, _ []string) error { return s.run(cmd) },
	}
	s.nodeFlags = addNodeFlags(cmd, listener, pingTimeout, "how long to wait for each ping of --watch")
	cmd.Flags().Lookup("json").Usage = "log in JSON"
	cmd.Flags().BoolVar(&s.forward, "forward", false, "act as a router between the local networks")
	s.addFlags(cmd)
	s.monitor.addFlags(cmd)
	recordServeSettings(cmd.Flags())
	return cmd
}

func (s *serveCommand) run(cmd *cobra.Command) error {
	signal.Ignore(syscall.SIGPIPE) // the node outlives the reader of its log
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	s.typed = s.options(cmd)
	plan, err := plan.New(s.typed)
	if err != nil {
		return err
	}
	if s.monitor.flags, err = applyServeSettings(cmd.Flags(), plan.Serve); err != nil {
		return err
	}
	plan.Logger, plan.NewCredits, plan.NewPeerCredits = s.logger(cmd), s.Credits, s.PeerCredits
	if cmd.Flags().Changed("forward") {
		plan.Forward = s.forward
	}
	onOtherNet := func(ni transport.Interface) bool { return ni.NID.Net() != plan.Interfaces[0].NID.Net() }
	if s.forward && !slices.ContainsFunc(plan.Interfaces, onOtherNet) {
		fmt.Fprintln(cmd.ErrOrStderr(), "warning: a router needs two networks; name them with --networks, or add one with 'lnet net add'")
	}
	s.monitor.timeout = s.timeout
	if err := s.monitor.prepare(cmd.Context(), plan); err != nil {
		return err
	}
	node, err := plan.Start(cmd.Context())
	if err != nil {
		return err
	}
	defer node.Close()

	stopServices, err := s.benchServices.start(node, plan.Logger)
	if err != nil {
		return err
	}
	defer stopServices()
	if err := xfer.Decline(node, "it runs 'lnet serve', and only 'lnet recv' takes files"); err != nil {
		return err
	}
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(cmd.Context())
	defer stop()
	if err := s.monitor.start(ctx, cmd, plan, node, &running); err != nil {
		return err
	}

	announce(cmd, node)
	s.reloadOn(ctx, hangups, cmd, plan, s.monitor.controller)
	return nil
}

// announce tells the user, or a script, that the node can be reached.
func announce(cmd *cobra.Command, node *transport.Node) {
	fmt.Fprintf(cmd.ErrOrStderr(), "listening on %s\n", joinNIDs(node.NIDs()))
}
