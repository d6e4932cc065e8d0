package bench

import (
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A workload makes the messages of one operation on one node.
type workload interface {
	// newCaller returns a caller whose every successful start is followed by done.
	newCaller(path transport.Request, done func(error)) caller
	// audit reports what only the target knows, such as bad data in a PUT.
	audit(path transport.Request) error
	close() error
}

// A caller has one message under way at a time.
type caller interface {
	start(sequence int64) error
	cancel()
}

// A worker keeps one node's messages of one operation going. Each completion
// starts the next from its callback, so it needs no goroutine.
type worker struct {
	spec    *Spec
	load    workload
	streams []*stream
	into    *recorder

	mu       sync.Mutex
	began    time.Time
	underWay int
	open     int // streams with messages still to start
	finished chan struct{}
	errors   int64
	recent   []time.Duration // latencies that the recorder has yet to get
}

// A stream is a worker's messages to one target.
type stream struct {
	path  transport.Request
	slots []*slot
	free  []*slot

	quota, started, completed int64
	inTime                    int64 // those that had completed when the time was up
	lastDone                  time.Duration
	closed                    bool
	err                       error
	aliveAt                   time.Duration
	first, gap                float64 // of an offered rate, in nanoseconds
}

type slot struct {
	worker   *worker
	stream   *stream
	caller   caller
	sequence int64
	dueAt    time.Duration
}

// A rotation is a caller that takes several paths in turn.
type rotation struct {
	callers []caller
	turn    int
}

func (r *rotation) start(sequence int64) error {
	r.turn++
	return r.callers[r.turn%len(r.callers)].start(sequence)
}

func (r *rotation) cancel() {
	for _, c := range r.callers {
		c.cancel()
	}
}

func (r *run) newWorker(load workload, into *recorder) *worker {
	const batch = 256
	w := &worker{spec: r.spec, load: load, into: into, recent: make([]time.Duration, 0, batch)}
	for _, target := range r.spec.Targets {
		s := &stream{path: r.spec.pathTo(target), err: r.absent[target]}
		for i := range r.spec.Depth {
			sl := &slot{worker: w, stream: s}
			if paths := r.paths[target]; paths == nil {
				sl.caller = load.newCaller(s.path, sl.done)
			} else { // a slot keeps to one path if there are enough, so that a faster path carries more
				turns := new(rotation)
				for p := i % len(paths); p < len(paths); p += r.spec.Depth {
					turns.callers = append(turns.callers, load.newCaller(paths[p], sl.done))
				}
				sl.caller = turns
			}
			s.slots = append(s.slots, sl)
		}
		w.streams = append(w.streams, s)
	}
	return w
}

func (s *Spec) pathTo(target wire.NID) transport.Request {
	return transport.Request{Target: wire.ProcessID{NID: target}, Source: s.Source, OnlyTarget: s.OneRail}
}

// reset prepares a phase of count messages, or zero for no end. The worker is
// number index of all that share the count and the rate.
func (w *worker) reset(began time.Time, count int64, index, workers int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.began, w.open, w.finished = began, len(w.streams), make(chan struct{})
	streams := int64(workers * len(w.streams))
	for i, s := range w.streams {
		place := int64(index*len(w.streams) + i)
		s.quota, s.started, s.completed, s.closed, s.aliveAt = math.MaxInt64, 0, 0, false, 0
		s.inTime, s.lastDone = 0, 0
		if count > 0 {
			s.quota = (count + streams - 1 - place) / streams
		}
		if w.spec.Rate > 0 {
			s.first, s.gap = float64(place)*1e9/w.spec.Rate, float64(streams)*1e9/w.spec.Rate
		}
		s.free = append(s.free[:0], s.slots...)
		if s.err != nil || s.quota == 0 {
			w.closeStream(s)
		}
	}
}

func (w *worker) closeStream(s *stream) {
	if !s.closed {
		s.closed = true
		w.open--
		w.checkFinished()
	}
}

func (w *worker) checkFinished() {
	if w.open == 0 && w.underWay == 0 {
		close(w.finished)
	}
}

func (s *stream) dueAt(sequence int64) time.Duration {
	return time.Duration(s.first + s.gap*float64(sequence))
}

// claim gives sl the stream's next message, if one is due.
func (w *worker) claim(sl *slot, now time.Duration) bool {
	s := sl.stream
	if s.closed {
		return false
	}
	sl.sequence, sl.dueAt = s.started, now
	if s.gap > 0 {
		if sl.dueAt = s.dueAt(s.started); sl.dueAt > now {
			return false
		}
	}
	w.underWay++
	if s.started++; s.started == s.quota {
		w.closeStream(s)
	}
	return true
}

// fill starts every message that is due and has a slot. It returns when the next
// will be due.
func (w *worker) fill() (next time.Duration) {
	next = math.MaxInt64
	for _, s := range w.streams {
		for {
			now := time.Since(w.began)
			w.mu.Lock()
			var sl *slot
			if last := len(s.free) - 1; last >= 0 && w.claim(s.free[last], now) {
				if last == len(s.slots)-1 {
					s.aliveAt = now // nothing was under way, so the silence starts here
				}
				sl, s.free = s.free[last], s.free[:last]
			} else if !s.closed && s.gap > 0 {
				// With no slot free, completions start what is overdue.
				next = min(next, s.dueAt(max(s.started, int64((float64(now)-s.first)/s.gap)+1)))
			}
			w.mu.Unlock()
			if sl == nil {
				break
			}
			sl.start()
		}
	}
	return next
}

func (sl *slot) start() {
	if err := sl.caller.start(sl.sequence); err != nil {
		sl.done(err)
	}
}

func (sl *slot) done(err error) {
	w, s := sl.worker, sl.stream
	now := time.Since(w.began)
	w.mu.Lock()
	if err == nil {
		s.completed++
		s.aliveAt, s.lastDone = now, now
		if w.recent = append(w.recent, now-sl.dueAt); len(w.recent) == cap(w.recent) {
			w.passOnLatencies()
		}
	} else if s.err != nil || !errors.Is(err, transport.ErrCanceled) {
		w.errors++
		w.fail(s, describeFailure(s.path.Target.NID, sl.sequence, err))
	}
	again := w.claim(sl, now)
	if !again {
		s.free = append(s.free, sl)
	}
	w.underWay--
	w.checkFinished()
	w.mu.Unlock()
	if again {
		sl.start()
	}
}

// fail ends a stream. The transport has already resent what could be.
func (w *worker) fail(s *stream, err error) {
	if s.err == nil {
		s.err = err
	}
	w.closeStream(s)
}

// stop starts no more messages. It adds to the latencies how long those of an
// offered rate that are overdue have waited, and returns their number.
func (w *worker) stop() (unsent int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	now := time.Since(w.began)
	for _, s := range w.streams {
		if s.gap > 0 && !s.closed && len(s.free) == 0 {
			due := min(s.quota, int64((float64(now)-s.first)/s.gap)+1)
			step := max(1, (due-s.started)/10000)
			for i := s.started; i < due; i += step {
				w.into.record(min(step, due-i), now-s.dueAt(i))
			}
			unsent += max(0, due-s.started)
		}
		s.inTime = s.completed
		w.closeStream(s)
	}
	return unsent
}

// supervise gives up the targets that have been silent too long, and cancels what
// is under way to them or, with all, to anyone.
func (w *worker) supervise(all bool) {
	for _, s := range w.streams {
		w.mu.Lock()
		busy := len(s.free) < len(s.slots)
		if busy && time.Since(w.began)-s.aliveAt > w.spec.Timeout {
			w.fail(s, fmt.Errorf("%s: no answer for %v: %w", s.path.Target.NID, w.spec.Timeout, transport.ErrTimeout))
		}
		cancel := busy && (all || s.err != nil)
		w.mu.Unlock()
		for _, sl := range s.slots {
			if cancel {
				sl.caller.cancel()
			}
		}
	}
}

// audit asks each live target whether it has found bad data.
func (w *worker) audit() {
	for _, s := range w.streams {
		w.mu.Lock()
		live := s.err == nil
		w.mu.Unlock()
		if !live {
			continue
		}
		if err := w.load.audit(s.path); err != nil {
			w.mu.Lock()
			w.errors++
			w.fail(s, err)
			w.mu.Unlock()
		}
	}
}

func (w *worker) failedTargets() (targets []wire.NID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.streams {
		if s.err != nil {
			targets = append(targets, s.path.Target.NID)
		}
	}
	return targets
}

// takeStock passes on the latencies, and returns the messages of this phase so far.
func (w *worker) takeStock() (completed int64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.passOnLatencies()
	for _, s := range w.streams {
		completed += s.completed
	}
	return completed
}

func (w *worker) passOnLatencies() {
	w.into.record(1, w.recent...)
	w.recent = w.recent[:0]
}
