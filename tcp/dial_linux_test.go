package tcp_test

import (
	"errors"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

func TestBadAnswers(t *testing.T) {
	for name, c := range map[string]struct {
		answer func(*script)
		cause  error
	}{
		"another protocol": {func(s *script) { s.write([]byte("SSH-2.0-\x1b[2J\r\n")) }, tcp.ErrNotLNet},
		"half a HELLO":     {func(s *script) { s.write(encoded(s.t, &s.mine)[:20]); s.Close() }, tcp.ErrNotLNet},
		"wrong type":       {func(s *script) { s.mine.Type = sockwire.ConnBulkIn; s.answer() }, tcp.ErrNotLNet},
		"another NID":      {func(s *script) { s.mine.Src = loopbackNID(); s.answer() }, tcp.ErrWrongPeer},
		"another PID":      {func(s *script) { s.mine.SrcPID = 1; s.answer() }, tcp.ErrWrongPeer},
		"unknown version":  {func(s *script) { s.write([]byte("cirE\x09\x00\x00\x00")) }, tcp.ErrVersion},
		"old acceptor":     {func(s *script) { s.write(encoded(s.t, &sockwire.Request{Version: 1})) }, tcp.ErrVersion},
	} {
		t.Run(name, func(t *testing.T) {
			n, l := newDialer(t, &tcp.Driver{})
			n.start(l.id, 1)
			c.answer(l.hear())
			_ = n.wantFailure(lnd.Rejected, lnd.StageHandshake, c.cause)
		})
	}
}

func TestFailuresToConnect(t *testing.T) {
	d := &tcp.Driver{}
	listener := newServer(t, d)
	n := open(t, d, client(loopbackNID()))
	to := func(nid wire.NID) { n.start(wire.ProcessID{NID: nid, PID: wire.LustrePID}, 1) }

	for _, nid := range []string{"0.0.0.0@tcp", "224.0.0.1@tcp", "255.255.255.255@tcp", "::1@tcp", "5@gni"} {
		to(wire.MustParseNID(nid))
		_ = n.wantFailure(lnd.AddressError, lnd.StageRoute)
	}
	to(loopbackNID())
	_ = n.wantFailure(lnd.ConnectError, lnd.StageConnect, syscall.ECONNREFUSED)

	to(wire.NIDFromAddr(wire.MustParseNet("tcp1"), listener.id.NID.Addr()))
	if err := n.wantFailure(lnd.Rejected, lnd.StageHandshake, tcp.ErrHungUp); errors.Is(err, lnd.ErrPrivilege) {
		t.Errorf("a wrong net number is blamed on privilege: %v", err)
	}
}

func TestMuteListener(t *testing.T) {
	d := &tcp.Driver{}
	n, l := newDialer(t, d)
	tx := n.start(l.id, 1)
	l.hear()
	n.Abort(l.id, tx.ID)
	_ = n.wantFailure(lnd.Canceled, lnd.StageHandshake)

	c := client(loopbackNID())
	c.Timeout = 500 * time.Millisecond
	n = open(t, d, c)
	n.start(l.id, 1)
	if r := n.result(); r.Status != lnd.ConnectError || !errors.Is(r.Err, os.ErrDeadlineExceeded) {
		t.Errorf("the send ended with %+v", r)
	}
}

func TestRefusalIsRetried(t *testing.T) {
	n, l := newDialer(t, &tcp.Driver{})
	n.start(l.id, 9)
	l.hear().refuse()
	l.hear().refuse()
	l.hear().answer().wantPut(9)
	n.wantSent()
}

func TestRefusalIsNotRetriedForEver(t *testing.T) {
	d := &tcp.Driver{Port: testenv.FreePort(t)}
	l := listen(t, loopbackNID(), d.Port)
	n := open(t, d, client(loopbackNID()))
	n.start(l.id, 1)
	for range 8 {
		l.hear().refuse()
	}
	_ = n.wantFailure(lnd.Rejected, lnd.StageHandshake, tcp.ErrRefused)
}

func TestFallsBackToTheListenersVersion(t *testing.T) {
	for name, turnDown := range map[string]func(*script){
		"answer": func(s *script) { s.mine.Version = sockwire.V3; s.refuse() },
		"reset":  func(s *script) { _ = s.SetLinger(0); s.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			n, l := newDialer(t, &tcp.Driver{Version: 4})
			n.start(l.id, 9)
			first := l.hear()
			turnDown(first)
			second := l.hear().answer()
			if second.wantPut(9); first.theirs.Version != sockwire.V4 || second.theirs.Version != sockwire.V3 {
				t.Errorf("dialled with version %d, then %d", first.theirs.Version, second.theirs.Version)
			}
		})
	}
}

