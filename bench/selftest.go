package bench

import (
	"context"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/transport"
)

// openSession claims the targets for the length of the run.
func (r *run) openSession(ctx context.Context) error {
	spec := r.spec
	session, err := selftest.Open(ctx, r.nodes[0], spec.Targets, spec.Timeout)
	if err != nil {
		return err
	}
	r.closers = append(r.closers, func() error {
		r.eachWorker(func(_ *flow, w *worker) { session.Abandon(w.failedTargets()...) })
		return session.Close()
	})
	return session.Serve(ctx, spec.Targets, spec.selftestWork(spec.Op), spec.Depth*len(r.nodes)*len(spec.ops()))
}

// selftestLoad calls the targets' selftest services.
type selftestLoad struct{ *selftest.Load }

func newSelftestLoad(node *transport.Node, spec *Spec, op Op) (workload, error) {
	load, err := selftest.NewLoad(node, spec.selftestWork(op))
	return selftestLoad{load}, err
}

func (l selftestLoad) newCaller(path transport.Request, done func(error)) caller {
	return selftestCaller{l.NewCaller(path, done)}
}

// audit has nothing to ask: each reply tells of bad data.
func (selftestLoad) audit(transport.Request) error { return nil }

func (l selftestLoad) close() error { return l.Close() }

type selftestCaller struct{ *selftest.Caller }

func (c selftestCaller) start(int64) error {
	c.Start()
	return nil
}

func (c selftestCaller) cancel() { c.Cancel() }
