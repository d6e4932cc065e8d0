package backend

import (
	"errors"
	"net/netip"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

var (
	hostA, hostB = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	start        = time.Unix(1000, 0)
)

func wantCounters(t *testing.T, a *Admission, want map[string]uint64) {
	t.Helper()
	got := map[string]uint64{}
	a.Counters.AddTo(got)
	for name, value := range got {
		if value != want[name] {
			t.Errorf("%s is %d, want %d", name, value, want[name])
		}
	}
}

func TestConnectionLimits(t *testing.T) {
	a := &Admission{Limits: Limits{MaxConns: 3, MaxConnsPerAddress: 1}}
	var dialled netip.Addr
	for i, step := range []struct {
		from    netip.Addr
		setting string
	}{{hostA, ""}, {hostA, "connections-per-address"}, {dialled, ""}, {dialled, ""}, {hostB, "--limit connections)"}} {
		err := a.Admit(step.from)
		if (err == nil) != (step.setting == "") || err != nil && (!errors.Is(err, lnd.ErrLimit) || !strings.Contains(err.Error(), step.setting)) {
			t.Errorf("step %d gave %v, want a refusal that names %q", i, err, step.setting)
		}
	}
	wantCounters(t, a, map[string]uint64{"refused_max_conns_total": 1, "refused_max_conns_per_address_total": 1})
	a.AdmitPastLimit(hostA)
	for _, from := range []netip.Addr{hostA, hostA, dialled, dialled} {
		a.Release(from)
	}
	if a.conns != 0 || len(a.connsFrom) != 0 {
		t.Errorf("%d connections from %v are left", a.conns, a.connsFrom)
	}
}

func TestFloodOfHandshakesDisplacesOnlyItsOwn(t *testing.T) {
	for _, grace := range []time.Duration{0, time.Second} {
		a := &Admission{Limits: Limits{MaxHandshakes: 8, HandshakeGrace: grace}}
		flood := func() {
			for range 100 {
				_, _ = a.BeginHandshake(hostA, start, func() {})
			}
		}
		// The bystander arrives once before the flood, and once in the midst of it.
		for range 2 {
			h, err := a.BeginHandshake(hostB, start, func() { t.Errorf("grace %v: the bystander was evicted", grace) })
			if err != nil {
				t.Fatalf("grace %v: %v", grace, err)
			}
			flood()
			if !a.EndHandshake(h) {
				t.Errorf("grace %v: the bystander lost its place", grace)
			}
			flood()
		}
		a.EvictHandshakes(start)
		if a.handshakes.Len() != 0 || len(a.pending) != 0 {
			t.Errorf("grace %v: %v are left", grace, a.pending)
		}
	}
}

func TestHandshakeYieldsAfterItsGrace(t *testing.T) {
	a := &Admission{Limits: Limits{MaxHandshakes: 1, HandshakeGrace: time.Second}}
	var evicted bool
	first, _ := a.BeginHandshake(hostA, start, func() { evicted = true })
	if _, err := a.BeginHandshake(hostB, start.Add(time.Second-1), nil); err == nil || evicted {
		t.Error("a young handshake was displaced")
	}
	if _, err := a.BeginHandshake(hostB, start.Add(time.Second), nil); err != nil || !evicted || a.EndHandshake(first) {
		t.Errorf("a stalled handshake kept its place: %v", err)
	}
	wantCounters(t, a, map[string]uint64{"handshakes": 1, "handshakes_evicted_total": 1, "refused_max_handshakes_total": 1})
}

func TestBackoffDoublesAndIsForgotten(t *testing.T) {
	var table Backoffs
	peer := wire.ProcessID{PID: 1}
	for _, want := range []time.Duration{10, 20, 40, 80, 160, 320, 640, 1000, 1000} {
		table.Record(peer, Outcome{At: start, DialFailed: true})
		if got := table.Get(peer).NextDial().Sub(start); got != want*time.Millisecond {
			t.Fatalf("the delay is %v, want %d ms", got, want)
		}
	}
	if table.Record(peer, Outcome{At: start, Silent: true}); !table.Get(peer).Silent || table.Get(peer).NextDial() != start {
		t.Errorf("a connection that fell silent left %+v", table.Get(peer))
	}
	if table.Record(peer, Outcome{At: start}); table.Get(peer) != (Backoff{}) {
		t.Errorf("a good epoch left %+v", table.Get(peer))
	}
	for i := range 10_000 {
		table.Record(wire.ProcessID{PID: wire.PID(i)}, Outcome{At: start.Add(time.Duration(i) * time.Second), DialFailed: true})
	}
	if len(table.peers) > 130 {
		t.Errorf("%d records stand, of which 61 are recent", len(table.peers))
	}
}

func TestNotifierKeepsOrder(t *testing.T) {
	var q Notifier
	var got, want []int
	for i := range 1000 {
		q.Post(func() {
			if got = append(got, i); i%100 == 0 {
				runtime.Goexit()
			}
		})
		want = append(want, i)
	}
	if q.Flush(); !slices.Equal(got, want) {
		t.Errorf("the callbacks came as %v", got)
	}
}

func TestChecks(t *testing.T) {
	nid := wire.MustParseNID("192.0.2.1@tcp")
	tx := &lnd.Tx{Header: wire.Header{Type: wire.Put, Src: nid, Dst: nid}}
	if err := errors.Join(CheckTx(tx), CheckSmallNIDs(tx)); err != nil {
		t.Error(err)
	}
	tx.Header.PayloadLength, tx.Header.Src = 1, wire.MustParseNID("fd00::1@tcp")
	if !errors.Is(CheckTx(tx), wire.ErrBadHeader) || !errors.Is(CheckSmallNIDs(tx), wire.ErrLargeNID) {
		t.Errorf("a bad message gave %v and %v", CheckTx(tx), CheckSmallNIDs(tx))
	}
}
