package fleet

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/wire"
)

// Of five ranks, one never starts, and one dies in its first round.
func TestFleetGoesOnWithoutDeadRanks(t *testing.T) {
	port := testenv.FreePort(t)
	nids, _ := wire.MustParseNIDList("10.0.0.[1-5]@tcp").Expand(5)
	job := func(rank int) *Job {
		return &Job{ID: "1.0", Rank: rank, Hosts: strings.Fields("a b c d e"), Port: port - 1, leader: "127.0.0.1"}
	}
	runAs := func(rank int) Runner {
		return func(_ context.Context, spec bench.Spec) ([]bench.Result, error) {
			return []bench.Result{{Pairs: []bench.Pair{{From: nids[rank], To: spec.Targets[0], MessagesPerSecond: 1}}}}, nil
		}
	}
	for _, rank := range []int{1, 3, 4} {
		go func() {
			follower, err := Dial(t.Context(), job(rank))
			if err != nil {
				return // the leader then misses it
			}
			_ = follower.Follow(t.Context(), nids[rank], []bench.Spec{{}}, func(ctx context.Context, spec bench.Spec) ([]bench.Result, error) {
				if rank == 3 {
					follower.leader.conn.Close()
				}
				return runAs(rank)(ctx, spec)
			})
		}()
	}
	leader, err := Lead(t.Context(), job(0), nids[:1], 5*time.Second)
	if err != nil {
		t.Fatal(err)
	}
	defer leader.Close()
	results, err := leader.Measure(t.Context(), 0, bench.Spec{}, true, runAs(0))
	if err == nil || !strings.Contains(err.Error(), "on c: its task did not join") || !strings.Contains(err.Error(), "on d: it has gone") {
		t.Errorf("got %v", err)
	}
	const amongTheLiving, ofTheDying = 6, 2
	if len(results) != 1 || !results[0].Partial || len(results[0].Pairs) != amongTheLiving+ofTheDying {
		t.Errorf("got %+v", results)
	}
}
