package survey

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/probe"
	"github.com/lnetgo/lnetgo/internal/blame"
	"github.com/lnetgo/lnetgo/internal/parallel"
	"github.com/lnetgo/lnetgo/wire"
)

// A kernel keeps the bulk of each test, up to 8 MiB, until its session ends.
const testsPerSession = 32

// renewKernels gives a new session to each kernel that holds too many tests. That is safe
// only between rounds.
func (c *console) renewKernels(ctx context.Context) {
	parallel.Each(c.members, atOnce, func(_ int, m *member) {
		if m.testsRun >= testsPerSession && !m.lost {
			err := m.session.Close()
			if m.testsRun = 0; err == nil {
				err = c.claim(context.WithoutCancel(ctx), m)
			}
			if err != nil {
				c.lose(m, err)
			}
		}
	})
}

var errStuck = errors.New("no RPC finished")

// runOnKernel does what probe.Run does, with the kernel's own selftest client. It gives a
// mean for the latency, and no loss.
func (m *member) runOnKernel(ctx context.Context, job probe.Job) (result probe.Result, err error) {
	m.testsRun++
	step := func(failure blame.Symptom, work selftest.Work, depth int, length time.Duration) (rate float64) {
		if err == nil && result.Failure == 0 {
			if rate, err = m.stream(ctx, job, work, depth, length); errors.Is(err, errStuck) {
				result.Failure, result.Error, result.Abandoned, err = failure, err.Error(), true, nil
			}
		}
		return rate
	}
	if rate := step(blame.Down, selftest.Work{}, 1, probe.LightTime/2); rate > 0 {
		result.Latency = time.Duration(float64(time.Second) / rate)
	}
	work := selftest.Work{Kind: selftest.Write, Size: probe.LightSize}
	rate := step(blame.LargeLost, work, probe.LightDepth, probe.LightTime/2)
	if job.Load > 0 {
		result.Rate = probe.FullLoad(rate*probe.LightSize, func(size int) float64 {
			work.Size = size
			return float64(size) * step(blame.LargeLost, work, probe.LoadDepth, job.Load)
		})
	}
	return result, err
}

// stream has a kernel make RPCs for a time after the first depth have finished, and returns how
// many that was a second.
func (m *member) stream(ctx context.Context, job probe.Job, work selftest.Work, depth int, length time.Duration) (rate float64, err error) {
	self, patient := []wire.NID{m.NID}, context.WithoutCancel(ctx)
	// A kernel counts an RPC when it is sent, and sends the next when that has finished.
	read := func() (sent uint32, at time.Duration, err error) {
		all, err := m.session.Counters(ctx, self)
		return all[m.NID].RPCsSent - all[m.NID].Errors, all[m.NID].Running, err
	}
	idle, _, err := read()
	if err == nil {
		err = m.session.Add(ctx, selftest.Test{Work: work, Clients: self, Servers: []wire.NID{job.Remote}, Concurrency: depth, Served: true})
	}
	if err != nil {
		return 0, err
	}
	defer func() {
		if errors.Is(err, errStuck) {
			_ = m.session.Abort(patient) // the session remembers a failure, and Close reports it
		} else {
			err = errors.Join(err, m.session.Stop(patient))
		}
	}()
	if err := m.session.Run(ctx); err != nil {
		return 0, err
	}
	var first uint32
	var began time.Duration
	for deadline := time.Now().Add(job.Timeout); ; time.Sleep(20 * time.Millisecond) {
		if first, began, err = read(); err != nil {
			return 0, err
		}
		finished, late := int(int32(first-idle))-depth, time.Now().After(deadline)
		if finished >= depth || late && finished > 0 {
			break
		} else if late {
			return 0, fmt.Errorf("%w in %v", errStuck, job.Timeout)
		}
	}
	select {
	case <-ctx.Done():
	case <-time.After(length):
	}
	last, ended, err := read()
	return float64(max(int32(last-first), 1)) / max(ended-began, time.Millisecond).Seconds(), err
}
