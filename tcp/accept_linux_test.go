package tcp_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

func TestAcceptsEveryVersionTypeAndByteOrder(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	for version := uint32(sockwire.V2); version <= sockwire.V4; version++ {
		for kind := range sockwire.ConnBulkOut + 1 {
			for _, bigEndian := range []bool{false, true} {
				hello := withType(kernelHello(loopbackNID()), kind)
				hello.Version, hello.BigEndian = version, bigEndian
				s := dialIn(n, hello)
				if a := s.theirs; a.Src != n.id.NID || a.SrcPID != wire.LustrePID || a.Dst != hello.Src || a.BigEndian {
					t.Fatalf("the answer to %+v is %+v", hello, a)
				}
				s.put(2000)
				n.start(n.wantMessage(2000).from, 10)
				n.wantSent()
				s.wantPut(10)
				s.Close()
			}
		}
	}
}

func TestHandshakeMayArriveAByteAtATime(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	hello := kernelHello(loopbackNID())
	hello.Dst = n.id.NID
	s := connect(n, hello.Src.Addr(), 0)
	s.mine = hello
	greeting := append(encoded(t, &sockwire.Request{Version: 2, NID: n.id.NID}), encoded(t, &hello)...)
	// Old kernels list their addresses after the HELLO.
	binary.LittleEndian.PutUint32(greeting[len(greeting)-4:], 2)
	for _, b := range append(greeting, 1, 2, 3, 4, 5, 6, 7, 8) {
		s.write([]byte{b})
	}
	s.wantAnswer(sockwire.ConnControl)
	for _, b := range append(s.bytesOf(s.putFrame(5)), s.bytesOf(s.putFrame(3))...) {
		s.write([]byte{b})
		time.Sleep(20 * time.Microsecond)
	}
	n.wantMessage(5)
	n.wantMessage(3)
}

func TestBadHandshakes(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	good := dialIn(n, kernelHello(loopbackNID()))
	from := loopbackNID()
	request := encoded(t, &sockwire.Request{Version: 1, NID: n.id.NID})
	hello := kernelHello(from)
	greeting := append(request, encoded(t, &hello)...)
	patched := func(at int, value uint32) []byte {
		b := append([]byte(nil), greeting...)
		binary.LittleEndian.PutUint32(b[at:], value)
		return b
	}
	oldRequest := encoded(t, &sockwire.Request{Version: 1})
	const helloAt = 16
	for name, c := range map[string]struct{ send, answer []byte }{
		"not LNet":                  {send: []byte("GET / HTTP/1.0\r\n\r\n")},
		"another net":               {send: patched(12, 0x00020001)},
		"unknown request version":   {patched(4, 9)[:8], oldRequest},
		"HELLO without a request":   {greeting[helloAt : helloAt+4], oldRequest},
		"bad HELLO magic":           {send: patched(helloAt, 0x12345678)},
		"wildcard PID":              {send: patched(helloAt+24, 0xffffffff)},
		"type NONE":                 {send: patched(helloAt+48, 0xffffffff)},
		"type 4":                    {send: patched(helloAt+48, 4)},
		"four billion IP addresses": {send: patched(helloAt+52, 0xfffffff0)},
	} {
		t.Run(name, func(t *testing.T) {
			s := connect(n, from.Addr(), 0)
			s.t = t
			s.write(c.send)
			got := make([]byte, len(c.answer))
			if _, err := io.ReadFull(s, got); err != nil || string(got) != string(c.answer) {
				t.Errorf("the answer is %x, %v; want %x", got, err, c.answer)
			}
			s.wantClosed()
		})
	}

	s := connect(n, from.Addr(), 0)
	s.write(patched(helloAt+4, 9)[:helloAt+8])
	s.mine.Version = sockwire.V3
	s.wantAnswer(sockwire.ConnNone).wantClosed()

	n.awaitCounter("refused_unknown_nid_total", 1)
	n.awaitCounter("handshake_failures_total", 9)
	good.put(1)
	n.wantMessage(1)
}

func TestStalledHandshakeTimesOut(t *testing.T) {
	c := server(loopbackNID())
	c.Timeout = 50 * time.Millisecond
	n := open(t, &tcp.Driver{Port: testenv.FreePort(t)}, c)
	connect(n, c.NID.Addr(), 0).wantClosed()
	n.awaitCounter("handshakes", 0)
}

