package tcp_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

// patience bounds every wait for something that must happen.
const patience = 60 * time.Second

// loopbackNID returns a NID that no other test is likely to have.
func loopbackNID() wire.NID {
	return wire.MustParseNID(fmt.Sprintf("127.%d.%d.%d@tcp", 1+rand.N(250), rand.N(256), 1+rand.N(250)))
}

// A node is an NI with a handler that takes every message and passes on what it is told.
type node struct {
	lnd.NI
	t      testing.TB
	driver *tcp.Driver
	id     wire.ProcessID
	lastID atomic.Uint64

	// With hold set, headers go unanswered to held.
	hold     atomic.Bool
	held     chan lnd.Rx
	messages chan *message
	sent     chan lnd.Result
	paths    chan pathChange
	links    chan bool
	pending  sync.Map // of *message, by id
}

type message struct {
	wire.Header
	from   wire.ProcessID
	data   []byte
	result lnd.Result
}

type pathChange struct {
	state lnd.PathState
	lnd.Result
}

func server(nid wire.NID) lnd.Config { return lnd.Config{NID: nid, PID: wire.LustrePID, Listen: true} }

func client(nid wire.NID) lnd.Config {
	return lnd.Config{NID: nid, PID: wire.UserFlag | wire.PID(1<<16+rand.N(1<<24))}
}

func newNode(t testing.TB, d *tcp.Driver, c lnd.Config) *node {
	const depth = 1024
	return &node{
		t: t, driver: d, id: wire.ProcessID{NID: c.NID, PID: c.PID},
		held: make(chan lnd.Rx, 8), messages: make(chan *message, depth), sent: make(chan lnd.Result, depth),
		paths: make(chan pathChange, 64), links: make(chan bool, 8),
	}
}

func tryOpen(t testing.TB, d *tcp.Driver, c lnd.Config) (*node, error) {
	n := newNode(t, d, c)
	var err error
	if n.NI, err = d.Open(t.Context(), c, n); err == nil {
		t.Cleanup(func() { n.Close() })
	}
	return n, err
}

func open(t testing.TB, d *tcp.Driver, c lnd.Config) *node {
	t.Helper()
	n, err := tryOpen(t, d, c)
	if err != nil {
		t.Fatal(err)
	}
	return n
}

func (n *node) Arrived(rx lnd.Rx) {
	if n.hold.Load() {
		n.held <- rx
	} else {
		n.accept(rx)
	}
}

func (n *node) accept(rx lnd.Rx) uint64 {
	m := &message{Header: *rx.Header(), from: rx.From(), data: make([]byte, rx.Header().PayloadLength)}
	id := n.lastID.Add(1)
	n.pending.Store(id, m)
	rx.Accept(id, lnd.Bytes(m.data))
	return id
}

func (n *node) Received(id uint64, r lnd.Result) {
	value, _ := n.pending.LoadAndDelete(id)
	m := value.(*message)
	m.result = r
	n.messages <- m
}

func (n *node) Sent(_ *lnd.Tx, r lnd.Result) { n.sent <- r }
func (n *node) LinkChanged(up bool)          { n.links <- up }

func (n *node) PathChanged(_ wire.ProcessID, state lnd.PathState, r lnd.Result) {
	n.paths <- pathChange{state, r}
}

func next[T any](t testing.TB, c <-chan T, what string) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		t.Fatalf("still waiting for %s", what)
		panic("unreachable")
	}
}

func put(from, to wire.ProcessID, size int) wire.Header {
	return wire.Header{
		Type: wire.Put, Src: from.NID, SrcPID: from.PID, Dst: to.NID, DstPID: to.PID,
		Handle: wire.NoHandle(), Portal: 7, MatchBits: 42, PayloadLength: uint32(size),
	}
}

func pattern(size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(i + i>>8)
	}
	return b
}

// start sends a PUT of pattern(size).
func (n *node) start(to wire.ProcessID, size int) *lnd.Tx {
	tx := &lnd.Tx{ID: n.lastID.Add(1), Peer: to, Header: put(n.id, to, size), Payload: lnd.Bytes(pattern(size))}
	n.Send(tx)
	return tx
}

func (n *node) result() lnd.Result {
	n.t.Helper()
	return next(n.t, n.sent, "a send to end")
}

func (n *node) wantSent() {
	n.t.Helper()
	if r := n.result(); r.Status != lnd.OK {
		n.t.Fatalf("the send ended with %s: %v", r.Status, r.Err)
	}
}

// wantFailure checks the next send's end, and that its error can serve as a diagnosis.
func (n *node) wantFailure(status lnd.Status, stage lnd.Stage, causes ...error) error {
	n.t.Helper()
	r := n.result()
	e, _ := errors.AsType[*lnd.Error](r.Err)
	if r.Status != status || e == nil || e.Stage != stage || r.MayHaveArrived || strings.ContainsAny(e.Error(), "\n%") {
		n.t.Fatalf("the send ended with %+v, want %s at %s", r, status, stage)
	}
	for _, cause := range causes {
		if !errors.Is(e, cause) {
			n.t.Fatalf("%q is not %q", e, cause)
		}
	}
	n.t.Log(e)
	return e
}

// wantMessage checks that the next message came whole, and holds pattern(size).
func (n *node) wantMessage(size int) *message {
	n.t.Helper()
	m := next(n.t, n.messages, "a message")
	if m.result.Status != lnd.OK || string(m.data) != string(pattern(size)) {
		n.t.Fatalf("received %d bytes, want %d of the pattern: %+v", len(m.data), size, m.result)
	}
	return m
}

// reach sends one message to peer and sees it arrive.
func (n *node) reach(peer *node, size int) *message {
	n.t.Helper()
	n.start(peer.id, size)
	n.wantSent()
	return peer.wantMessage(size)
}

func (n *node) wantPath(state lnd.PathState) lnd.Result {
	n.t.Helper()
	for {
		// A starved machine can make any path silent for a moment.
		if p := next(n.t, n.paths, "a path report"); p.state == state {
			return p.Result
		} else if p.state == lnd.Lost {
			n.t.Fatalf("the path was lost: %v", p.Err)
		}
	}
}

func (n *node) counter(name string) uint64 { return n.NI.(lnd.Counting).Counters()[name] }

func (n *node) awaitCounter(name string, want uint64) {
	n.t.Helper()
	testproc.Eventually(n.t, func() error {
		if got := n.counter(name); got != want {
			return fmt.Errorf("%s is %d, want %d", name, got, want)
		}
		return nil
	})
}
