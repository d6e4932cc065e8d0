package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/xfer"
)

type sendCommand struct {
	transferFlags
	raw rawFlags
}

func newSendCommand() *cobra.Command {
	var s sendCommand
	cmd := &cobra.Command{
		Use:   "send NID [FILE]",
		Short: "Send a file to 'lnet recv', or one raw PUT to any node",
		Long: `Send sends FILE, or standard input, to the 'lnet recv' at NID, over every rail that
they share. It exits 0 only once the receiver has verified and stored all of it.

With --portal and --match it sends up to 1 MiB as one PUT to any LNet node, and
waits for the ACK.`,
		Example: `  lnet send 192.0.2.1@tcp data.tar
  tar c data | lnet send --networks 'o2ib(ib0,ib1)' 192.0.2.1@o2ib
  echo hello | lnet send --portal 40 --match 0x1234 192.0.2.1@tcp`,
		Args: operands(1, 2, "the receiver's NID, such as 192.0.2.1@tcp"),
		RunE: s.run,
	}
	s.add(cmd, oneShot)
	s.raw.add(cmd)
	cmd.Flags().Var(bitsFlag(&s.raw.HdrData), "hdr-data", "the header data of a raw PUT")
	cmd.Flags().BoolVar(&s.raw.noAck, "no-ack", false, "do not wait for the ACK of a raw PUT")
	return cmd
}

func (s *sendCommand) run(cmd *cobra.Command, args []string) error {
	named, err := oneTarget(cmd, s.timeout, args[0])
	if err != nil {
		return err
	}
	target := named.ProcessID
	raw, err := s.raw.wanted(cmd)
	if err != nil {
		return err
	}
	input := os.Stdin
	if len(args) > 1 && args[1] != "-" {
		// Opening a FIFO waits for its writer.
		if input, err = interruptibly(cmd.Context(), func() (*os.File, error) { return os.Open(args[1]) }); err != nil {
			return badFile(err)
		}
		defer input.Close()
	} else if s.configs.stdin != nil {
		return usagef("--config has taken standard input; name the file to send")
	}
	source, err := xfer.FileSource(input)
	if err != nil {
		return badFile(err)
	}
	if !cmd.Flags().Changed("timeout") {
		source.ConnectTimeout = pingTimeout
	}
	if raw {
		return s.raw.put(cmd, s.nodeFlags, target, source)
	}

	s.NoKernel = true // its peer is an 'lnet recv', on no kernel's port
	xfer.WidenPipe(input)
	s.noBar = isTerminal(input) // it would draw over what is typed
	node, err := s.start(cmd, target.NID)
	if err != nil {
		return err
	}
	defer node.Close()
	bar := s.newProgress(cmd)
	result, err := xfer.Send(cmd.Context(), node, target, source, xfer.Options{Timeout: s.timeout, Progress: bar.show})
	bar.clear()
	return s.report(cmd, cmd.OutOrStdout(), "sent %s to %s", node, result, err)
}
