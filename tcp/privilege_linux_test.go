package tcp_test

import (
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

var ours6, theirs6 = wire.MustParseNID("fd00::1@tcp"), wire.MustParseNID("fd00::2@tcp")

// dropPrivilege makes the whole process an ordinary user's until the test ends.
func dropPrivilege(t *testing.T) {
	if err := syscall.Seteuid(65534); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := syscall.Seteuid(0); err != nil {
			t.Fatal(err)
		}
	})
}

// TestPrivilege holds what depends on the source port, which root alone can choose.
func TestPrivilege(t *testing.T) {
	t.Parallel()
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	host.Plug(t, host.Lab().Switch(t), "fd00::1/64", "fd00::2/64")
	t.Run("DialsAsAKernelDoes", testDialsAsAKernelDoes)
	t.Run("SettlesForFewerConnections", testSettlesForFewerConnections)
	t.Run("CloseFinishesHandshakes", testCloseFinishesHandshakes)
	t.Run("ListenerIdentities", testListenerIdentities)
	t.Run("OneConnectionFromAHighPort", testOneConnectionFromAHighPort)
	t.Run("RefusedHighPort", testRefusedHighPort)
	t.Run("UnprivilegedNodes", testUnprivilegedNodes)
	t.Run("UnprivilegedIPv6", testUnprivilegedIPv6)
	t.Run("OutOfPorts", testOutOfPorts)
	t.Run("WildcardListener", testWildcardListener)
}

func testDialsAsAKernelDoes(t *testing.T) {
	n, l := open(t, &tcp.Driver{ConnsPerPeer: 2}, client(loopbackNID())), listen(t, loopbackNID(), 988)
	n.start(l.id, 5000)
	control := l.hear().answer()
	control.wantPut(5000) // before there are more
	var types []string
	scripts := []*script{control, l.hear().answer(), l.hear().answer(), l.hear().answer(), l.hear().answer()}
	for _, s := range scripts {
		want := sockwire.Hello{
			Version: sockwire.V3, Type: s.theirs.Type, Src: n.id.NID, SrcPID: n.id.PID, Dst: l.id.NID,
			SrcIncarnation: control.theirs.SrcIncarnation,
		}
		if types = append(types, s.theirs.Type.String()); s.theirs != want || s.sourcePort() > 1023 {
			t.Errorf("from port %d came %+v", s.sourcePort(), s.theirs)
		}
	}
	if got := strings.Join(types, " "); got != "CONTROL BULK_IN BULK_OUT BULK_IN BULK_OUT" {
		t.Errorf("dialled %s", got)
	}
	n.awaitCounter("connections", 5)
	n.start(l.id, 5000)
	scripts[2].wantPut(5000)

	// After a loss the peer may still hold the old connections, and must be told to drop them.
	n.Disconnect(l.id)
	n.start(l.id, 1)
	if again := l.hear(); again.theirs.SrcIncarnation == control.theirs.SrcIncarnation {
		t.Error("a new epoch has the old incarnation")
	}
}

func testSettlesForFewerConnections(t *testing.T) {
	n, l := open(t, &tcp.Driver{ConnsPerPeer: 4}, client(loopbackNID())), listen(t, loopbackNID(), 988)
	n.start(l.id, 1)
	control := l.hear().answer()
	l.hear().refuse() // the first of a type is worth another try
	bulkIn, bulkOut := l.hear().answer(), l.hear().answer()
	l.hear().refuse()
	control.wantPut(1)
	n.awaitCounter("connections", 3)
	bulkIn.put(5000)
	n.wantMessage(5000)
	n.start(l.id, 6000)
	bulkOut.wantPut(6000)
	n.Close()
	l.wantNoDial()
}

func testCloseFinishesHandshakes(t *testing.T) {
	for _, c := range []struct {
		ours, theirs wire.NID
		conns        int
	}{
		{loopbackNID(), loopbackNID(), 2},
		{ours6, theirs6, 3}, // version 4 must have all three types
	} {
		n, l := open(t, &tcp.Driver{}, client(c.ours)), listen(t, c.theirs, 988)
		n.start(l.id, 1)
		scripts := []*script{l.hear().answer(), l.hear()}
		scripts[0].wantPut(1)
		n.wantSent()
		var closer sync.WaitGroup
		closer.Go(func() { n.Close() })
		// Sends are cancelled once the close has begun.
		for stranger := client(c.theirs); ; {
			if n.start(wire.ProcessID{NID: stranger.NID, PID: stranger.PID}, 0); n.result().Status == lnd.Canceled {
				break
			}
		}
		scripts[1].answer()
		for len(scripts) < c.conns {
			scripts = append(scripts, l.hear().answer())
		}
		for _, s := range scripts {
			s.wantEOF()
		}
		closer.Wait()
		l.wantNoDial()
	}
}

