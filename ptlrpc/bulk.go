package ptlrpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// MaxBulk is the most bulk data of one RPC. A server may allow less, and says so
// in ConnectData.BulkSize.
const MaxBulk = 64 * wire.MTU

const (
	pageSize = 4096
	// bulkTimeout is how long a Server gives each piece.
	bulkTimeout = 100 * time.Second
)

// Pieces returns how many LNet messages carry so many bytes of bulk.
func Pieces(bulk int) int { return (bulk + wire.MTU - 1) / wire.MTU }

// checkBulk returns how many bytes moved, if they are what the reply promises.
func checkBulk(r *Request, reply *Reply, pieces []int) (int, error) {
	total := 0
	for i, length := range pieces {
		if length > 0 && total != i*wire.MTU {
			return 0, fmt.Errorf("%w: there is a hole from byte %d to %d", ErrBulk, total, i*wire.MTU)
		}
		total += length
	}
	switch {
	case len(pieces) == 0:
	case r.BulkOut && total != len(r.Bulk):
		return 0, fmt.Errorf("%w: the server took %d of %d bytes", ErrBulk, total, len(r.Bulk))
	case r.Opcode == rpcwire.OSTRead && total != int(reply.Body.Status):
		return 0, fmt.Errorf("%w: %d bytes came, and the reply says %d", ErrBulk, total, reply.Body.Status)
	case r.Opcode == rpcwire.MDSReadpage && total%pageSize != 0:
		return 0, fmt.Errorf("%w: %d bytes are not whole directory pages", ErrBulk, total)
	}
	return total, nil
}

// SendBulk PUTs data into the client's bulk memory, and returns once it is there.
func (c *Call) SendBulk(data []byte) error { return c.bulk(c.server.node.StartPut, data) }

// ReceiveBulk fills data from the client's bulk memory.
func (c *Call) ReceiveBulk(data []byte) error { return c.bulk(c.server.node.StartGet, data) }

// bulk moves all pieces at once. The request has the match bits of the last, and
// the first has them without the low ones. Every piece that the client posted is
// used, if need be with no bytes.
func (c *Call) bulk(start func(*transport.Op) error, data []byte) error {
	// A 2.15 client aligns its match bits only to 64, which is the most pieces.
	last, mask := cmp.Or(c.Request.Body.MatchBits, c.XID), uint64(Pieces(MaxBulk)-1)
	switch c.Request.Body.Opcode {
	case rpcwire.OSTRead, rpcwire.OSTWrite:
		var transfer Transfer
		if err := c.Request.Unpack(1, &transfer); err != nil {
			return err
		}
		mask = uint64(transfer.pieceMask())
	case rpcwire.MGSConfigRead:
		mask = 0
	}
	pieces := int(last&mask) + 1
	if pieces < Pieces(len(data)) || pieces > Pieces(MaxBulk) {
		return fmt.Errorf("%w: the client offers %d pieces for %d bytes", ErrBulk, pieces, len(data))
	}
	ops, done := make([]transport.Op, pieces), make(chan error, pieces)
	finish := func(op *transport.Op) {
		if op.Err == nil && op.Length != len(op.Data) {
			op.Err = fmt.Errorf("%w: %d bytes of a piece of %d moved", ErrBulk, op.Length, len(op.Data))
		}
		done <- op.Err
	}
	for i := range ops {
		op, size := &ops[i], min(len(data), wire.MTU)
		op.Request, op.Done = c.back, finish
		op.Portal, op.MatchBits, op.Ack, op.Exact = c.server.config.Service.BulkPortal, last&^mask+uint64(i), true, true
		op.Data, data, op.Timeout = data[:size], data[size:], bulkTimeout
		if err := c.startWhenFree(start, op); err != nil {
			done <- err
		}
	}
	node := c.server.node // The cancellation can outlast the call, which is then reused.
	defer context.AfterFunc(c.server.ctx, func() {
		for i := range ops {
			node.Cancel(&ops[i])
		}
	})()
	var err error
	for range ops {
		err = errors.Join(err, <-done)
	}
	return err
}

// startWhenFree waits while the node has too many operations under way.
func (c *Call) startWhenFree(start func(*transport.Op) error, op *transport.Op) error {
	for {
		if err := start(op); !errors.Is(err, transport.ErrBusy) || c.server.ctx.Err() != nil {
			return err
		}
		time.Sleep(busyPause)
	}
}
