package soak

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/signal"
	"runtime"
	"runtime/pprof"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// roleVariable turns the test binary into a member of the site.
const roleVariable = "LNETGO_SOAK_ROLE"

func TestMain(m *testing.M) {
	if text := os.Getenv(roleVariable); text != "" {
		var r role
		check(json.Unmarshal([]byte(text), &r))
		if r.Sick != nil {
			r.Sick.live()
		} else {
			live(r)
		}
		return
	}
	os.Exit(m.Run())
}

// A role is what one member does.
type role struct {
	NIDs, Targets   []wire.NID
	Routes          []transport.Route
	Client, Forward bool
	// Kernels are pinged. With Selftest they are also loaded.
	Kernels  []wire.NID
	Selftest bool
	// Bench answers benchmarks, as `lnet serve` does.
	Bench bool
	// Crowd is how many peers may connect at once. The runtime never frees what it
	// made for their goroutines.
	Crowd int
	// Sick, if set, runs in place of a node.
	Sick *sickRole
	// Pause is the mean time between a lane's operations, and Timeout their bound.
	// A zero Timeout leaves every setting at its default.
	Pause, Timeout time.Duration
}

// The orders that a member takes. It answers each with a line that has a word and
// the number of the order.
const (
	orderProve  = syscall.SIGUSR1  // succeed with every target
	orderRest   = syscall.SIGUSR2  // end the load
	orderSettle = syscall.SIGHUP   // now alone, come back to the levels of the start
	orderEnd    = syscall.SIGTERM  // close the node, whatever it is doing
	orderReport = syscall.SIGWINCH // report the waits since the last report
	orderToggle = syscall.SIGALRM  // remove the first NI, or add it again
)

// patience is how many seconds a member waits for what must happen.
const patience = 120

const lanesPerTarget = 2

// A member is a process with one node.
type member struct {
	role
	node       *transport.Node
	ledger     ledger
	waits      stopwatch
	firstNI    transport.Interface
	removed    bool // firstNI is
	stopWorker func()

	lanes    []*lane
	endLoads []func()
	running  sync.WaitGroup
	resting  atomic.Bool

	succeeded, failed, bytes atomic.Int64
}

func fail(format string, args ...any) {
	fmt.Printf("FAULT: "+format+"\n", args...)
	_ = pprof.Lookup("goroutine").WriteTo(os.Stdout, 1)
	os.Exit(1)
}

func check(err error) {
	if err != nil {
		fail("%v", err)
	}
}

// await counts its own sleeps, so that time spent stopped or starved is not held
// against the node.
func await(condition func() error) {
	const naps = 10 // a second
	for i := 0; ; i++ {
		err := condition()
		if err == nil {
			return
		} else if i > patience*naps {
			fail("after %d s: %v", patience, err)
		}
		time.Sleep(time.Second / naps)
	}
}

func live(r role) {
	orders := make(chan os.Signal, 4)
	signal.Notify(orders, orderProve, orderRest, orderSettle, orderEnd, orderReport, orderToggle)
	m := &member{role: r, ledger: ledger{life: rand.Uint32()}}
	pattern()
	time.Sleep(time.Millisecond) // the first timer opens the runtime's own descriptors
	empty := m.measure()
	m.start()
	idle := m.measure()
	m.startLoad()
	fmt.Println("ready")
	for count := 1; ; count++ {
		switch <-orders {
		case orderProve:
			m.prove()
			fmt.Println("proved", count)
		case orderReport:
			r := m.waits.take()
			r.Descriptors = countDescriptors()
			text, err := json.Marshal(r)
			check(err)
			fmt.Println("report", count, string(text))
		case orderToggle:
			m.toggleFirstNI()
			fmt.Println("toggled", count)
		case orderRest:
			m.rest()
			fmt.Println("rested", count)
		case orderSettle:
			m.ledger.forget()
			await(m.holdsNothing)
			fmt.Printf("settled %d began with %v, and ends with %v\n", count, idle, m.returnTo(idle))
		case orderEnd:
			m.close()
			m.returnTo(empty)
			fmt.Println("ended", count)
			return
		}
	}
}

func (m *member) start() {
	c := transport.Config{
		Listen: !m.Client, Forward: m.Forward, Routes: m.Routes,
		TransactionTimeout: m.Timeout, LNDTimeout: m.Timeout, RouterCheckInterval: m.Timeout, RouterPingTimeout: m.Timeout,
		Limits: transport.Limits{PeerExpiry: 2 * m.Timeout, LazyTimeout: m.Timeout},
		Logger: slog.New(slog.NewTextHandler(os.Stderr, nil)),
	}
	overTCP, overRDMA := new(tcp.Driver), new(rdma.Driver)
	for _, nid := range m.NIDs {
		ni := transport.Interface{NID: nid, Driver: overTCP}
		if nid.Net().Type() == wire.O2IB {
			ni.Driver = overRDMA
		}
		c.Interfaces = append(c.Interfaces, ni)
	}
	var err error
	m.node, err = transport.New(context.Background(), c)
	check(err)
	m.firstNI = c.Interfaces[0]
	m.serve()
	m.stopWorker = m.serveThroughWorker()
	if m.Bench {
		_, err = bench.Serve(m.node)
		check(err)
	}
}

