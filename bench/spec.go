package bench

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/wire"
)

// Op is what each message does.
type Op string

// The operations. In selftest's words a Put is a write, and a Get a read.
const (
	Put  Op = "put"  // data moves from the client to the target
	Get  Op = "get"  // data moves from the target to the client
	Ping Op = "ping" // no data; any LNet node answers it
)

// Direction says in words which way the data goes.
func (op Op) Direction() string {
	switch op {
	case Put:
		return "client to target"
	case Get:
		return "target to client"
	}
	return "no data"
}

// MaxDepth is the most messages that may be under way at once, in all.
const MaxDepth = 1 << 16

// ErrSpec marks a Spec that cannot work. Nothing has been sent.
var ErrSpec = errors.New("cannot run this benchmark")

// Spec describes one measurement. Defaults stand in brackets.
type Spec struct {
	Targets []wire.NID
	Op      Op // [Put]
	// Size is the payload of a message, up to wire.MTU. A Ping has none.
	Size int
	// Depth is how many messages each worker keeps under way to each target [1].
	Depth int
	// Duplex runs Put and Get at once, each at that depth.
	Duplex bool

	// The measurement ends after Time or, if it is set, after Count messages [1 s].
	Time  time.Duration
	Count int64
	// Warmup is a run before it that is not counted.
	Warmup time.Duration
	// Rate, if not zero, is how many messages to offer a second, in all. Latency
	// then runs from when each was due, so that a stall cannot hide.
	Rate float64
	// Timeout gives a target up after so long without an answer [5 s].
	Timeout time.Duration

	// Verify checks every byte.
	Verify bool
	// Selftest uses the targets' lnet_selftest service in place of Serve.
	Selftest bool
	// OneRail keeps to each target's own NID, although its node has others.
	OneRail bool
	// Source fixes the local NID.
	Source wire.NID

	// Progress is called once a second.
	Progress func(Sample)
	// Ports reads the running totals of the RDMA ports in use.
	Ports func() []Port
}

func (s Spec) withDefaults() Spec {
	s.Op, s.Depth, s.Timeout = cmp.Or(s.Op, Put), cmp.Or(s.Depth, 1), cmp.Or(s.Timeout, 5*time.Second)
	if s.Count == 0 {
		s.Time = cmp.Or(s.Time, time.Second)
	}
	if s.Op == Ping {
		s.Size = 0
	}
	return s
}

func (s *Spec) ops() []Op {
	if s.Duplex {
		return []Op{Put, Get}
	}
	return []Op{s.Op}
}

const (
	// maxBytesUnderWay is what a node takes by default: Limits.OperationBytes.
	maxBytesUnderWay = 16 << 30
	// maxVerifiedBytes bounds the sinks of verified GETs, which need one a message.
	maxVerifiedBytes = 4 << 30
)

// Validate reports why s cannot be run by that many workers, wrapping ErrSpec.
func (s Spec) Validate(workers int) error {
	s = s.withDefaults()
	if err := s.check(workers); err != nil {
		return fmt.Errorf("%w: %w", ErrSpec, err)
	}
	return nil
}

func (s *Spec) check(workers int) error {
	streams := workers * len(s.Targets) * len(s.ops())
	switch {
	case s.Op != Put && s.Op != Get && s.Op != Ping:
		return fmt.Errorf("the operation is %q, not put, get or ping", s.Op)
	case streams < 1:
		return errors.New("it needs a target and a worker")
	case s.Size < 0 || s.Size > wire.MTU:
		return fmt.Errorf("a size of %d bytes is not from 0 to the LNet MTU of 1 MiB", s.Size)
	case s.Depth < 1 || s.Depth > MaxDepth/streams:
		return fmt.Errorf("a depth of %d is not from 1 to %d: all workers and targets together may have %d messages under way", s.Depth, MaxDepth/streams, MaxDepth)
	case int64(streams*s.Depth)*int64(s.Size) > maxBytesUnderWay:
		return errors.New("that many messages of that size come to over 16 GiB at once; lower the depth")
	case s.Time > 0 && s.Time < time.Millisecond:
		return fmt.Errorf("%v is too short to measure; give at least 1ms, or a count", s.Time)
	case s.Time < 0 || s.Warmup < 0 || s.Timeout < 0 || s.Count < 0:
		return errors.New("a time or count is negative")
	case s.Time > 0 && s.Count > 0:
		return errors.New("give a time or a count, not both")
	case !(s.Rate == 0 || s.Rate >= 0.001) || math.IsInf(s.Rate, 0):
		return fmt.Errorf("a rate of %v messages a second cannot be offered", s.Rate)
	case s.Selftest && s.Depth*streams/len(s.Targets) > selftest.MaxConcurrency: // a kernel holds the rest in memory
		return fmt.Errorf("like lst, keep at most %d RPCs under way to a selftest node; lower the depth or the workers", selftest.MaxConcurrency)
	case s.Op == Ping && (s.Duplex || s.Verify):
		return errors.New("a ping has no data to verify or to send both ways")
	case s.Verify && slices.Contains(s.ops(), Get) && int64(streams*s.Depth)*int64(s.Size) > maxVerifiedBytes:
		return errors.New("verifying that many GETs at once needs over 4 GiB; lower the depth")
	}
	for _, target := range s.Targets {
		if !target.IsValid() || target.IsAny() {
			return fmt.Errorf("%q cannot be a target", target)
		}
	}
	if s.Selftest {
		return s.selftestWork(s.Op).Validate()
	}
	return nil
}

func (s *Spec) selftestWork(op Op) selftest.Work {
	work := selftest.Work{Size: s.Size}
	switch op {
	case Put:
		work.Kind = selftest.Write
	case Get:
		work.Kind = selftest.Read
	}
	if s.Verify {
		work.Check = selftest.CheckFull
	}
	return work
}
