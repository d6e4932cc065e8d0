package selftest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// From 2.15 on, a kernel whose session ends under load can never unload its module:
// a client deadlocks as it frees its test, and a server leaks each RPC whose bulk or
// reply is on the wire. So everything here ends a kernel's session only once it is idle.

// A claim is what a console knows of a member. Session.mu guards it.
type claim struct {
	kernel       bool
	unconfirmed  bool // MAKE_SESSION got no answer
	mayBeRunning bool
	abandoned    bool
	// idleLevel is how many messages the node had under way before it served any test.
	idleLevel uint32
	served    bool
}

func (s *Session) update(nid wire.NID, change func(*claim)) (now claim) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.claimed[nid]; c != nil {
		change(c)
		now = *c
	}
	return now
}

func (s *Session) claimOf(nid wire.NID) claim { return s.update(nid, func(*claim) {}) }

func (s *Session) noteIdleLevel(ctx context.Context, nid wire.NID) error {
	if c := s.claimOf(nid); !c.kernel || c.served {
		return nil
	}
	counters, err := s.on(nid).counters(ctx)
	s.update(nid, func(c *claim) { c.idleLevel, c.served = counters.MessagesAllocated, err == nil })
	return err
}

// Abandon records that RPCs to these servers were given up, so that they may still
// be at work on them. Close then waits for that to end.
func (s *Session) Abandon(servers ...wire.NID) {
	for _, nid := range servers {
		s.update(nid, func(c *claim) { c.abandoned = true })
	}
}

var errLeftToExpire = errors.New("its RPCs are stuck, and ending the session now would hang its lnet_selftest; it ends by itself in 100 s")

// Close stops the tests and ends the session on every member. One that cannot be
// reached ends it by itself: a kernel after 100 seconds, and one of ours after 8.
func (s *Session) Close() error {
	ctx := context.Background()
	var stopErr error
	if s.running {
		stopErr = s.Stop(ctx)
	}
	err := each(ctx, s.members(), func(ctx context.Context, nid wire.NID) error {
		r, c := s.on(nid), s.claimOf(nid)
		if c.kernel && c.mayBeRunning {
			return errLeftToExpire
		}
		if c.served && c.abandoned {
			idle, err := r.await(ctx, func(now *srpc.Counters) bool { return now.MessagesAllocated <= c.idleLevel })
			if err == nil && !idle {
				return errLeftToExpire
			} else if err != nil && !errors.Is(err, srpc.NoSession) {
				return fmt.Errorf("ending the session: %w", err)
			}
		}
		if c.served && !c.abandoned {
			r.settle(ctx, c.idleLevel)
		}
		// Two NIDs of one node took a reference each, and each gives one back here.
		if _, err := r.remove(ctx); err != nil && !c.unconfirmed {
			return fmt.Errorf("ending the session: %w", err)
		}
		return nil
	})
	s.stopKeepalive()
	s.keepalive.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.claimed)
	return errors.Join(stopErr, err)
}

const leastSettling, mostSettling = 100 * time.Millisecond, 2 * time.Second

// settle waits for a kernel to learn that its last replies have arrived. Over RDMA that takes an
// acknowledgement, which a request on another rail can overtake. The wait is bounded, since the
// messages of a mounted file system count too.
func (r remote) settle(ctx context.Context, idleLevel uint32) {
	time.Sleep(leastSettling)
	for began := time.Now(); time.Since(began) < mostSettling; time.Sleep(pollEvery) {
		if c, err := r.counters(ctx); err != nil || c.MessagesAllocated <= idleLevel {
			return
		}
	}
}

// Ended is a session that End has ended on one member.
type Ended struct {
	Member  wire.NID `json:"member"`
	Name    string   `json:"name"`
	Console wire.NID `json:"console"`
}

