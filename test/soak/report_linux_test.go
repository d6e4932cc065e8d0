package soak

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/transport"
)

// A report is what a member has seen since its last one.
type report struct {
	Median, Slowest time.Duration
	// These count the failed operations that can and that cannot have arrived.
	Unknown, Undelivered int
	FirstError           string
	Descriptors          int
}

// A stopwatch collects a report.
type stopwatch struct {
	mu     sync.Mutex
	report report
	times  []time.Duration // the first maxTimes, for the median
}

// maxTimes keeps the samples from being taken for a leak.
const maxTimes = 10_000

func (w *stopwatch) record(took time.Duration, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := &w.report
	if r.Slowest = max(r.Slowest, took); len(w.times) < maxTimes {
		w.times = append(w.times, took)
	}
	if err == nil {
		return
	} else if r.FirstError == "" {
		r.FirstError = err.Error()
	}
	if errors.Is(err, transport.ErrMayHaveArrived) {
		r.Unknown++
	} else {
		r.Undelivered++
	}
}

func (w *stopwatch) take() report {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := w.report
	if slices.Sort(w.times); len(w.times) > 0 {
		r.Median = w.times[len(w.times)/2]
	}
	w.report, w.times = report{}, nil
	return r
}