func TestBackoffDelaysADialAndProbesSkipIt(t *testing.T) {
	d := &tcp.Driver{Port: testenv.FreePort(t)}
	n := open(t, d, client(loopbackNID()))
	peer := wire.ProcessID{NID: loopbackNID(), PID: wire.LustrePID}
	fail := func(times int, probe bool) time.Duration {
		start := time.Now()
		for range times {
			n.Send(&lnd.Tx{ID: n.lastID.Add(1), Peer: peer, Header: put(n.id, peer, 0), Probe: probe})
			if r := n.result(); r.Status != lnd.ConnectError {
				t.Fatalf("the send ended with %+v", r)
			}
		}
		return time.Since(start)
	}
	if took := fail(5, false); took < (10+20+40+80)*time.Millisecond {
		t.Errorf("five dials took only %v", took)
	}
	// Backing off, these would take more than twice our patience.
	if took := fail(150, true); took > patience {
		t.Errorf("the probes took %v", took)
	}
}

// orderedNIDs returns two loopback NIDs, the lower first.
func orderedNIDs() (low, high wire.NID) {
	if low, high = loopbackNID(), loopbackNID(); low.Compare(high) > 0 {
		return high, low
	}
	return low, high
}

func TestHigherNIDWinsARace(t *testing.T) {
	low, high := orderedNIDs()
	t.Run("ours", func(t *testing.T) {
		d := &tcp.Driver{Port: testenv.FreePort(t)}
		n, l := open(t, d, server(high)), listen(t, low, d.Port)
		n.start(l.id, 9)
		ours := l.hear()
		connect(n, low.Addr(), 0).ask(high, kernelHello(low)).wantAnswer(sockwire.ConnNone)
		ours.answer().wantPut(9)
	})
	t.Run("theirs", func(t *testing.T) {
		d := &tcp.Driver{Port: testenv.FreePort(t)}
		n, l := open(t, d, server(low)), listen(t, high, d.Port)
		n.start(l.id, 9)
		ours := l.hear()
		theirs := dialIn(n, kernelHello(high))
		ours.refuse()
		theirs.wantPut(9)
		n.wantSent()
		if ours.theirs.SrcIncarnation != theirs.theirs.SrcIncarnation {
			t.Error("the two ways gave different incarnations")
		}
	})
}

func TestRacingNodesLoseNothing(t *testing.T) {
	d := &tcp.Driver{Port: testenv.FreePort(t)}
	for range 30 {
		a, b := open(t, d, server(loopbackNID())), open(t, d, server(loopbackNID()))
		var both sync.WaitGroup
		both.Go(func() { a.start(b.id, 5000) })
		both.Go(func() { b.start(a.id, 5000) })
		both.Wait()
		for _, n := range []*node{a, b} {
			n.wantSent()
			n.wantMessage(5000)
			n.awaitCounter("connections", 3)
		}
		a.Close()
		b.Close()
	}
}

func TestNodeReachesItself(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	n.reach(n, 10)
	n.reach(n, 100_000)
}

func TestRefusesWhatWouldCostThePeerItsConnections(t *testing.T) {
	d := &tcp.Driver{}
	peer := newServer(t, d)
	n := open(t, d, client(loopbackNID()))
	for cause, spoil := range map[error][]func(*lnd.Tx){
		wire.ErrLargeNID: {func(tx *lnd.Tx) { tx.Header.Dst = wire.MustParseNID("fd00::1@tcp1") }},
		wire.ErrBadHeader: {
			func(tx *lnd.Tx) { tx.Header.Type = 4 },
			func(tx *lnd.Tx) { tx.Header.PayloadLength = 1 },
		},
	} {
		for _, f := range spoil {
			tx := &lnd.Tx{ID: n.lastID.Add(1), Peer: peer.id, Header: put(n.id, peer.id, 0)}
			f(tx)
			n.Send(tx)
			_ = n.wantFailure(lnd.Unexpected, lnd.StageTransfer, cause)
		}
	}
	n.reach(peer, 1)
}

// A peer can name any PID as a message's source, and so as its answer's target.
func TestWrongPIDDoesNotCostTheRightOneItsConnections(t *testing.T) {
	n, l := newDialer(t, &tcp.Driver{})
	n.start(l.id, 1)
	s := l.hear().answer()
	n.wantSent()
	n.start(wire.ProcessID{NID: l.id.NID, PID: 777}, 1)
	_ = n.wantFailure(lnd.Rejected, lnd.StageHandshake, tcp.ErrWrongPeer)
	s.wantPut(1)
}

func TestDialsCountAgainstMaxConns(t *testing.T) {
	n, l := newDialer(t, &tcp.Driver{MaxConns: 1})
	n.start(l.id, 1)
	l.hear()
	n.start(wire.ProcessID{NID: loopbackNID(), PID: wire.LustrePID}, 1)
	_ = n.wantFailure(lnd.LocalError, lnd.StageConnect, lnd.ErrLimit)
	n.awaitCounter("refused_max_conns_total", 1)
}