// End ends whatever sessions the members are in, for a console that has gone. It
// stops all their tests first. A member that others are still loading is left alone,
// with an error, and so is a kernel whose RPCs are stuck. The result leaves out those
// that were in no session.
func End(ctx context.Context, node *transport.Node, members []wire.NID, timeout time.Duration) ([]Ended, error) {
	var mu sync.Mutex
	var stopped []wire.NID
	remotes, names, kernels := make(map[wire.NID]remote), make(map[wire.NID]string), make(map[wire.NID]bool)
	stopErr := each(ctx, distinct(members), func(ctx context.Context, nid wire.NID) error {
		r := remote{node: node, nid: nid, id: srpc.NoSessionID(), features: srpc.FeatureBulkLength, timeout: timeout}
		info, err := r.discover(ctx)
		if err != nil {
			return err
		}
		reply, err := r.ask(ctx, srpc.Message{Service: srpc.Debug}, nil)
		if errors.Is(err, srpc.NoSession) {
			return nil
		} else if err != nil {
			return notMember(err)
		}
		r.id, r.features = reply.Session, reply.Features
		if err := r.stopEverything(ctx); err != nil {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		stopped, remotes[nid], names[nid], kernels[nid] = append(stopped, nid), r, reply.Name, !info.Native
		return nil
	})
	var ended []Ended
	err := each(ctx, stopped, func(ctx context.Context, nid wire.NID) error {
		r := remotes[nid]
		if err := r.removeIfIdle(ctx, kernels[nid]); err != nil {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		ended = append(ended, Ended{nid, names[nid], wire.NIDFromUint64(r.id.NID)})
		return nil
	})
	slices.SortFunc(ended, func(a, b Ended) int { return a.Member.Compare(b.Member) })
	return ended, errors.Join(stopErr, err)
}

// stopEverything stops the batches of a session whose console has not said what they
// are. No request lists them, but every console numbers them upwards from one.
func (r remote) stopEverything(ctx context.Context) error {
	const maxBatch = 1 << 14
	c, err := r.counters(ctx)
	var running []uint64
	for batch := uint64(1); err == nil && len(running) < int(c.ActiveBatches) && batch <= maxBatch; batch++ {
		var active bool
		if active, err = r.control(ctx, srpc.Message{BatchID: batch, Operation: srpc.BatchQuery}); active {
			running = append(running, batch)
		} else if errors.Is(err, srpc.NoEntry) {
			err = nil
		}
	}
	if err != nil || c.ActiveBatches == 0 {
		return err
	}
	// If its servers have gone, its RPCs would take a minute to time out.
	const moment = time.Second
	progress, err := r.rpcsDuring(ctx, moment, func(c *srpc.Counters) uint32 { return c.RPCsSent })
	if err != nil {
		return err
	}
	return r.stop(ctx, progress == 0, running...)
}

// rpcsDuring returns by how much a counter grows in that time.
func (r remote) rpcsDuring(ctx context.Context, length time.Duration, counter func(*srpc.Counters) uint32) (uint32, error) {
	before, err := r.counters(ctx)
	if err != nil {
		return 0, err
	}
	time.Sleep(length)
	after, err := r.counters(ctx)
	return counter(&after) - counter(&before), err
}

func (r remote) removeIfIdle(ctx context.Context, kernel bool) error {
	const (
		consoleRPCs   = 8 // ours, perhaps by several NIDs, and the keepalives of the old one
		maxReferences = 256
	)
	rpcs, err := r.rpcsDuring(ctx, time.Second, func(c *srpc.Counters) uint32 {
		return c.RPCsReceived + uint32(c.BulkGet+c.BulkPut)
	})
	idle := true
	if err == nil && rpcs <= consoleRPCs && kernel {
		// Bulk for a client that has fallen silent moves no other counter. One message may be
		// our own request, and the count is negative after a reset of the statistics under load.
		idle, err = r.await(ctx, func(c *srpc.Counters) bool { return int32(c.MessagesAllocated) <= 1 })
	}
	switch {
	case errors.Is(err, srpc.NoSession): // it has expired, or was ended by another of its NIDs
		return nil
	case err != nil:
		return err
	case rpcs > consoleRPCs:
		return errors.New("other nodes are still loading it, so its session is left alone; name all the members")
	case !idle:
		return errLeftToExpire
	}
	for range maxReferences {
		if remains, err := r.remove(ctx); !remains {
			return err
		}
	}
	return errors.New("its session does not end")
}
