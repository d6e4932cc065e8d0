package bench

import (
	"context"
	"slices"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// openSession claims the targets for the length of the run.
func (r *run) openSession(ctx context.Context) error {
	spec := r.spec
	session, err := selftest.Open(ctx, r.nodes[0], nil, spec.Timeout)
	if err != nil {
		return err
	}
	r.closers = append(r.closers, func() error {
		r.eachWorker(func(_ *flow, w *worker) { session.Abandon(w.failedTargets()...) })
		return session.Close()
	})
	r.absent = session.Join(ctx, spec.Targets)
	present := slices.DeleteFunc(slices.Clone(spec.Targets), func(nid wire.NID) bool { return r.absent[nid] != nil })
	for _, target := range present {
		r.spread(ctx, target)
	}
	return session.Serve(ctx, present, spec.selftestWork(spec.Op), spec.Depth*len(r.nodes)*len(spec.ops()))
}

// spread finds the live paths to a kernel. A node that does not listen would keep to one of
// its rails, since a kernel does not take it for Multi-Rail, so each RPC is given its path.
func (r *run) spread(ctx context.Context, target wire.NID) {
	node, spec := r.nodes[0], r.spec
	if !node.ID().PID.IsUser() || len(node.NIDs()) < 2 || spec.OneRail || spec.Source.IsValid() {
		return
	}
	ping := func(path transport.Request) (transport.PingResult, error) {
		ctx, cancel := context.WithTimeout(ctx, spec.Timeout)
		defer cancel()
		return node.PingWith(ctx, transport.PingRequest{Target: path.Target, Source: path.Source, NoResend: true})
	}
	info, err := ping(spec.pathTo(target))
	if err != nil || info.Native {
		return
	}
	for _, ni := range info.NIs {
		for _, local := range node.NIDs() {
			if _, small := ni.NID.Uint64(); local.Net() != ni.NID.Net() || !small {
				continue
			}
			path := transport.Request{Target: wire.ProcessID{NID: ni.NID}, Source: local, OnlyTarget: true}
			r.offered[local] = true
			if _, err := ping(path); err == nil {
				r.paths[target] = append(r.paths[target], path)
			}
		}
	}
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
