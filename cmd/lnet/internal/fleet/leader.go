package fleet

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

// Leader is rank 0, with the ranks that have joined.
type Leader struct {
	job   *Job
	links []*link // by rank; nil for 0
	nids  []wire.NID
	// absent says, by rank, why one did not join or has gone.
	absent []error
}

// Lead waits for the other ranks, and goes on without those that do not come in time. Its
// own node has the NIDs.
func Lead(whole context.Context, job *Job, nids []wire.NID, patience time.Duration) (*Leader, error) {
	listener, err := net.Listen("tcp", ":"+strconv.Itoa(job.Port+1))
	if err != nil {
		return nil, fmt.Errorf("%w; choose another --port", err)
	}
	ctx, cancel := context.WithTimeout(whole, patience)
	defer cancel()
	context.AfterFunc(ctx, func() { listener.Close() })

	l := &Leader{job: job, links: make([]*link, len(job.Hosts)), nids: make([]wire.NID, len(job.Hosts)), absent: make([]error, len(job.Hosts))}
	l.nids[0] = nids[0]
	joined := 1
	var mu sync.Mutex
	var greeting sync.WaitGroup
	for {
		conn, err := listener.Accept()
		if err != nil {
			break
		}
		greeting.Go(func() {
			keep := context.AfterFunc(ctx, func() { conn.Close() })
			rank := newLink(conn)
			_ = rank.send(note{Version: protocolVersion, Job: job.ID, NIDs: nids}) // a failure shows in receive
			hello, err := rank.receive()
			mu.Lock()
			defer mu.Unlock()
			if err != nil || !l.admits(hello) || !keep() {
				conn.Close()
				return
			}
			l.links[hello.Rank], l.nids[hello.Rank] = rank, hello.NID
			if joined++; joined == len(job.Hosts) {
				cancel()
			}
		})
	}
	cancel()
	greeting.Wait()
	if whole.Err() != nil {
		l.Close()
		return nil, whole.Err()
	}
	for rank, nid := range l.nids {
		if !nid.IsValid() {
			l.absent[rank] = fmt.Errorf("its task did not join in %v; check that it runs, and can reach %s", patience, job.LeaderAddress(whole))
		}
	}
	return l, nil
}

func (l *Leader) admits(hello note) bool {
	return hello.Job == l.job.ID && hello.Rank > 0 && hello.Rank < len(l.links) && l.links[hello.Rank] == nil && hello.NID.IsValid()
}

// Rank returns the NID of a rank's node, or why it takes no part.
func (l *Leader) Rank(rank int) (wire.NID, error) { return l.nids[rank], l.absent[rank] }

// Present returns the ranks that take part.
func (l *Leader) Present() (ranks []int) {
	for rank, err := range l.absent {
		if err == nil {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Close lets the other ranks exit.
func (l *Leader) Close() {
	for _, rank := range l.links {
		if rank != nil {
			_ = rank.send(note{End: true}) // one that has gone needs no telling
			rank.conn.Close()
		}
	}
}
