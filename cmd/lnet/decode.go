package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/capture"
)

// standardInput is what messages call the file "-".
const standardInput = "standard input"

type decodeCommand struct{ json, summary bool }

func newDecodeCommand() *cobra.Command {
	var d decodeCommand
	cmd := &cobra.Command{
		Use:   "decode FILE",
		Short: "Show the LNet traffic in a packet capture",
		Long: `Decode reads a pcap or pcapng file, gzipped or not (standard input for -), and
prints a line for each handshake and message, over TCP on any port and over RoCE v2.
A response says how long after its request it came.

A capture that is cut off yields what it holds, and then a warning.`,
		Example: `  lnet decode mount.pcap
  lnet decode --summary mount.pcapng.gz
  tcpdump -i eth0 -U -w - port 988 | lnet decode -`,
		Args: operands(1, 1, "a capture file, or - for standard input"),
		RunE: d.run,
	}
	cmd.Flags().BoolVar(&d.json, "json", false, "print JSON, one object a line")
	cmd.Flags().BoolVar(&d.summary, "summary", false, "print only each peer's totals, latencies and unanswered requests")
	return cmd
}

func (d *decodeCommand) run(cmd *cobra.Command, args []string) error {
	name, input := standardInput, cmd.InOrStdin()
	if args[0] != "-" {
		file, err := os.Open(args[0])
		if err != nil {
			return withStatus(exitUsage, err)
		}
		defer file.Close()
		name, input = args[0], file
	}
	out := bufio.NewWriterSize(cmd.OutOrStdout(), 256<<10)
	summary, err := capture.Decode(flushingReader{interruptible{cmd.Context(), input}, out}, d.printer(out))
	if err := out.Flush(); err != nil {
		return err
	}
	interrupted := cmd.Context().Err() != nil
	if err != nil && (summary == nil || !interrupted) {
		return usagef("%s: %w", name, err)
	}
	err = nil
	if d.summary && d.json {
		err = printSummaryJSON(out, summary)
	} else if d.summary {
		err = printSummaryText(out, summary)
	}
	err = cmp.Or(err, out.Flush())
	for _, warning := range summary.Warnings {
		fmt.Fprintf(cmd.ErrOrStderr(), "warning: %s: %s\n", name, warning)
	}
	return err
}

func (d *decodeCommand) printer(out *bufio.Writer) func(*capture.Event) error {
	if d.summary {
		return nil
	}
	line := eventLine{json: d.json}
	return func(e *capture.Event) error {
		line.format(e)
		_, err := out.Write(line.b)
		return err
	}
}

// flushingReader writes out what is pending before it waits for more input, so
// that a live capture shows at once.
type flushingReader struct {
	io.Reader
	pending *bufio.Writer
}

func (r flushingReader) Read(b []byte) (int, error) {
	if err := r.pending.Flush(); err != nil {
		return 0, err
	}
	return r.Reader.Read(b)
}

// interruptible gives up on a read when its context ends. That read may still
// fill the part of the buffer that it was given.
type interruptible struct {
	ctx    context.Context
	source io.Reader
}

func (r interruptible) Read(b []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	var n int
	done := make(chan error, 1)
	go func() {
		var err error
		n, err = r.source.Read(b)
		done <- err
	}()
	select {
	case err := <-done:
		return n, err
	case <-r.ctx.Done():
		return 0, r.ctx.Err()
	}
}
