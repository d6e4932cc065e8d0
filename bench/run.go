package bench

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/verbslist"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// drainAfterCancel is how long messages may still finish once the context has
// ended. Selftest RPCs are never cut off while their target answers, because a kernel
// leaks those that it is still serving when the session ends.
const drainAfterCancel = time.Second

// Run measures spec from one worker on each of the nodes, which may repeat. It
// returns one result, or two for a duplex run.
//
// It carries on past a target that fails. If one does, or ctx ends during the run, it
// returns the error with results that are marked partial. Any other error, such as that
// no target answers at all, comes with none.
func Run(ctx context.Context, spec Spec, nodes ...*transport.Node) (results []Result, err error) {
	if err := spec.Validate(len(nodes)); err != nil {
		return nil, err
	}
	spec = spec.withDefaults()
	r := &run{spec: &spec, absent: map[wire.NID]error{}, paths: map[wire.NID][]transport.Request{}, offered: map[wire.NID]bool{}}
	for _, node := range nodes {
		if !slices.Contains(r.nodes, node) {
			r.nodes = append(r.nodes, node)
		}
	}
	defer func() { err = errors.Join(err, r.close()) }()
	if err := r.prepare(ctx, nodes); err != nil {
		return nil, err
	}
	if spec.Warmup > 0 {
		r.phase(ctx, spec.Warmup, 0, nil)
	}
	before, cpuBefore := r.readMeters(), cpuTime()
	r.phase(ctx, spec.Time, spec.Count, spec.Progress)
	cpu, after := cpuTime()-cpuBefore, r.readMeters()
	r.audit()

	for _, f := range r.flows {
		result, failure := f.result(r, ctx.Err())
		result.CPUSeconds = cpu.Seconds()
		before.charge(&result, after)
		result.Rails = slices.DeleteFunc(result.Rails, func(rail Rail) bool { return rail.Messages == 0 && !r.couldUse(rail.NID) })
		for _, ni := range nodes[0].Interfaces() {
			if slices.ContainsFunc(result.Rails, func(rail Rail) bool { return rail.NID == ni.NID }) {
				result.Verbs = verbslist.Join(result.Verbs, ni.Verbs, verbslist.OfPeers(ni.Counters))
			}
		}
		result.derive()
		results, err = append(results, result), cmp.Or(err, failure)
	}
	return results, err
}

type run struct {
	spec    *Spec
	nodes   []*transport.Node // without repeats
	flows   []*flow
	closers []func() error

	absent map[wire.NID]error // the targets that could not begin
	// paths has the paths to each target for which the run chooses them, and offered their
	// local NIDs, with those of the paths that were dead.
	paths   map[wire.NID][]transport.Request
	offered map[wire.NID]bool
}

// couldUse tells a rail that is idle because it has failed from one that leads to no target.
func (r *run) couldUse(local wire.NID) bool {
	if r.spec.OneRail || r.spec.Source.IsValid() {
		return false
	}
	return r.offered[local] || slices.ContainsFunc(r.spec.Targets, func(target wire.NID) bool {
		peer, _ := r.nodes[0].Peer(wire.ProcessID{NID: target, PID: wire.LustrePID})
		pinned := slices.ContainsFunc(peer.NIs, func(ni transport.PeerNIStatus) bool { return ni.Preferred.IsValid() })
		return peer.MultiRail && !pinned && slices.ContainsFunc(peer.NIs, func(ni transport.PeerNIStatus) bool { return ni.NID.Net() == local.Net() })
	})
}

// A flow is the workers of one operation.
type flow struct {
	op        Op
	workers   []*worker
	latencies *recorder
	progress  progress
	unsent    int64
	stoppedAt time.Duration // zero if the phase ended by its count
}

func (r *run) prepare(ctx context.Context, nodes []*transport.Node) error {
	newLoad, err := r.greet(ctx)
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return err
	}
	if !slices.ContainsFunc(r.spec.Targets, func(nid wire.NID) bool { return r.absent[nid] == nil }) {
		return joinFailures(r.absent)
	}
	for _, op := range r.spec.ops() {
		f := &flow{op: op, latencies: newRecorder()}
		for _, node := range nodes {
			load, err := newLoad(node, r.spec, op)
			if err != nil {
				return err
			}
			r.closers = append(r.closers, load.close)
			f.workers = append(f.workers, r.newWorker(load, f.latencies))
		}
		r.flows = append(r.flows, f)
	}
	return nil
}

// greet connects to the targets and makes sure that they can take the load.
func (r *run) greet(ctx context.Context) (func(*transport.Node, *Spec, Op) (workload, error), error) {
	if r.spec.Selftest {
		return newSelftestLoad, r.openSession(ctx)
	}
	for _, node := range r.nodes {
		r.greetResponders(ctx, node)
	}
	return newNativeLoad, nil
}

func joinFailures(failures map[wire.NID]error) error {
	var errs []error
	for _, nid := range slices.SortedFunc(maps.Keys(failures), wire.NID.Compare) {
		errs = append(errs, failures[nid])
	}
	return errors.Join(errs...)
}

func (r *run) close() (err error) {
	for _, closer := range slices.Backward(r.closers) {
		err = errors.Join(err, closer())
	}
	return err
}

