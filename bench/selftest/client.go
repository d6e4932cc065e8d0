package selftest

import (
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// pauseAfterError keeps a unit from spinning against a server that has gone.
const pauseAfterError = 100 * time.Millisecond

// A clientTest is a test that a member runs for its console.
type clientTest struct {
	member      *Member
	load        *Load
	loop        uint32
	stopOnError bool
	units       []*unit
	finished    sync.WaitGroup

	mu                sync.Mutex
	running           int
	stopping, aborted bool
}

// A unit keeps one RPC under way.
type unit struct {
	test   *clientTest
	server wire.NID
	caller *Caller
	left   uint32
	age    time.Duration // of its RPC; negative without one
}

func newClientTest(m *Member, load *Load, servers []wire.ProcessID, request *srpc.Message) *clientTest {
	t := &clientTest{member: m, load: load, loop: request.Loop, stopOnError: request.StopOnError}
	for range request.Concurrency {
		for _, server := range servers {
			u := &unit{test: t, server: server.NID, age: -1}
			u.caller = load.NewCaller(transport.Request{Target: server}, u.done)
			t.units = append(t.units, u)
		}
	}
	return t
}

func (t *clientTest) run() {
	t.mu.Lock()
	t.stopping, t.aborted, t.running = false, false, len(t.units)
	t.finished.Add(t.running)
	for _, u := range t.units {
		u.left = t.loop
	}
	t.mu.Unlock()
	for _, u := range t.units {
		u.next()
	}
}

func (u *unit) next() {
	t := u.test
	t.mu.Lock()
	if t.stopping || u.left == 0 {
		u.age = -1
		t.running--
		t.mu.Unlock()
		t.finished.Done()
		return
	}
	if u.age = 0; u.left != forever {
		u.left--
	}
	t.mu.Unlock()
	t.member.counts.sent.Add(1)
	u.caller.Start()
}

func (u *unit) done(err error) {
	if err == nil {
		u.next()
		return
	}
	t := u.test
	t.mu.Lock()
	aborted := t.aborted
	t.stopping = t.stopping || t.stopOnError
	t.mu.Unlock()
	if aborted {
		u.next()
		return
	}
	if t.load.work.Kind == Ping {
		t.member.counts.pingErrors.Add(1)
	} else {
		t.member.counts.brwErrors.Add(1)
	}
	t.member.log.Warn("a selftest RPC failed", "server", u.server, "cause", err)
	time.AfterFunc(pauseAfterError, u.next)
}

func (t *clientTest) runningUnits() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.running
}

func (t *clientTest) stop(abort bool) {
	t.mu.Lock()
	t.stopping, t.aborted = true, t.aborted || abort
	t.mu.Unlock()
	if abort {
		for _, u := range t.units {
			u.caller.Cancel()
		}
	}
}

// expire is called once a second.
func (t *clientTest) expire() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, u := range t.units {
		if u.age < 0 {
			continue
		}
		if u.age += time.Second; u.age > rpcTimeout {
			u.age = 0
			t.member.counts.expired.Add(1)
			u.caller.call.cancel(transport.ErrTimeout)
		}
	}
}

// close frees a test that has been aborted.
func (t *clientTest) close() {
	idle := make(chan struct{})
	go func() {
		t.finished.Wait()
		close(idle)
	}()
	for {
		select {
		case <-idle:
			_ = t.load.Close() // no RPC is left to hold it
			return
		case <-time.After(pauseAfterError): // an RPC may have started just behind the abort
			t.stop(true)
		}
	}
}
