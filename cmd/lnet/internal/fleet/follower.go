package fleet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/wire"
)

// A Follower is a rank other than 0 that has reached the leader.
type Follower struct {
	// LeaderNIDs are those of rank 0's node.
	LeaderNIDs []wire.NID
	job        *Job
	leader     *link
}

// Dial reaches the leader. Follow must come next.
func Dial(ctx context.Context, job *Job) (*Follower, error) {
	ctx, cancel := context.WithTimeout(ctx, JoinTimeout)
	defer cancel()
	conn, err := dialLeader(ctx, job)
	if err != nil {
		return nil, err
	}
	keep := context.AfterFunc(ctx, func() { conn.Close() })
	leader := newLink(conn)
	greeting, err := leader.receive()
	if !keep() || err != nil || greeting.Job != job.ID || greeting.Version != protocolVersion || len(greeting.NIDs) == 0 {
		conn.Close()
		return nil, fmt.Errorf("what listens on %s is not rank 0 of this step and this release of lnet", job.LeaderAddress(ctx))
	}
	return &Follower{greeting.NIDs, job, leader}, nil
}

// Follow joins with a node that has nid, and serves until the leader ends the run. The
// leader reports whatever fails in a round.
func (f *Follower) Follow(ctx context.Context, nid wire.NID, specs []bench.Spec, run Runner) error {
	job, leader := f.job, f.leader
	defer leader.conn.Close()
	if err := leader.send(note{Job: job.ID, Rank: job.Rank, NID: nid}); err != nil {
		return fmt.Errorf("joining rank 0: %w", err)
	}
	stop, finished := func() {}, make(chan struct{})
	close(finished)
	defer func() { stop(); <-finished }()
	for {
		order, err := leader.receive()
		switch {
		case err != nil:
			return fmt.Errorf("rank 0 on %s has gone: %w", job.Hosts[0], err)
		case order.End:
			return nil
		case order.Stop:
			stop()
			continue
		case order.Spec < 0 || order.Spec >= len(specs):
			return errors.New("rank 0 has another command line")
		}
		stop()
		<-finished
		round, cancel := context.WithCancel(ctx)
		stop, finished = cancel, make(chan struct{})
		go func(finished chan struct{}) {
			defer close(finished)
			// A send fails only if the leader has gone, which the loop then sees.
			perform(round, specs[order.Spec], order.Target, run, func(n note) { _ = leader.send(n) })
		}(finished)
	}
}

// perform runs one round, and reports its samples and then its outcome.
func perform(ctx context.Context, spec bench.Spec, target wire.NID, run Runner, report func(note)) {
	spec.Targets = []wire.NID{target}
	spec.Progress = func(s bench.Sample) { report(note{Sample: &s, SampleOp: s.Op}) }
	results, err := run(ctx, spec)
	outcome := note{Results: results}
	if err != nil {
		outcome.Error = err.Error()
	}
	report(outcome)
}

func dialLeader(ctx context.Context, job *Job) (net.Conn, error) {
	for {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", job.LeaderAddress(ctx))
		if err == nil {
			return conn, nil
		}
		select {
		case <-time.After(100 * time.Millisecond):
		case <-ctx.Done():
			return nil, fmt.Errorf("cannot join rank 0: %w", err)
		}
	}
}
