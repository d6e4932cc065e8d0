package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/xfer"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// rawFlags describe one PUT or GET.
type rawFlags struct {
	transport.Request
	portal int
	offset int64
	noAck  bool
}

func (r *rawFlags) add(cmd *cobra.Command) {
	cmd.Flags().Var(countFlag(&r.portal, 0, wire.MaxPortals-1), "portal", "the portal of a raw message")
	cmd.Flags().Var(bitsFlag(&r.MatchBits), "match", "its match bits, in decimal or 0x hexadecimal")
	cmd.Flags().Var(sizeFlag(&r.offset), "offset", "its offset in the target's buffer; a kernel does not check it, so never go past the end")
}

// wanted reports whether the flags ask for a raw message.
func (r *rawFlags) wanted(cmd *cobra.Command) (bool, error) {
	given := cmd.Flags().Changed
	if given("portal") && given("match") {
		return true, nil
	}
	for _, name := range []string{"portal", "match", "offset", "hdr-data", "no-ack"} {
		if given(name) {
			return false, usagef("a raw message needs both --portal and --match")
		}
	}
	return false, nil
}

type rawJSON struct {
	NID    string `json:"nid"`
	OK     bool   `json:"ok"`
	Length int    `json:"length"`
	Data   []byte `json:"data,omitempty"`
	Error  string `json:"error"`
}

type rawCall func(*transport.Node, context.Context, transport.Request) (int, error)

// exchange starts a node and sends the message, at most once.
func (r *rawFlags) exchange(cmd *cobra.Command, f *nodeFlags, target wire.ProcessID, timeout time.Duration, call rawCall) (j rawJSON, err error) {
	if r.offset > math.MaxUint32 {
		return j, usagef("an offset has only 32 bits")
	}
	r.Target, r.Portal, r.Offset = target, uint32(r.portal), uint32(r.offset)
	node, err := f.start(cmd, target.NID)
	if err == nil {
		defer node.Close()
		ctx, cancel := context.WithTimeout(cmd.Context(), timeout)
		defer cancel()
		j.Length, err = call(node, ctx, r.Request)
	}
	if failed, ok := errors.AsType[*transport.Error](err); ok {
		text := strings.TrimPrefix(err.Error(), failed.Op+" ") // the command's name says that
		if failed.Stage == lnd.StageResponse && errors.Is(err, transport.ErrTimeout) {
			text += "; a message that matches no buffer gets no answer, so check --portal and --match"
		}
		err = withStatus(statusOf(err), errors.New(text))
	}
	if j.NID, j.OK = targetName(target), err == nil; err != nil {
		j.Error = err.Error()
	}
	return j, err
}

func (r *rawFlags) put(cmd *cobra.Command, f *nodeFlags, target wire.ProcessID, source xfer.Source) (err error) {
	r.Ack = !r.noAck
	r.Data, err = interruptibly(cmd.Context(), func() ([]byte, error) { return io.ReadAll(io.LimitReader(source, wire.MTU+1)) })
	if err != nil {
		return badFile(err)
	} else if len(r.Data) > wire.MTU {
		return usagef("a raw PUT holds at most %s; without --portal and --match, 'lnet recv' takes any size", units.Size(wire.MTU))
	}
	j, err := r.exchange(cmd, f, target, cmp.Or(source.ConnectTimeout, f.timeout), (*transport.Node).Put)
	switch w := cmd.OutOrStdout(); {
	case f.json:
		return errors.Join(err, printJSON(w, j))
	case err != nil:
	case r.noAck:
		fmt.Fprintf(w, "sent %d bytes to %s\n", j.Length, j.NID)
	default:
		fmt.Fprintf(w, "%s stored %d of %d bytes\n", j.NID, j.Length, len(r.Data))
	}
	return err
}

func newGetCommand() *cobra.Command {
	var (
		r      rawFlags
		length int64
	)
	cmd := &cobra.Command{
		Use:   "get NID --portal P --match BITS --length N",
		Short: "Send one raw GET to any node",
		Long:  "Get sends one GET, and writes what comes back to standard output. That may be less than --length.",
		Example: `  lnet get 192.0.2.1@tcp --portal 40 --match 0x1234 --length 4K > data
  lnet get 192.0.2.1@tcp --portal 0 --match 0x8000000000000000 --length 4K | xxd   # its ping info`,
		Args: operands(1, 1, "a NID, such as 192.0.2.1@tcp"),
	}
	f := addNodeFlags(cmd, oneShot, pingTimeout, "how long to wait for the reply")
	r.add(cmd)
	cmd.Flags().Var(sizeFlag(&length), "length", "the bytes to ask for, at most 1M")
	for _, name := range []string{"portal", "match", "length"} {
		_ = cmd.MarkFlagRequired(name)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		target, err := oneTarget(cmd, f.timeout, args[0])
		if err != nil {
			return err
		} else if length > wire.MTU {
			return usagef("a GET fetches at most %s", units.Size(wire.MTU))
		}
		r.Data = make([]byte, length)
		j, err := r.exchange(cmd, f, target.ProcessID, f.timeout, (*transport.Node).Get)
		if j.Data = r.Data[:j.Length]; f.json {
			return errors.Join(err, printJSON(cmd.OutOrStdout(), j))
		} else if err == nil {
			_, err = safeOutput(cmd.OutOrStdout()).Write(j.Data)
		}
		return err
	}
	return cmd
}
