package rdma

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbstest"
	"github.com/lnetgo/lnetgo/wire"
)

// patience bounds every wait. On the model it is fake time.
const patience = 150 * time.Second

// A rig is the network of one test: the model, or else this host's devices.
type rig struct {
	testing.TB
	fabric    *verbstest.Fabric // nil on real devices
	openStack func(netip.Addr) (verbs.Stack, error)
	modelled  bool // on model mlx5 adapters
	lastID    atomic.Uint64
}

// onModel runs a test on a new fabric, with a fake clock.
func onModel(t *testing.T, test func(*rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		fabric := verbstest.NewFabric(t)
		test(&rig{TB: t, fabric: fabric, openStack: fabric.Open})
	})
}

func subtest(t *testing.T, name string, test func(*rig)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { onModel(t, test) })
}

func (r *rig) host(nid wire.NID) *verbstest.Host { return r.fabric.Host(nid.Addr()) }

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func next[T any](r *rig, what string, events <-chan T) T {
	r.Helper()
	select {
	case e := <-events:
		return e
	case <-time.After(patience):
		r.Fatalf("still waiting for %s", what)
		panic("unreachable")
	}
}

// none checks, on the model, that nothing has happened and nothing is about to.
func none[T any](r *rig, what string, events <-chan T) {
	r.Helper()
	synctest.Wait()
	if len(events) > 0 {
		r.Fatalf("unexpected %s: %+v", what, <-events)
	}
}

func equal[T comparable](r *rig, what string, got, want T) {
	r.Helper()
	if got != want {
		r.Fatalf("%s is %+v, want %+v", what, got, want)
	}
}

func (r *rig) same(what string, got, want []byte) {
	r.Helper()
	if !bytes.Equal(got, want) {
		r.Fatalf("%s holds the wrong bytes", what)
	}
}

// fails checks a result's status, and that its error is fit to show to a user.
func (r *rig) fails(got lnd.Result, status lnd.Status, causes ...any) {
	r.Helper()
	if got.Status != status {
		r.Fatalf("the status is %v (%v), want %v", got.Status, got.Err, status)
	}
	r.explains(got.Err, causes...)
}

// explains checks that err matches each error, and contains each string.
func (r *rig) explains(err error, causes ...any) {
	r.Helper()
	if e, ok := err.(*lnd.Error); !ok || e.Stage == "" || strings.ContainsAny(err.Error(), "\n%") {
		r.Fatalf("%#v is not one line with a stage", err)
	}
	for _, cause := range causes {
		if target, ok := cause.(error); ok && !errors.Is(err, target) {
			r.Fatalf("%q is not %q", err, target)
		} else if text, ok := cause.(string); ok && !strings.Contains(err.Error(), text) {
			r.Fatalf("%q does not say %q", err, text)
		}
	}
}

func (r *rig) succeeds(got lnd.Result) lnd.Result {
	r.Helper()
	if got.Status != lnd.OK {
		r.Fatalf("%v: %v", got.Status, got.Err)
	}
	return got
}

func pattern(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size), byte(size >> 8)}).Read(b)
	return b
}

func process(nid wire.NID) wire.ProcessID { return wire.ProcessID{NID: nid, PID: wire.LustrePID} }

func header(kind wire.MsgType, from, to wire.NID, size int) wire.Header {
	h := wire.Header{Type: kind, Src: from, SrcPID: wire.LustrePID, Dst: to, DstPID: wire.LustrePID}
	if kind == wire.Get {
		h.Length = uint32(size)
	} else {
		h.PayloadLength = uint32(size)
	}
	return h
}

type outcome struct {
	id uint64
	lnd.Result
}

type pathReport struct {
	peer  wire.NID
	state lnd.PathState
	lnd.Result
}

// A node is an NI under test, whose callbacks go to channels.
type node struct {
	*rig
	ni              *ni
	nid             wire.NID
	onArrival       atomic.Pointer[func(lnd.Rx)]
	onSent          atomic.Pointer[func(*lnd.Tx)]
	arrivals        chan lnd.Rx
	sends, receives chan outcome
	paths           chan pathReport
	links           chan bool
}