func testListenerIdentities(t *testing.T) {
	hello := kernelHello(loopbackNID())
	user := hello
	user.SrcPID = wire.UserFlag | 77777

	secure := open(t, &tcp.Driver{}, server(loopbackNID()))
	connect(secure, hello.Src.Addr(), 0).wantClosed()
	secure.awaitCounter("refused_unprivileged_total", 1)
	// A kernel would take NONE as a reason to try again.
	connect(secure, hello.Src.Addr(), 700).ask(secure.id.NID, kernelHello(wire.MustParseNID("192.0.2.1@tcp"))).wantClosed()

	all := open(t, &tcp.Driver{Accept: tcp.AcceptAll}, server(loopbackNID()))
	for _, c := range []struct {
		port  int
		hello sockwire.Hello
		want  wire.PID
	}{
		{701, hello, wire.LustrePID},
		{702, user, user.SrcPID},
		{2001, user, user.SrcPID},
		{2002, hello, wire.UserFlag | 2002},
		{2003, kernelHello(wire.MustParseNID("192.0.2.1@tcp5")), wire.UserFlag | 2003},
	} {
		s := connect(all, hello.Src.Addr(), c.port).ask(all.id.NID, c.hello).wantAnswer(sockwire.ConnControl)
		s.put(1)
		want := wire.ProcessID{NID: hello.Src, PID: c.want}
		told := want.PID
		if told == wire.LustrePID {
			told = 0 // It may be a kernel.
		}
		if m := all.wantMessage(1); m.from != want || m.Src != want.NID || m.SrcPID != want.PID || s.theirs.Dst != want.NID || s.theirs.DstPID != told {
			t.Errorf("port %d is taken for %s, with the header %+v and the answer %+v", c.port, m.from, m.Header, s.theirs)
		}
	}
}

func testOneConnectionFromAHighPort(t *testing.T) {
	l := listen(t, loopbackNID(), 988)
	dropPrivilege(t)
	n := open(t, &tcp.Driver{}, client(loopbackNID()))
	n.start(l.id, 100_000)
	s := l.hear()
	if s.theirs.Version != sockwire.V2 || s.theirs.Type != sockwire.ConnAny || s.sourcePort() <= 1023 {
		t.Errorf("from port %d came %+v", s.sourcePort(), s.theirs)
	}
	s.mine.Dst = wire.MustParseNID("192.0.2.1@tcp") // as seen through NAT
	s.answer().wantPut(100_000)
	f := s.putFrame(1)
	f.Header.Dst = s.mine.Dst
	s.write(s.bytesOf(f))
	if m := n.wantMessage(1); m.Dst != n.id.NID {
		t.Errorf("the message is for %s", m.Dst)
	}

	// The kernel would take a push for one of the NAT's own LNet.
	n.wantSent()
	push := put(n.id, l.id, 0)
	push.Portal, push.MatchBits = wire.PingPortal, wire.PingMatchBits
	n.Send(&lnd.Tx{ID: n.lastID.Add(1), Peer: l.id, Header: push})
	_ = n.wantFailure(lnd.Unexpected, lnd.StageDiscovery, lnd.ErrTranslated)
	n.start(l.id, 7)
	s.wantPut(7)
	n.Close()
	l.wantNoDial()
}

