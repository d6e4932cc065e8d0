package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/capture"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// standardInput is what messages call the file "-".
const standardInput = "standard input"

type decodeCommand struct {
	json, summary bool
	nids, opcodes []string
	minLatency    time.Duration
}

func newDecodeCommand() *cobra.Command {
	var d decodeCommand
	cmd := &cobra.Command{
		Use:   "decode FILE...",
		Short: "Show the LNet traffic in a packet capture",
		Long: `Decode reads a pcap or pcapng file, gzipped or not (standard input for -), and
prints a line for each handshake and message, over TCP on any port and over RoCE v2.
A response says how long after its request it came. A Lustre RPC shows its opcode,
status and job, and where its time went. Several files are merged by time.

A capture that is cut off yields what it holds, and then a warning.`,
		Example: `  lnet decode mount.pcap
  lnet decode --summary mount.pcapng.gz
  lnet decode --opcode OST_WRITE --min-latency 1s client.pcap server.pcap
  tcpdump -i eth0 -U -w - port 988 | lnet decode -`,
		Args: operands(1, unlimited, "a capture file, or - for standard input"),
		RunE: d.run,
	}
	cmd.Flags().BoolVar(&d.json, "json", false, "print JSON, one object a line")
	cmd.Flags().BoolVar(&d.summary, "summary", false, "print only the totals and latencies of each peer and opcode, and what is slow or unanswered")
	cmd.Flags().StringArrayVar(&d.nids, "nid", nil, "keep only what is to, from or through this `NID`, or a range such as 10.0.0.[1-8]@tcp (repeatable)")
	cmd.Flags().StringSliceVar(&d.opcodes, "opcode", nil, "keep only the RPCs with these `OPCODES`, such as OST_READ,OST_WRITE")
	cmd.Flags().Var(durationFlag(&d.minLatency), "min-latency", "keep only the responses and RPCs that took at least this long, such as 500ms")
	return cmd
}

// mostFilteredNIDs bounds what the ranges of --nid may stand for.
const mostFilteredNIDs = 1 << 16

func (d *decodeCommand) filter() (f capture.Filter, err error) {
	f.MinLatency = d.minLatency
	for _, text := range d.nids {
		list, err := wire.ParseNIDList(text)
		if err != nil {
			return f, fmt.Errorf("--nid: %w", err)
		}
		nids, err := list.Expand(mostFilteredNIDs)
		if err != nil {
			return f, fmt.Errorf("--nid: %w", err)
		} else if len(nids) == 0 {
			return f, errors.New("--nid names no NID")
		}
		f.NIDs = append(f.NIDs, nids...)
	}
	for _, text := range d.opcodes {
		op, err := rpcwire.ParseOpcode(strings.TrimSpace(text))
		if err != nil {
			return f, fmt.Errorf("--opcode: %w", err)
		}
		f.Opcodes = append(f.Opcodes, op)
	}
	return f, nil
}

func (d *decodeCommand) run(cmd *cobra.Command, args []string) error {
	filter, err := d.filter()
	if err != nil {
		return withStatus(exitUsage, err)
	}
	out := bufio.NewWriterSize(cmd.OutOrStdout(), 256<<10)
	var inputs []capture.Input
	for i, name := range args {
		input := cmd.InOrStdin()
		if name != "-" {
			file, err := os.Open(name)
			if err != nil {
				return withStatus(exitUsage, err)
			}
			defer file.Close()
			input = file
		} else if name = standardInput; slices.Contains(args[:i], "-") {
			return usagef("standard input can be read only once")
		}
		inputs = append(inputs, capture.Input{Name: name, Reader: flushingReader{interruptible{cmd.Context(), input}, out}})
	}
	// One file's name goes before every message; several are named where it matters.
	var prefix string
	if len(inputs) == 1 {
		prefix, inputs[0].Name = inputs[0].Name+": ", ""
	}
	summary, err := capture.Merge(inputs, filter, d.printer(out))
	if err := out.Flush(); err != nil {
		return err
	}
	interrupted := cmd.Context().Err() != nil
	if err != nil && (summary == nil || !interrupted) {
		return usagef("%s%w", prefix, err)
	}
	err = nil
	if d.summary && d.json {
		err = printSummaryJSON(out, summary)
	} else if d.summary {
		err = printSummaryText(out, summary)
	}
	err = cmp.Or(err, out.Flush())
	for _, warning := range summary.Warnings {
		fmt.Fprintf(cmd.ErrOrStderr(), "warning: %s%s\n", prefix, warning)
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
