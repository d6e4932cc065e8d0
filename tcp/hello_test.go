package tcp

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/linkwatch"
	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// Only a starved process is overtaken by Close between connecting and greeting,
// so this test takes the dialer's steps itself.
func TestCloseLeavesNoSilentConnection(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	nid := wire.MustParseNID("127.0.0.1@tcp")
	n := &ni{driver: new(Driver), addr: nid.Addr(), config: lnd.Config{NID: nid, PID: wire.LustrePID}, baseIncarnation: 1, link: new(linkwatch.Link)}
	d := &dialer{
		s: &session{ni: n, peer: wire.ProcessID{NID: nid}, closing: true}, n: n,
		remote: netip.MustParseAddrPort(listener.Addr().String()),
		kind:   sockwire.ConnBulkIn, helloUnsent: true,
	}
	if d.s.dial.socket, err = d.from(0); err != nil {
		t.Fatal(err)
	}
	accepted, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer accepted.Close()

	d.s.dial.interrupt()
	d.release(d.s.dial.socket)

	_ = accepted.SetDeadline(time.Now().Add(time.Minute))
	if _, err := sockwire.ReadRequest(accepted); err != nil {
		t.Fatalf("no acceptor request: %v", err)
	}
	if hello, err := sockwire.ReadHello(accepted); err != nil || hello.Type != sockwire.ConnBulkIn {
		t.Errorf("got HELLO %+v, %v", hello, err)
	}
}