func TestOneListenerServesSeveralNets(t *testing.T) {
	d := &tcp.Driver{}
	first := newServer(t, d)
	onNet1 := func(nid wire.NID) wire.NID { return wire.NIDFromAddr(wire.MustParseNet("tcp1"), nid.Addr()) }
	second := open(t, d, server(onNet1(first.id.NID)))
	open(t, d, client(loopbackNID())).reach(first, 1)
	first.Close()
	open(t, d, client(onNet1(loopbackNID()))).reach(second, 2)
}

func TestClaimedNIDMustMatchTheAddress(t *testing.T) {
	for _, allowNAT := range []bool{false, true} {
		n := newServer(t, &tcp.Driver{AllowNAT: allowNAT})
		claim := kernelHello(wire.MustParseNID("192.0.2.1@tcp"))
		s := connect(n, loopbackNID().Addr(), 0).ask(n.id.NID, claim)
		if !allowNAT {
			s.wantAnswer(sockwire.ConnNone).wantClosed()
			n.awaitCounter("refused_address_mismatch_total", 1)
			continue
		}
		s.wantAnswer(sockwire.ConnControl).put(1)
		if from := n.wantMessage(1).from; from != s.id() {
			t.Errorf("the message is from %s", from)
		}
		connect(n, loopbackNID().Addr(), 0).ask(n.id.NID, kernelHello(wire.MustParseNID("192.0.2.1@tcp3"))).wantAnswer(sockwire.ConnNone)
	}
}

func TestUserProcessCannotSpeakForAnother(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	hello := kernelHello(loopbackNID())
	hello.SrcPID = wire.UserFlag | 7
	s := dialIn(n, hello)
	f := s.putFrame(0)
	f.Header.Src, f.Header.SrcPID = wire.MustParseNID("192.0.2.1@tcp"), wire.LustrePID
	s.write(s.bytesOf(f))
	if m := n.wantMessage(0); m.Src != hello.Src || m.SrcPID != hello.SrcPID || s.theirs.DstPID != hello.SrcPID {
		t.Errorf("the header is %+v and the answer %+v", m.Header, s.theirs)
	}
}

func TestRefusalsSayWhy(t *testing.T) {
	d := &tcp.Driver{Port: testenv.FreePort(t)}
	c := server(loopbackNID())
	c.Allow = wire.MustParseNIDList("192.0.2.*@tcp")
	n, stranger := open(t, d, c), open(t, d, client(loopbackNID()))
	stranger.start(n.id, 1)
	if err := stranger.wantFailure(lnd.Rejected, lnd.StageHandshake, tcp.ErrRefused); !strings.Contains(err.Error(), "--allow") {
		t.Errorf("%q has no cure", err)
	}
	n.awaitCounter("refused_not_allowed_total", 1)
}

func TestNewStartOfAPeerEndsItsOldConnections(t *testing.T) {
	for name, change := range map[string]func(*sockwire.Hello){
		"incarnation":    func(h *sockwire.Hello) { h.SrcIncarnation, h.Type = 2, sockwire.ConnBulkIn },
		"version":        func(h *sockwire.Hello) { h.Version, h.Type = sockwire.V4, sockwire.ConnBulkIn },
		"second CONTROL": func(*sockwire.Hello) {},
	} {
		t.Run(name, func(t *testing.T) {
			n := newServer(t, &tcp.Driver{})
			hello := kernelHello(loopbackNID())
			old := []*script{dialIn(n, hello)}
			for range 5 { // however many a kernel opens
				old = append(old, dialIn(n, withType(hello, sockwire.ConnBulkOut)))
			}
			change(&hello)
			fresh := dialIn(n, hello)
			for _, s := range old {
				if s.wantClosed(); s.theirs.SrcIncarnation != old[0].theirs.SrcIncarnation {
					t.Error("two connections of one peer were given different incarnations")
				}
				s.Close()
			}
			lost := n.wantPath(lnd.Lost)
			fresh.put(1)
			if m := n.wantMessage(1); m.result.Epoch <= lost.Epoch {
				t.Errorf("epoch %d follows %d", m.result.Epoch, lost.Epoch)
			}
		})
	}
}