func (m *member) toggleFirstNI() {
	if m.removed = !m.removed; m.removed {
		check(m.node.RemoveInterface(context.Background(), m.firstNI.NID))
	} else {
		check(m.node.AddInterface(context.Background(), m.firstNI))
	}
}

func (m *member) startLoad() {
	for _, target := range m.Targets {
		for range lanesPerTarget {
			m.lanes = append(m.lanes, m.streamTo(target))
		}
	}
	for _, kernel := range m.Kernels {
		m.lanes = append(m.lanes, m.pingsTo(kernel))
		if m.Selftest {
			lanes, end := m.selftestsTo(kernel)
			m.lanes, m.endLoads = append(m.lanes, lanes...), append(m.endLoads, end)
		}
	}
	for _, l := range m.lanes {
		m.running.Go(func() { m.run(l) })
	}
	m.running.Go(m.watch)
}

// watch catches an operation that hangs, and tells the test how far the load is.
func (m *member) watch() {
	for !m.resting.Load() {
		time.Sleep(time.Second)
		for _, l := range m.lanes {
			if age := l.age.Add(1); age > patience/2+int64(m.Timeout.Seconds()) {
				fail("an operation towards %s has hung for %d s: %+v", l.target, age, m.node.Stats())
			}
		}
		fmt.Println("done", m.succeeded.Swap(0), m.failed.Swap(0), m.bytes.Swap(0))
	}
}

func (m *member) prove() {
	for _, l := range m.lanes {
		l.successes.Store(0)
	}
	await(func() error {
		for _, l := range m.lanes {
			if l.successes.Load() < 2 { // the first may have begun before the order
				var last error
				if p := l.trouble.Load(); p != nil {
					last = *p
				}
				return fmt.Errorf("nothing gets through to %s: %v\nroutes %+v", l.target, last, m.node.Routes())
			}
		}
		return nil
	})
}

func (m *member) rest() {
	m.resting.Store(true)
	within("the last operations", m.running.Wait)
	for _, end := range m.endLoads {
		end()
	}
	m.lanes, m.endLoads = nil, nil
}

func (m *member) close() {
	m.resting.Store(true)
	within("Close", func() { check(m.node.Close()) })
	m.stopWorker()
	m.rest()
	m.ledger.forget()
	m.node = nil
}

func within(what string, wait func()) {
	var ended atomic.Bool
	go func() { wait(); ended.Store(true) }()
	await(func() error {
		if !ended.Load() {
			return fmt.Errorf("still waiting for %s", what)
		}
		return nil
	})
}

func (m *member) holdsNothing() error {
	s := m.node.Stats()
	held := s.Messages + s.Operations + s.Receiving + s.Peers
	for _, pool := range s.RouterPools {
		held += pool.InUse
	}
	if held > 0 {
		return fmt.Errorf("the node still holds something: %+v\n%+v", s, m.node.Peers())
	}
	for _, ni := range m.node.Interfaces() {
		if ni.FreeCredits != ni.Credits || ni.Counters["connections"]+ni.Counters["handshakes"] > 0 {
			return fmt.Errorf("an interface still holds something: %+v", ni)
		}
	}
	return nil
}

// levels are what a process holds.
type levels struct{ descriptors, goroutines, heap, registered int }

// heapSlack covers the free lists, which keep the most that was needed at once.
const heapSlack, heapPerPeer = 1 << 20, 4 << 10

func (l levels) String() string {
	return fmt.Sprintf("%d descriptors, %d goroutines, %d KiB of heap, %d KiB registered", l.descriptors, l.goroutines, l.heap>>10, l.registered>>10)
}

func countDescriptors() int {
	open, err := os.ReadDir("/proc/self/fd")
	check(err)
	return len(open)
}

func (m *member) measure() levels {
	runtime.GC()
	runtime.GC() // a sync.Pool outlasts one
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	l := levels{descriptors: countDescriptors(), goroutines: runtime.NumGoroutine(), heap: int(memory.HeapAlloc)}
	if m.node != nil {
		for _, ni := range m.node.Interfaces() {
			l.registered += int(ni.Counters["registered_bytes"])
		}
	}
	return l
}

func (m *member) returnTo(start levels) (now levels) {
	await(func() error {
		now = m.measure()
		if now.descriptors > start.descriptors || now.goroutines > start.goroutines || now.heap > start.heap+heapSlack+m.Crowd*heapPerPeer || now.registered > start.registered {
			return fmt.Errorf("a leak: began with %v, and has %v", start, now)
		}
		return nil
	})
	return now
}
