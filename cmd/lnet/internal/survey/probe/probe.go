// Package probe runs one test of a survey between two rails, and lets a console have that
// done on a member. The far end only needs a selftest service, and so may be a kernel.
package probe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/retransmit"
	"github.com/lnetgo/lnetgo/internal/blame"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A test has three steps: pings, a light load, and a full load.
const (
	// On a busy host most round trips are long, and only the shortest of many is the link's.
	pings    = 20
	pingTime = 200 * time.Millisecond

	// The light load's messages are larger than any Ethernet frame, and too few at once to
	// overflow a switch's queue, so that what it loses is the link's fault.
	LightSize, LightDepth = 16 << 10, 4
	lightCount            = 400
	LightTime             = 400 * time.Millisecond

	LoadDepth = 8

	// Overhead is about how long a test takes apart from its full load.
	Overhead = LightTime + 300*time.Millisecond
	// MaxTime bounds a Job's Load and its Timeout.
	MaxTime = 10 * time.Minute
)

// loadSize returns the size of the full load's messages, for a path that carries that rate.
// A slow path gets small ones, so that many finish and few are left over.
func loadSize(rate float64) int {
	switch {
	case rate < 2<<20:
		return LightSize
	case rate < 40<<20:
		return 128 << 10
	}
	return wire.MTU
}

// maxLoads is how many sizes loadSize has.
const maxLoads = 3

// FullLoad returns the bandwidth that measure finds with messages of a size that suits the path.
// A long round trip or a passing stall holds the light load back, so it measures again if the
// path turns out to be fit for larger ones.
func FullLoad(lightRate float64, measure func(size int) float64) (rate float64) {
	for size, next := 0, loadSize(lightRate); next > size; next = loadSize(rate) {
		size = next
		rate = measure(size)
	}
	return rate
}

// Job is a test, from the side that runs it.
type Job struct {
	Local  wire.NID `json:"local"`
	Remote wire.NID `json:"remote"`
	// Gateway is set for a routed test.
	Gateway wire.NID `json:"gateway,omitzero"`
	// Pull makes the data come from Remote. Its loss is then not measured.
	Pull bool `json:"pull,omitempty"`
	// Load is the length of the full load, or zero for none. A step fails after Timeout
	// without an answer.
	Load    time.Duration `json:"load"`
	Timeout time.Duration `json:"timeout"`
}

// Result is what a Job came to.
type Result struct {
	blame.Outcome
	// Abandoned says that RPCs were given up, on which Remote may still be at work.
	Abandoned bool `json:"abandoned,omitempty"`
}

// Skipped is the result of a test that could not be run.
func Skipped(err error) Result {
	return Result{Outcome: blame.Outcome{Skipped: true, Error: err.Error()}}
}

// Run runs a job. Once ctx ends it starts no RPC, and returns when those under way have finished.
func Run(ctx context.Context, node *transport.Node, job Job) Result {
	watching, stop := context.WithCancel(ctx)
	defer stop()
	t, w := test{node: node, Job: job}, startWatch(watching)
	before := w.read()
	err := t.run(ctx)
	if t.Stalls = w.read().StallsSince(before); ctx.Err() != nil {
		t.Outcome, err = blame.Outcome{}, ctx.Err()
	}
	if err != nil {
		if staged, ok := errors.AsType[*lnd.Error](err); ok { // the finding has a cure of its own
			err = &lnd.Error{Stage: staged.Stage, Err: staged.Err}
		} else if known, ok := errors.AsType[*transport.Error](err); ok {
			err = errors.New(known.Reason())
		}
		const maxError = 200 // an answer must fit one packet, in case large ones are lost
		t.Skipped, t.Error = t.Failure == 0, fmt.Sprintf("%.*s", maxError, err)
	}
	return t.Result
}

type test struct {
	node *transport.Node
	Job
	Result
}

func (t *test) run(ctx context.Context) error {
	if err := t.ping(ctx); err != nil {
		t.Failure = blame.Down
		return err
	}
	for _, route := range t.node.Routes() {
		if route.Gateway == t.Gateway && route.Net == t.Remote.Net() && route.Down != nil { // the RPCs would take another
			return fmt.Errorf("pings pass, but the route counts as down: %w", route.Down)
		}
	}
	// The first RPC waits for discovery, which must not count against large messages.
	if _, err := t.stream(ctx, selftest.Work{}, 1, 1, t.Timeout); err != nil {
		return fmt.Errorf("it answers pings, but no selftest RPC: %w", err)
	}
	work := selftest.Work{Kind: selftest.Write, Size: LightSize}
	if t.Pull {
		work.Kind = selftest.Read
	}
	rate, err := t.light(ctx, work)
	if err == nil && t.Load > 0 {
		t.Rate = FullLoad(rate, func(size int) float64 {
			work.Size = size
			rate, err = t.stream(ctx, work, LoadDepth, 0, t.Load)
			return rate
		})
	}
	if errors.Is(err, errNothingPassed) {
		if t.Lossy() { // then that is the cause
			return nil
		}
		t.Failure = blame.LargeLost
	}
	return err
}

func (t *test) ping(ctx context.Context) error {
	path := rails.Path{Local: t.Local, Target: wire.ProcessID{NID: t.Remote}, Gateway: t.Gateway}
	for i, began := 0, time.Now(); i < pings && (i < 2 || time.Since(began) < pingTime); i++ {
		answer, err := path.Measure(ctx, t.node, t.Timeout, nil)
		if err != nil && i == 0 {
			return err
		} else if err != nil {
			break
		}
		t.Latency = min(cmp.Or(t.Latency, answer.RoundTrip), answer.RoundTrip)
	}
	return nil
}

// light runs the light load, and a second time if the first lost anything.
func (t *test) light(ctx context.Context, work selftest.Work) (rate float64, err error) {
	if t.Pull {
		return t.stream(ctx, work, LightDepth, lightCount, LightTime)
	}
	meter := retransmit.Start(t.node, t.Local, cmp.Or(t.Gateway, t.Remote))
	if rate, err = t.stream(ctx, work, LightDepth, lightCount, LightTime); err != nil {
		return 0, err
	}
	counts := meter.Counts()
	if counts.Lost > 0 {
		_, err = t.stream(ctx, work, LightDepth, lightCount, LightTime)
		counts = meter.Counts()
	}
	t.Packets, t.Lost = counts.Packets, counts.Lost
	return rate, err
}
