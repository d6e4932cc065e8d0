package bench

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/transport"
)

// drainAfterCancel is how long messages may still finish once the context has
// ended. Selftest RPCs are never cut off while their target answers, because a kernel
// leaks those that it is still serving when the session ends.
const drainAfterCancel = time.Second

// Run measures spec from one worker on each of the nodes, which may repeat. It
// returns one result, or two for a duplex run.
//
// If a target fails or ctx ends during the run, it returns the error with results
// that are marked partial. Any other error comes with none.
func Run(ctx context.Context, spec Spec, nodes ...*transport.Node) (results []Result, err error) {
	if err := spec.Validate(len(nodes)); err != nil {
		return nil, err
	}
	spec = spec.withDefaults()
	r := &run{spec: &spec}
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
		if spec.OneRail || spec.Source.IsValid() { // the others are idle by request, not slow
			result.Rails = slices.DeleteFunc(result.Rails, func(rail Rail) bool { return rail.Messages == 0 })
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
	if err != nil {
		return err
	}
	for _, op := range r.spec.ops() {
		f := &flow{op: op, latencies: newRecorder()}
		for _, node := range nodes {
			load, err := newLoad(node, r.spec, op)
			if err != nil {
				return err
			}
			r.closers = append(r.closers, load.close)
			f.workers = append(f.workers, newWorker(r.spec, load, f.latencies))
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
		if err := greetResponders(ctx, node, r.spec); err != nil {
			return nil, err
		}
	}
	return newNativeLoad, nil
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
	if r.spec.Rate > 0 { // the wait for a message that was not yet due is part of the run
		result.Seconds = f.stoppedAt.Seconds()
	}
	for _, w := range f.workers {
		result.Seconds = max(result.Seconds, w.lastDone.Seconds())
	}
	var failure error
	for i, target := range r.spec.Targets {
		var completed int64
		var err error
		for _, w := range f.workers {
			completed, err = completed+w.streams[i].completed, cmp.Or(err, w.streams[i].err)
		}
		pair := result.pair(r.nodes[0].ID().NID, target, perSecond(completed, result.Seconds))
		if err != nil {
			pair.Error, failure = err.Error(), cmp.Or(failure, err)
		}
		result.Messages += completed
		result.Pairs = append(result.Pairs, pair)
	}
	result.MessagesPerSecond = perSecond(result.Messages, result.Seconds)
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