func (r *run) eachWorker(visit func(*flow, *worker)) {
	for _, f := range r.flows {
		for _, w := range f.workers {
			visit(f, w)
		}
	}
}

func (r *run) audit() {
	if r.spec.Verify {
		r.eachWorker(func(_ *flow, w *worker) { w.audit() })
	}
}

// phase starts messages for a time or a count, and returns when none is under way.
func (r *run) phase(ctx context.Context, length time.Duration, count int64, report func(Sample)) {
	began := time.Now()
	var working sync.WaitGroup
	for _, f := range r.flows {
		f.latencies.total.Reset()
		f.progress, f.unsent, f.stoppedAt = progress{}, 0, 0
		for i, w := range f.workers {
			w.reset(began, count, i, len(f.workers))
			working.Go(w.work)
		}
	}
	finished := make(chan struct{})
	go func() {
		working.Wait()
		close(finished)
	}()

	ticker := time.NewTicker(sliceLength)
	defer ticker.Stop()
	var timeUp <-chan time.Time
	if length > 0 {
		timeUp = time.After(length)
	}
	canceled, stopped := ctx.Done(), false
	var cutOffAt time.Time
	stop := func() {
		if stopped {
			return
		}
		stopped = true
		r.eachWorker(func(f *flow, w *worker) {
			f.unsent, f.stoppedAt = f.unsent+w.stop(), cmp.Or(f.stoppedAt, time.Since(began))
		})
	}
	for {
		select {
		case <-finished:
			for _, f := range r.flows {
				f.takeStock()
				f.latencies.endInterval()
			}
			return
		case <-timeUp:
			stop()
			r.sample(time.Since(began), true, report)
		case <-canceled:
			if canceled = nil; !r.spec.Selftest {
				cutOffAt = time.Now().Add(drainAfterCancel)
			}
			stop()
		case now := <-ticker.C:
			if !stopped {
				r.sample(time.Since(began), false, report)
			}
			r.eachWorker(func(_ *flow, w *worker) { w.supervise(!cutOffAt.IsZero() && now.After(cutOffAt)) })
		}
	}
}

func (w *worker) work() {
	if w.spec.Rate > 0 {
		w.pace(w.finished)
		return
	}
	w.fill()
	<-w.finished
}

func (r *run) sample(elapsed time.Duration, last bool, report func(Sample)) {
	for _, f := range r.flows {
		s, whole := f.progress.observe(elapsed, f.takeStock(), last)
		if !whole {
			continue
		}
		f.latencies.endInterval()
		s.Op, s.BytesPerSecond = f.op, s.MessagesPerSecond*float64(r.spec.Size)
		s.P50, s.P99 = percentile(f.latencies.interval, 50), percentile(f.latencies.interval, 99)
		s.Errors = f.errors()
		f.progress.keep(s)
		if report != nil {
			report(s)
		}
	}
}

func (f *flow) takeStock() (completed int64) {
	for _, w := range f.workers {
		completed += w.takeStock()
	}
	return completed
}

func (f *flow) errors() (count int64) {
	for _, w := range f.workers {
		w.mu.Lock()
		count += w.errors
		w.mu.Unlock()
	}
	return count
}

func (f *flow) result(r *run, canceled error) (Result, error) {
	result := newResult(r.spec, f.op, len(f.workers))
	result.Latency, result.Unsent = summarize(f.latencies.total), f.unsent
	result.Noise, result.Timeline = f.progress.noise(), f.progress.timeline
	result.Errors = f.errors()
	result.Seconds = f.stoppedAt.Seconds()
	var failure error
	for i, target := range r.spec.Targets {
		var completed, inTime int64
		var last time.Duration
		var err error
		for _, w := range f.workers {
			s := w.streams[i]
			completed, inTime, last, err = completed+s.completed, inTime+s.inTime, max(last, s.lastDone), cmp.Or(err, s.err)
		}
		// What finishes after the time is up does so on an emptying network, and is left out,
		// unless there is nothing else.
		rate := perSecond(inTime, f.stoppedAt.Seconds())
		if inTime == 0 {
			rate, result.Seconds = perSecond(completed, last.Seconds()), max(result.Seconds, last.Seconds())
		}
		pair := result.pair(r.nodes[0].ID().NID, target, rate)
		if err != nil {
			pair.Error, failure = err.Error(), cmp.Or(failure, err)
		}
		result.Messages, result.MessagesPerSecond = result.Messages+completed, result.MessagesPerSecond+rate
		result.Pairs = append(result.Pairs, pair)
	}
	if f.stoppedAt == 0 { // the pairs ended at different times, so their rates do not add up
		result.MessagesPerSecond = perSecond(result.Messages, result.Seconds)
	}
	return result, result.cutShort(cmp.Or(failure, canceled))
}

// cutShort marks the result as partial if err is not nil, and returns err.
func (r *Result) cutShort(err error) error {
	switch {
	case errors.Is(err, context.Canceled):
		r.Partial, r.Error = true, "interrupted"
	case err != nil:
		r.Partial, r.Error = true, err.Error()
	}
	return err
}
