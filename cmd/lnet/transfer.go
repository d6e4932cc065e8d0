package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/xfer"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/internal/verbslist"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// transferFlags are what send and recv share.
type transferFlags struct {
	*nodeFlags
	quiet, noBar bool
}

func (f *transferFlags) add(cmd *cobra.Command, listen bool) {
	f.nodeFlags = addNodeFlags(cmd, listen, xfer.DefaultTimeout, "how long the other side may be silent")
	cmd.Flags().BoolVarP(&f.quiet, "quiet", "q", false, "print no progress bar and no summary")
}

// progress is a bar that appears with the transfer. It draws nothing if w is nil.
type progress struct {
	w   io.Writer
	bar *progressbar.ProgressBar
}

func (f *transferFlags) newProgress(cmd *cobra.Command) *progress {
	if f.quiet || f.noBar || !isTerminal(cmd.ErrOrStderr()) {
		return new(progress)
	}
	return &progress{w: cmd.ErrOrStderr()}
}

func (p *progress) show(bytes, size int64) {
	if p.w == nil {
		return
	}
	if size <= 0 {
		size = -1
	} else {
		bytes = min(bytes, size-1) // the transfer is not over, and the file may have grown
	}
	if p.bar == nil {
		p.bar = progressbar.NewOptions64(size, progressbar.OptionSetWriter(p.w), progressbar.OptionSetWidth(24),
			progressbar.OptionShowBytes(true), progressbar.OptionUseIECUnits(true), progressbar.OptionShowCount(),
			progressbar.OptionSpinnerType(9), progressbar.OptionSetSpinnerChangeInterval(0))
	}
	_ = p.bar.Set64(bytes) // a terminal that has gone is no reason to stop
}

func (p *progress) clear() {
	if p.bar != nil {
		_ = p.bar.Clear()
	}
}

type transferJSON struct {
	OK             bool     `json:"ok"`
	NID            wire.NID `json:"nid"`
	Bytes          int64    `json:"bytes"`
	Seconds        float64  `json:"seconds"`
	BytesPerSecond float64  `json:"bytes_per_second"`
	Verbs          string   `json:"verbs,omitempty"`
	Digest         string   `json:"xxhash"`
	Error          string   `json:"error"`
}

// report prints how a transfer went. The format takes the size and the peer.
func (f *transferFlags) report(cmd *cobra.Command, w io.Writer, format string, node *transport.Node, r xfer.Result, failure error) error {
	j := transferJSON{OK: failure == nil, NID: r.Peer, Bytes: r.Bytes, Seconds: r.Elapsed.Seconds()}
	for _, ni := range node.Interfaces() {
		if ni.Sent.Messages()+ni.Received.Messages() > 0 {
			j.Verbs = verbslist.Join(j.Verbs, ni.Verbs, verbslist.OfPeers(ni.Counters))
		}
	}
	if r.Elapsed > 0 {
		j.BytesPerSecond = float64(r.Bytes) / j.Seconds
	}
	if j.OK {
		j.Digest = fmt.Sprintf("%016x", r.Digest)
	} else {
		j.Error = failure.Error()
	}
	summary := fmt.Sprintf(format, units.Bytes(r.Bytes), r.Peer) + " in " + units.Duration(r.Elapsed)
	switch {
	case f.json:
		return errors.Join(failure, printJSON(cmd.OutOrStdout(), j))
	case !j.OK && r.Peer.IsValid():
		// Whatever this host lacked, a transfer that began has failed.
		return withStatus(exitFailure, fmt.Errorf("%w (%s)", failure, summary))
	case j.OK && !f.quiet:
		rate := units.Rate(j.BytesPerSecond)
		if j.Verbs != "" {
			rate += ", verbs: " + j.Verbs
		}
		fmt.Fprintf(w, "%s (%s), verified: xxhash %s\n", summary, rate, j.Digest)
	}
	return failure
}

var errInterrupted = errors.New("interrupted")

// interruptibly leaves a call that cannot be cancelled behind when ctx ends.
func interruptibly[T any](ctx context.Context, call func() (T, error)) (T, error) {
	var value, none T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = call()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return none, errInterrupted
	}
}

// badFile gives the failure to open or read a file its exit status.
func badFile(err error) error {
	if errors.Is(err, errInterrupted) {
		return err
	}
	return withStatus(exitUsage, err)
}
