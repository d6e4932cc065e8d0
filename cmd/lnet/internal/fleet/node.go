package fleet

import (
	"cmp"
	"context"
	"fmt"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/benchnode"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/exit"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
)

// Start runs this rank's full node, as benchnode.Serve does. Unless the options name NIs,
// it takes the one that routes to the other ranks.
func (j *Job) Start(ctx context.Context, options plan.Options, workers int) (nodes benchnode.Workers, stop func(), err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%s: %w", j.Hosts[j.Rank], err)
		}
	}()
	j.Port = cmp.Or(options.Port, j.Port)
	options.Port = j.Port
	neighbour, err := j.neighbour(ctx)
	if err != nil {
		return nil, nil, exit.With(exit.Host, err)
	}
	p, err := plan.New(options, neighbour)
	if err != nil {
		return nil, nil, err
	}
	p.Listen = true
	if nodes, err = benchnode.Start(ctx, p, workers); err != nil {
		return nil, nil, err
	}
	stop, err = benchnode.Serve(nodes[0], nil)
	return nodes, stop, err
}
