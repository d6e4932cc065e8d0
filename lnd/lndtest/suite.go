package lndtest

import (
	"bytes"
	"context"
	"fmt"
	"runtime/pprof"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// Backend describes the backend that Run tests.
type Backend struct {
	// NewDriver is called once for each subtest, which opens all its NIs on the
	// driver and closes them. What else the driver holds, it frees in t.Cleanup.
	NewDriver func(t *testing.T) lnd.Driver
	// NIDs are three or more addresses on one net that reach each other. The suite
	// opens and dials no others.
	NIDs []wire.NID

	// SharesNIDs says that NIs with different PIDs may be open at one NID.
	SharesNIDs bool
	// SurvivesGoexit says that every transfer ends and Close returns even if a
	// callback ends its goroutine, as t.Fatal in a handler does.
	SurvivesGoexit bool
	// ReportsOpened says that the backend heeds Config.ReportOpened. Without that, a node
	// reports no connections.
	ReportsOpened bool
	// Allocates waives the rule that a steady flow of messages allocates nothing,
	// for a backend that runs on a simulated device.
	Allocates bool
	// SetLink, if not nil, takes the link of a NID down or brings it up.
	SetLink func(t *testing.T, nid wire.NID, up bool)
	// SetCut, if not nil, silently drops all traffic of a NID, or stops doing so.
	SetCut func(t *testing.T, nid wire.NID, cut bool)
}

// patience bounds every wait. It is long for the sake of emulated machines.
const patience = 60 * time.Second

// Run tests a backend against the contract in package lnd, in subtests that run
// one after another and take a few seconds in all. A failure names the rule that
// was broken. Every subtest also checks the rules that always hold: one
// completion for each transfer, buffers left alone afterwards, the order of
// epochs, no callback from inside a call or after Close, and no goroutine left.
func Run(t *testing.T, b Backend) {
	t.Helper()
	if b.NewDriver == nil || len(b.NIDs) < 3 {
		t.Fatal("lndtest: Backend needs NewDriver and at least three NIDs")
	}
	for _, test := range []struct {
		name    string
		run     func(*lab)
		omitted bool
	}{
		{name: "Info", run: testInfo},
		{name: "MessageTypes", run: testMessageTypes},
		{name: "Sizes", run: testSizes},
		{name: "Forwarded", run: testForwarded},
		{name: "ScatterGather", run: testScatterGather},
		{name: "Truncation", run: testTruncation},
		{name: "Drop", run: testDrop},
		{name: "LateAnswer", run: testLateAnswer},
		{name: "DirectGet", run: testDirectGet},
		{name: "NoMatch", run: testNoMatch},
		{name: "RegisteredMemory", run: testRegisteredMemory},
		{name: "BothEndsAtOnce", run: testBothEndsAtOnce},
		{name: "ManySenders", run: testManySenders},
		{name: "CallsFromCallbacks", run: testCallsFromCallbacks},
		{name: "Goexit", run: testGoexit, omitted: !b.SurvivesGoexit},
		{name: "Client", run: testClient},
		{name: "SharedNID", run: testSharedNID, omitted: !b.SharesNIDs},
		{name: "NobodyListening", run: testNobodyListening},
		{name: "Allow", run: testAllow},
		{name: "Restart", run: testRestart},
		{name: "Nudge", run: testNudge},
		{name: "Disconnect", run: testDisconnect},
		{name: "Opened", run: testOpened, omitted: !b.ReportsOpened},
		{name: "PausedReader", run: testPausedReader},
		{name: "Timeout", run: testTimeout},
		{name: "Link", run: testLink, omitted: b.SetLink == nil},
		{name: "Silence", run: testSilence, omitted: b.SetCut == nil},
		{name: "AbortSend", run: testAbortSend},
		{name: "AbortDirectGet", run: testAbortDirectGet},
		{name: "AbortReceive", run: testAbortReceive},
		{name: "CloseDelivers", run: testCloseDelivers},
		{name: "CloseCancels", run: testCloseCancels},
		{name: "CloseUnderTraffic", run: testCloseUnderTraffic},
		{name: "AfterClose", run: testAfterClose},
		{name: "Allocations", run: testAllocations},
	} {
		if !test.omitted {
			t.Run(test.name, func(t *testing.T) { runInLab(t, b, test.run) })
		}
	}
}

// A lab is one subtest: a driver, and the nodes opened on it.
type lab struct {
	Backend
	t      *testing.T
	driver lnd.Driver
	lastID atomic.Uint64

	// mu guards the records of every node.
	mu       sync.Mutex
	changed  chan struct{}
	nodes    []*node
	finished bool
}

var labNumber atomic.Uint64

func runInLab(t *testing.T, b Backend, test func(*lab)) {
	l := &lab{Backend: b, t: t, changed: make(chan struct{}, 1)}
	// Goroutines inherit labels, which tells the backend's from other tests'.
	label := fmt.Sprintf("lndtest-%d-", labNumber.Add(1))
	t.Cleanup(func() {
		l.checkGoroutines(label)
		l.locked(func() { l.finished = true })
	})
	l.driver = b.NewDriver(t)
	pprof.Do(context.Background(), pprof.Labels("lab", label), func(context.Context) {
		defer l.closeAndAudit()
		test(l)
	})
}

func (l *lab) checkGoroutines(label string) {
	if l.t.Failed() {
		return
	}
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; ; pause = min(2*pause, time.Second) {
		var left []string
		for stack := range strings.SplitSeq(goroutines(), "\n\n") {
			if strings.Contains(stack, label) {
				left = append(left, stack)
			}
		}
		if len(left) == 0 {
			return
		}
		if time.Now().After(deadline) {
			l.t.Errorf("broken rule: Close releases everything: goroutines remain:\n%s", strings.Join(left, "\n\n"))
			return
		}
		time.Sleep(pause)
	}
}

func goroutines() string {
	var profile bytes.Buffer
	_ = pprof.Lookup("goroutine").WriteTo(&profile, 1) // a bytes.Buffer does not fail
	return profile.String()
}

// locked runs f on the records, and wakes await.
func (l *lab) locked(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f()
	select {
	case l.changed <- struct{}{}:
	default:
	}
}

// broken reports a broken rule, from any goroutine that holds l.mu.
func (l *lab) broken(rule, format string, args ...any) {
	if !l.finished {
		l.t.Helper()
		l.t.Errorf("broken rule: %s: %s", rule, fmt.Sprintf(format, args...))
	}
}

// require ends the subtest unless ok.
func (l *lab) require(ok bool, rule, format string, args ...any) {
	if !ok {
		l.t.Helper()
		l.t.Fatalf("broken rule: %s: %s", rule, fmt.Sprintf(format, args...))
	}
}

// within reports whether done, which runs under l.mu, comes true in time. Only
// the subtest's own goroutine waits.
func (l *lab) within(limit time.Duration, done func() bool) bool {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	for {
		l.mu.Lock()
		ok := done()
		l.mu.Unlock()
		if ok {
			return true
		}
		select {
		case <-l.changed:
		case <-timer.C:
			return false
		}
	}
}

func (l *lab) await(rule string, done func() bool) {
	l.t.Helper()
	if !l.within(patience, done) {
		l.t.Fatalf("broken rule: %s: still waiting after %v\n%s", rule, patience, goroutines())
	}
}