func (r *rig) tryOpen(d *Driver, c lnd.Config) (*node, error) {
	const room = 1024
	n := &node{
		rig: r, nid: c.NID, arrivals: make(chan lnd.Rx, room), sends: make(chan outcome, room),
		receives: make(chan outcome, room), paths: make(chan pathReport, room), links: make(chan bool, room),
	}
	if (r.fabric != nil || r.modelled) && d.openStack == nil {
		d.openStack = r.openStack
	}
	opened, err := d.Open(r.Context(), c, n)
	if err != nil {
		return nil, err
	}
	n.ni = opened.(*ni)
	r.Cleanup(func() { _ = opened.Close() })
	return n, nil
}

func (r *rig) openWith(d *Driver, nid wire.NID) *node {
	r.Helper()
	n, err := r.tryOpen(d, lnd.Config{NID: nid, PID: wire.LustrePID, Listen: true})
	r.must(err)
	return n
}

func (r *rig) open(nid wire.NID) *node {
	r.Helper()
	return r.openWith(new(Driver), nid)
}

func (n *node) Arrived(rx lnd.Rx) {
	if f := n.onArrival.Load(); f != nil {
		(*f)(rx)
	} else {
		n.arrivals <- rx
	}
}
func (n *node) Received(id uint64, r lnd.Result) { n.receives <- outcome{id, r} }
func (n *node) Sent(tx *lnd.Tx, r lnd.Result) {
	if f := n.onSent.Load(); f != nil {
		(*f)(tx)
	}
	n.sends <- outcome{tx.ID, r}
}
func (n *node) LinkChanged(up bool) { n.links <- up }
func (n *node) PathChanged(peer wire.ProcessID, s lnd.PathState, r lnd.Result) {
	n.paths <- pathReport{peer.NID, s, r}
}

func (n *node) answerWith(f func(lnd.Rx)) { n.onArrival.Store(&f) }

func (n *node) arrived() lnd.Rx      { n.Helper(); return next(n.rig, "Arrived", n.arrivals) }
func (n *node) sent() lnd.Result     { n.Helper(); return next(n.rig, "Sent", n.sends).Result }
func (n *node) received() lnd.Result { n.Helper(); return next(n.rig, "Received", n.receives).Result }
func (n *node) path() pathReport     { n.Helper(); return next(n.rig, "PathChanged", n.paths) }

// lost skips the reports of silence.
func (n *node) lost() lnd.Result {
	n.Helper()
	for {
		if report := n.path(); report.state == lnd.Lost {
			return report.Result
		}
	}
}

func (n *node) counter(name string) int {
	n.Helper()
	value, ok := n.ni.Counters()[name]
	if !ok {
		n.Fatalf("there is no counter %s", name)
	}
	return int(value)
}

func (n *node) tx(kind wire.MsgType, to wire.NID, data []byte) *lnd.Tx {
	tx := &lnd.Tx{ID: n.lastID.Add(1), Peer: process(to), Header: header(kind, n.nid, to, len(data))}
	if kind == wire.Get {
		tx.Sink = lnd.Bytes(data)
	} else {
		tx.Payload = lnd.Bytes(data)
	}
	return tx
}

func (n *node) send(tx *lnd.Tx) uint64 {
	n.ni.Send(tx)
	return tx.ID
}

func (n *node) put(to wire.NID, payload []byte) uint64 { return n.send(n.tx(wire.Put, to, payload)) }
func (n *node) get(from wire.NID, sink []byte) uint64  { return n.send(n.tx(wire.Get, from, sink)) }

// accept takes the next message into dst.
func (n *node) accept(dst []byte) uint64 {
	n.Helper()
	id := n.lastID.Add(1)
	n.arrived().Accept(id, lnd.Bytes(dst))
	return id
}

// reaches moves a payload to another node, and returns the sender's epoch.
func (n *node) reaches(to *node, size int) uint64 {
	n.Helper()
	payload, sink := pattern(size), make([]byte, size)
	n.put(to.nid, payload)
	to.accept(sink)
	n.succeeds(to.received())
	n.same("the sink", sink, payload)
	return n.succeeds(n.sent()).Epoch
}

// registered returns memory that moves without a copy.
func (n *node) registered(size int, peerWritable bool) []byte {
	n.Helper()
	memory, err := n.ni.stack.Alloc(size, verbs.AnyNode)
	n.must(err)
	n.Cleanup(func() {
		_ = n.ni.Close()
		_ = memory.Close()
	})
	n.must(n.ni.Register(memory.Bytes(), peerWritable))
	return memory.Bytes()
}
