// Package fleet runs one command on many hosts that a launcher has started. Rank 0
// leads, and the others join it over plain TCP. In each round of a benchmark every rank
// loads one other, all at once.
package fleet

import (
	"context"
	"encoding/json"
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
