package main

import (
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/xfer"
)

type recvCommand struct {
	transferFlags
	output string
}

func newRecvCommand() *cobra.Command {
	var r recvCommand
	cmd := &cobra.Command{
		Use:   "recv",
		Short: "Receive one transfer from 'lnet send'",
		Long: `Recv runs a node, receives one transfer into FILE or standard output, and exits.
FILE appears, or is replaced, only once the data is whole and verified. A device
or a FIFO is written in place. Anyone who reaches the node may be the sender,
unless --allow says otherwise.`,
		Example: `  lnet recv -o data.tar
  lnet recv --networks 'o2ib(ib0,ib1)' | tar x`,
		Args: operands(0, 0, ""),
		RunE: func(cmd *cobra.Command, _ []string) error { return r.run(cmd) },
	}
	r.add(cmd, listener)
	cmd.Flags().StringVarP(&r.output, "output", "o", "-", "write to `FILE`")
	return cmd
}

func (r *recvCommand) run(cmd *cobra.Command) error {
	signal.Ignore(syscall.SIGPIPE) // the sender is to be told of a closed pipe
	output, summary := xfer.Stream(safeOutput(cmd.OutOrStdout())), cmd.ErrOrStderr()
	if !isStandardOutput(r.output) {
		var err error
		if output, err = xfer.Create(r.output, warner(cmd)); err != nil {
			return badFile(err)
		}
		summary = cmd.OutOrStdout()
	} else if r.json {
		return usagef("--json needs standard output for itself; give -o FILE for the data")
	} else if isTerminal(cmd.OutOrStdout()) {
		r.noBar = true
	} else {
		xfer.WidenPipe(os.Stdout)
	}
	defer output.Close()

	node, err := r.start(cmd)
	if err != nil {
		return err
	}
	defer node.Close()
	bar := r.newProgress(cmd)
	receiver, err := xfer.Listen(node, xfer.Options{Timeout: r.timeout, Progress: bar.show})
	if err != nil {
		return err
	}
	defer receiver.Close()
	announce(cmd, node)
	result, err := receiver.Receive(cmd.Context(), output)
	bar.clear()
	return r.report(cmd, summary, "received %s from %s", node, result, err)
}

// isStandardOutput spares a file behind /dev/stdout from being replaced.
func isStandardOutput(path string) bool {
	return path == "-" || path == os.Stdout.Name() || path == "/dev/fd/1" || path == "/proc/self/fd/1"
}