func TestConnectionLimits(t *testing.T) {
	d := &tcp.Driver{MaxConns: 3, MaxConnsPerAddress: 2}
	n := newServer(t, d)
	hello := kernelHello(loopbackNID())
	first := dialIn(n, hello)
	dialIn(n, withType(hello, sockwire.ConnBulkIn))
	connect(n, hello.Src.Addr(), 0).ask(n.id.NID, withType(hello, sockwire.ConnBulkOut)).wantAnswer(sockwire.ConnNone)
	n.awaitCounter("refused_max_conns_per_address_total", 1)

	other := dialIn(n, kernelHello(loopbackNID()))
	late := open(t, d, client(loopbackNID()))
	late.start(n.id, 1)
	_ = late.wantFailure(lnd.Rejected, lnd.StageHandshake, tcp.ErrRefused, lnd.ErrLimit)
	n.awaitCounter("refused_max_conns_total", 1)
	first.put(5)
	n.wantMessage(5)

	// With room for one connection, that one carries everything.
	other.Close()
	n.awaitCounter("connections", 2)
	late.reach(n, 100_000)
}

func TestOldestHandshakeMakesRoom(t *testing.T) {
	d := &tcp.Driver{MaxHandshakes: 4}
	n := newServer(t, d)
	var stalled []*script
	for range 6 {
		stalled = append(stalled, connect(n, n.id.NID.Addr(), 0))
	}
	stalled[0].wantClosed()
	stalled[1].wantClosed()
	n.awaitCounter("handshakes_evicted_total", 2)
	open(t, d, client(loopbackNID())).reach(n, 1)
}

func TestOpenFailures(t *testing.T) {
	d := &tcp.Driver{}
	n := newServer(t, d)
	port := d.Port
	sameName := lnd.Config{NID: n.id.NID, PID: wire.LustrePID}
	for name, c := range map[string]struct {
		driver *tcp.Driver
		config lnd.Config
		cause  error
		text   string
	}{
		"second listener":         {d, server(n.id.NID), lnd.ErrInUse, "another port"},
		"second driver":           {&tcp.Driver{Port: port}, server(n.id.NID), lnd.ErrInUse, "another port"},
		"PID 12345 beside it":     {&tcp.Driver{Port: port}, sameName, lnd.ErrInUse, "another port"},
		"address of no interface": {d, client(wire.MustParseNID("203.0.113.77@tcp")), lnd.ErrNoInterface, "lnet devices"},
		"wildcard address":        {d, server(wire.MustParseNID("0.0.0.0@tcp")), lnd.ErrNoInterface, "0.0.0.0@tcp"},
		"RDMA NID":                {d, client(wire.MustParseNID("127.0.0.1@o2ib")), lnd.ErrNoInterface, "o2ib"},
		"wildcard PID":            {d, lnd.Config{NID: n.id.NID, PID: wire.AnyPID}, nil, "wildcard"},
		"port":                    {&tcp.Driver{Port: 70000}, client(n.id.NID), nil, "Port is 70000"},
		"version":                 {&tcp.Driver{Version: 1}, client(n.id.NID), nil, "Version is 1"},
	} {
		_, err := tryOpen(t, c.driver, c.config)
		e, _ := errors.AsType[*lnd.Error](err)
		if e == nil || e.Stage != lnd.StageOpen || c.cause != nil && !errors.Is(err, c.cause) || !strings.Contains(err.Error(), c.text) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestSharedNID(t *testing.T) {
	d := &tcp.Driver{}
	n := newServer(t, d)
	shared := func(d *tcp.Driver, nid wire.NID) bool { return open(t, d, client(nid)).Info().Shared }
	got := fmt.Sprint(n.Info().Shared, shared(d, n.id.NID), shared(&tcp.Driver{Port: d.Port}, n.id.NID),
		shared(&tcp.Driver{Port: d.Port}, loopbackNID()), shared(&tcp.Driver{Port: testenv.FreePort(t)}, n.id.NID))
	if want := "false true true false false"; got != want {
		t.Errorf("Shared is %s, want %s", got, want)
	}
	if touched := n.counter("handshakes") + n.counter("handshake_failures_total"); touched != 0 {
		t.Error("finding out connected to the owner")
	}
}
