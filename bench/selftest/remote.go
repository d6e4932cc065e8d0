package selftest

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A remote is a session on one member, as a console sees it.
type remote struct {
	node     *transport.Node
	nid      wire.NID
	id       srpc.SessionID
	features uint32
	timeout  time.Duration
}

// discover tells a dead node from one that has no selftest service.
func (r remote) discover(ctx context.Context) (transport.PingResult, error) {
	bounded, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	info, err := r.node.Discover(bounded, r.nid)
	return info, cmp.Or(err, ctx.Err())
}

func (r remote) ask(ctx context.Context, m srpc.Message, bulk []byte) (srpc.Message, error) {
	ctx, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	m.Session, m.Features = r.id, r.features
	return ask(ctx, r.node, r.nid, m, bulk)
}

func (r remote) counters(ctx context.Context) (srpc.Counters, error) {
	reply, err := r.ask(ctx, srpc.Message{Service: srpc.QueryStat}, nil)
	return reply.Counters, err
}

// control makes a request about a batch, and reports whether that is running.
func (r remote) control(ctx context.Context, m srpc.Message) (active bool, err error) {
	m.Service = srpc.Batch
	reply, err := r.ask(ctx, m, nil)
	return reply.Active > 0, err
}

// await polls a member's counters until done, and reports whether that came about.
// It gives up once no bulk has moved there for the timeout.
func (r remote) await(ctx context.Context, done func(*srpc.Counters) bool) (bool, error) {
	const ownTraffic = 8 * srpc.Size
	began := time.Now()
	var last uint64
	for movedAt := began; ; time.Sleep(pollEvery) {
		c, err := r.counters(ctx)
		if err != nil || done(&c) {
			return err == nil, err
		}
		bytes := c.SentBytes + c.ReceivedBytes
		if bytes-last > ownTraffic {
			movedAt = time.Now()
		}
		if last = bytes; time.Since(movedAt) > r.timeout || time.Since(began) > rpcTimeout {
			return false, nil
		}
	}
}

// stop stops the batches, and waits until the member is idle. A kernel ignores an
// abort that follows a plain stop, so the choice cannot be put off.
func (r remote) stop(ctx context.Context, abort bool, batches ...uint64) error {
	for _, batch := range batches {
		m := srpc.Message{BatchID: batch, Operation: srpc.BatchStop}
		if abort {
			m.Abort = 1
		}
		if _, err := r.control(ctx, m); err != nil && !errors.Is(err, srpc.NoEntry) {
			return err
		}
	}
	idle, err := r.await(ctx, func(c *srpc.Counters) bool { return c.ActiveBatches == 0 })
	if err == nil && !idle {
		err = errors.New("it has stopped its tests, but their RPCs do not finish")
	}
	return err
}

// remove gives back one reference to the session, and reports whether others remain.
func (r remote) remove(ctx context.Context) (remains bool, err error) {
	reply, err := r.ask(ctx, srpc.Message{Service: srpc.RemoveSession}, nil)
	if errors.Is(err, srpc.NoSession) || errors.Is(err, srpc.Busy) {
		return false, nil
	}
	return err == nil && reply.Session == r.id, err
}
