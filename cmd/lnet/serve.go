package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/internal/xfer"
	"github.com/lnetgo/lnetgo/transport"
)

type serveCommand struct {
	*nodeFlags
	forward bool
	benchServices
}

func newServeCommand() *cobra.Command {
	var s serveCommand
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a node that answers pings, discovery and benchmarks, or routes",
		Long: `Serve runs an LNet node until it is interrupted. It takes the port and PID that a
kernel would, so no other LNet on this host may listen on its NIDs and port.
With no --nid, --networks or --config it takes the first interface, on tcp.`,
		Example: `  lnet serve
  lnet serve --nid 127.0.0.1@tcp --port 9988       # needs no privilege
  lnet serve --networks 'tcp(eth0),o2ib(ib0)' --forward`,
		Args: operands(0, 0, ""),
		RunE: func(cmd *cobra.Command, _ []string) error { return s.run(cmd) },
	}
	s.nodeFlags = addNodeFlags(cmd, listener, pingTimeout, "the bound on each ping of --watch")
	cmd.Flags().BoolVar(&s.forward, "forward", false, "act as a router between the local networks")
	s.benchServices.addFlags(cmd)
	return cmd
}

func (s *serveCommand) run(cmd *cobra.Command) error {
	ctx := cmd.Context()
	plan, err := s.plan(cmd)
	if err != nil {
		return err
	}
	plan.Forward = plan.Forward || s.forward
	node, err := plan.start(ctx)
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

	announce(cmd, node)
	<-ctx.Done()
	return nil
}

// announce tells the user, or a script, that the node can be reached.
func announce(cmd *cobra.Command, node *transport.Node) {
	fmt.Fprintf(cmd.ErrOrStderr(), "listening on %s\n", joinNIDs(node.NIDs()))
}
