package probe

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

var errNothingPassed = errors.New("none got through")

// stream keeps depth RPCs under way until count have finished, if that is not zero, or for
// length after the first depth have. It returns the bytes a second in that time, which leaves
// out the filling and the draining of the pipe.
func (t *test) stream(ctx context.Context, work selftest.Work, depth, count int, length time.Duration) (rate float64, err error) {
	load, err := selftest.NewLoad(t.node, work)
	if err != nil {
		return 0, err
	}
	defer load.Close()
	type completion struct {
		caller int
		err    error
		at     time.Time
	}
	completions, callers := make(chan completion, depth), make([]*selftest.Caller, depth)
	path := transport.Request{Target: wire.ProcessID{NID: t.Remote}, Source: t.Local, OnlyTarget: true, Via: t.Gateway}
	started := time.Now()
	for i := range callers {
		callers[i] = load.NewCaller(path, func(err error) { completions <- completion{i, err, time.Now()} })
		callers[i].Start()
	}
	silence := time.NewTimer(t.Timeout)
	defer silence.Stop()
	var began, end time.Time
	var cause error
	finished, inTime, givenUp := 0, 0, false
	for underWay := depth; underWay > 0; {
		select {
		case <-silence.C:
			givenUp, t.Abandoned = true, true
			for _, caller := range callers {
				caller.Cancel()
			}
			continue
		case c := <-completions:
			if c.err != nil { // its caller rests, since a failure may come at once, and again
				underWay, t.Abandoned = underWay-1, true
				if !givenUp {
					cause = c.err
				}
				continue
			}
			silence.Reset(t.Timeout)
			if finished++; finished == depth {
				began, end = c.at, c.at.Add(length)
			} else if !c.at.After(end) {
				inTime++
			}
			if finished == count && c.at.Before(end) {
				end = c.at
			}
			if givenUp || finished >= depth && !c.at.Before(end) || ctx.Err() != nil {
				underWay--
			} else {
				callers[c.caller].Start()
			}
		}
	}
	if inTime > 0 {
		return float64(inTime*work.Size) / max(end.Sub(began), time.Microsecond).Seconds(), nil
	} else if finished > 0 { // the path is too slow for the time given
		return float64(finished*work.Size) / max(time.Since(started), time.Microsecond).Seconds(), nil
	}
	if cause == nil {
		cause = fmt.Errorf("no answer for %v", t.Timeout)
	}
	return 0, fmt.Errorf("of RPCs with %s, %w: %v", units.Size(int64(work.Size)), errNothingPassed, cause) //nolint:errorlint // Run would keep only a wrapped cause
}
