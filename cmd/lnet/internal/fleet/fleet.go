// Package fleet runs one command on many hosts that a launcher has started. Rank 0
// leads, and the others join it over plain TCP. In each round of a benchmark every rank
// loads one other, all at once.
package fleet

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"time"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	protocolVersion = 2
	// JoinTimeout is how long ranks wait for each other to start.
	JoinTimeout = time.Minute
	maxNote     = 8 << 20
)

// Runner measures a spec from this rank.
type Runner func(context.Context, bench.Spec) ([]bench.Result, error)

// A note is one line of JSON between the leader and a rank.
type note struct {
	// The leader greets with its job and its NIDs, and a rank then joins with the rest.
	NIDs    []wire.NID `json:"nids,omitempty"`
	Version int        `json:"version,omitempty"`
	Job     string     `json:"job,omitempty"`
	Rank    int        `json:"rank,omitempty"`
	NID     wire.NID   `json:"nid,omitzero"`
	// The leader starts a round, cuts it short, or ends the run. Every rank has the
	// same command line, so a round needs only the spec's place in it.
	Spec   int      `json:"spec,omitempty"`
	Target wire.NID `json:"target,omitzero"`
	Stop   bool     `json:"stop,omitempty"`
	End    bool     `json:"end,omitempty"`
	// A rank reports as the round goes, and at its end.
	Sample   *bench.Sample  `json:"sample,omitempty"`
	SampleOp bench.Op       `json:"sample_op,omitempty"`
	Results  []bench.Result `json:"results,omitempty"`
	Error    string         `json:"error,omitempty"`
}

type link struct {
	conn    net.Conn
	bounded io.LimitedReader
	decoder *json.Decoder
}

func newLink(conn net.Conn) *link {
	l := &link{conn: conn, bounded: io.LimitedReader{R: conn}}
	l.decoder = json.NewDecoder(&l.bounded)
	return l
}

func (l *link) send(n note) error {
	const patience = 30 * time.Second
	if err := l.conn.SetWriteDeadline(time.Now().Add(patience)); err != nil {
		return err
	}
	return json.NewEncoder(l.conn).Encode(n)
}

func (l *link) receive() (n note, err error) {
	l.bounded.N = maxNote
	err = l.decoder.Decode(&n)
	return n, err
}

// LeaderAddress is where rank 0 listens: at the port after the nodes'.
func (j *Job) LeaderAddress(ctx context.Context) string {
	if j.leader == "" {
		j.leader = j.Address(ctx, 0)
	}
	return net.JoinHostPort(j.leader, strconv.Itoa(j.Port+1))
}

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