func testRefusedHighPort(t *testing.T) {
	secure := open(t, &tcp.Driver{}, server(loopbackNID()))
	all := open(t, &tcp.Driver{Accept: tcp.AcceptAll}, server(loopbackNID()))
	dropPrivilege(t)
	n := open(t, &tcp.Driver{}, client(loopbackNID()))

	n.start(secure.id, 1)
	if err := n.wantFailure(lnd.Rejected, lnd.StageHandshake, tcp.ErrHungUp, lnd.ErrPrivilege); !strings.Contains(err.Error(), "CAP_NET_BIND_SERVICE") {
		t.Errorf("%q has no cure", err)
	}
	n.start(wire.ProcessID{NID: wire.NIDFromAddr(wire.MustParseNet("tcp1"), all.id.NID.Addr()), PID: wire.LustrePID}, 1)
	if err := n.wantFailure(lnd.Rejected, lnd.StageHandshake, tcp.ErrHungUp); errors.Is(err, lnd.ErrPrivilege) {
		t.Errorf("a wrong net number is blamed on privilege: %v", err)
	}
	n.reach(all, 1)
	n.awaitCounter("connections", 3)

	if _, err := tryOpen(t, &tcp.Driver{}, server(loopbackNID())); !errors.Is(err, lnd.ErrPrivilege) || !strings.Contains(err.Error(), "CAP_NET_BIND_SERVICE") {
		t.Errorf("listening on 988 gave %v", err)
	}
}

func testUnprivilegedNodes(t *testing.T) {
	dropPrivilege(t)
	const port = 9988
	a, b := open(t, &tcp.Driver{Port: port}, server(loopbackNID())), open(t, &tcp.Driver{Port: port}, server(loopbackNID()))
	if m := a.reach(b, 5000); m.from != a.id {
		t.Errorf("the message is from %s", m.from)
	}
	a.awaitCounter("connections", 3)
	a.Disconnect(b.id)
	b.wantPath(lnd.Lost)
	b.reach(a, 5000)

	var clients []*node
	for range 50 {
		clients = append(clients, open(t, &tcp.Driver{Port: port}, client(a.id.NID)))
		clients[len(clients)-1].start(b.id, 1)
	}
	for range clients {
		b.start(b.wantMessage(1).from, 2)
	}
	for _, n := range clients {
		n.wantMessage(2)
	}
	a.reach(b, 3)
}

func testUnprivilegedIPv6(t *testing.T) {
	listeners := map[int]*scriptedListener{988: listen(t, theirs6, 988), 6988: listen(t, theirs6, 6988)}
	dropPrivilege(t)
	for port, l := range listeners {
		n := open(t, &tcp.Driver{Port: port}, client(ours6))
		n.start(l.id, 1)
		_ = n.wantFailure(lnd.LocalError, lnd.StageConnect, lnd.ErrPrivilege)
		l.wantNoDial()
	}

	// On any other port a kernel turns the request down, and reads no HELLO.
	n, l := open(t, &tcp.Driver{Port: 7000}, client(ours6)), listen(t, theirs6, 7000)
	n.start(l.id, 1)
	s := l.accept()
	if _, err := sockwire.ReadRequest(s); !errors.As(err, new(*sockwire.VersionError)) {
		t.Fatalf("a kernel would accept the request: %v", err)
	}
	s.write(encoded(t, &sockwire.Request{Version: 1}))
	_ = n.wantFailure(lnd.Rejected, lnd.StageHandshake, lnd.ErrPrivilege)

	d := &tcp.Driver{Port: 7001}
	open(t, d, server(ours6)).reach(open(t, d, server(theirs6)), 5000)
}

func testOutOfPorts(t *testing.T) {
	d := &tcp.Driver{}
	peer, n := open(t, d, server(loopbackNID())), open(t, d, client(loopbackNID()))
	for port := 512; port <= 1023; port++ {
		l, err := net.Listen("tcp", fmt.Sprintf("%s:%d", n.id.NID.Addr(), port))
		if err != nil {
			t.Fatal(err)
		}
		defer l.Close()
	}
	n.start(peer.id, 1)
	if err := n.wantFailure(lnd.Rejected, lnd.StageHandshake, lnd.ErrLimit); errors.Is(err, lnd.ErrPrivilege) {
		t.Errorf("root is told to get privilege: %v", err)
	}
	n.reach(open(t, &tcp.Driver{Accept: tcp.AcceptAll}, server(loopbackNID())), 1)
}

// Lustre 2.15 listens on every address.
func testWildcardListener(t *testing.T) {
	for i, network := range []string{"tcp4", "tcp"} {
		d := &tcp.Driver{Port: 900 + i}
		l, err := net.Listen(network, fmt.Sprintf(":%d", d.Port))
		if err != nil {
			t.Fatal(err)
		}
		defer l.Close()
		if !open(t, d, client(loopbackNID())).Info().Shared {
			t.Errorf("%s: the NID is not shared", network)
		}
	}
}
