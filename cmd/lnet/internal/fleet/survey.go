package fleet

import (
	"context"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/benchnode"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Survey makes this rank a member that obeys rank 0 alone. Rank 0 is also the console: it
// calls lead, and all ranks return once that has.
func (j *Job) Survey(ctx context.Context, options plan.Options, lead func(*transport.Node, []survey.Target) error) error {
	workers, stop, err := j.Start(ctx, options, 1)
	if err != nil {
		return err
	}
	defer stop()
	node := workers[0]
	var follower *Follower
	consoles := node.NIDs()
	if j.Rank > 0 {
		if follower, err = Dial(ctx, j); err != nil {
			return err
		}
		consoles = follower.LeaderNIDs
	}
	list, err := wire.ParseNIDList(plan.JoinNIDs(consoles))
	if err != nil {
		return err
	}
	stopMember, err := benchnode.ServeMember(node, selftest.MemberConfig{Consoles: list, Logger: options.Logger})
	if err != nil {
		return err
	}
	defer stopMember()
	if j.Rank > 0 {
		return follower.Follow(ctx, node.ID().NID, nil, nil)
	}
	leader, err := Lead(ctx, j, consoles, JoinTimeout)
	if err != nil {
		return err
	}
	defer leader.Close()
	targets := make([]survey.Target, len(j.Hosts))
	for rank, host := range j.Hosts {
		targets[rank].Name = host
		targets[rank].NID, targets[rank].Err = leader.Rank(rank)
	}
	return lead(node, targets)
}
