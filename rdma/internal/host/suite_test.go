//go:build linux && (amd64 || arm64)

package host_test

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/rdma/internal/selfcheck"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

var (
	clientAddr = netip.MustParseAddr("10.0.0.1")
	serverAddr = netip.MustParseAddr("10.0.0.2")
)

const dialTOS = 0x68

// A rig is two stacks that reach each other.
type rig struct {
	*testing.T
	ctx            context.Context
	client, server verbs.Stack
	allocates      bool // the kernel is a model that allocates for each transfer
}

func newRig(t *testing.T, client, server verbs.Stack) rig {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	t.Cleanup(cancel)
	return rig{T: t, ctx: ctx, client: client, server: server}
}

// runSuite runs what must hold on every device.
func runSuite(t *testing.T, open func(*testing.T) rig) {
	for name, test := range map[string]func(rig){
		"SelfCheck":          testSelfCheck,
		"Reject":             testReject,
		"Ports":              testPorts,
		"PrivilegedSource":   testPrivilegedSource,
		"Disconnect":         testDisconnect,
		"CancelConnect":      testCancelConnect,
		"BadRequests":        testBadRequests,
		"WindowBounds":       testWindowBounds,
		"CloseShutsWindows":  testCloseShutsWindows,
		"OpenRegion":         testOpenRegion,
		"CloseDropsLeftover": testCloseDropsLeftovers,
		"WakeAndClose":       testWakeAndClose,
		"NoAllocation":       testNoAllocation,
		"StackClose":         testStackClose,
	} {
		t.Run(name, func(t *testing.T) { test(open(t)) })
	}
}

func (r rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r rig) want(err, kind error) {
	r.Helper()
	if !errors.Is(err, kind) {
		r.Fatalf("got %v, want %v", err, kind)
	}
}

func (r rig) end(s verbs.Stack, addr netip.Addr) *selfcheck.End {
	r.Helper()
	e, err := selfcheck.NewEnd(s, addr)
	r.ok(err)
	r.Cleanup(func() { r.ok(e.Close()) })
	return e
}

func (r rig) pair() (client, server *selfcheck.End) {
	r.Helper()
	client, server = r.end(r.client, clientAddr), r.end(r.server, serverAddr)
	r.ok(selfcheck.Connect(r.ctx, client, server))
	return client, server
}

func (r rig) listen() verbs.Listener {
	r.Helper()
	l, err := r.server.Listen(netip.AddrPortFrom(serverAddr, 0))
	r.ok(err)
	r.Cleanup(func() { r.ok(l.Close()) })
	return l
}

// dial starts to connect, and delivers the outcome.
func (r rig) dial(ctx context.Context, to netip.AddrPort, data string) (*selfcheck.End, <-chan error) {
	r.Helper()
	e := r.end(r.client, clientAddr)
	c, err := r.client.Resolve(ctx, verbs.Route{Local: netip.AddrPortFrom(clientAddr, 0), Remote: to, TOS: dialTOS})
	r.ok(err)
	r.ok(e.Adopt(c))
	result := make(chan error, 1)
	go func() {
		_, err := c.Connect(ctx, verbs.Params{Data: []byte(data), Retries: 7, AckTimeout: 18})
		result <- err
	}()
	return e, result
}

func (r rig) next(e *selfcheck.End) verbs.Completion {
	r.Helper()
	c, err := e.Next(r.ctx, selfcheck.EventDriven)
	r.ok(err)
	return c
}

// do posts one signalled request and returns its status.
func (r rig) do(e *selfcheck.End, s verbs.Send) verbs.Status {
	r.Helper()
	s.ID, s.Signal, s.Key = 77, true, e.Region.Key()
	r.ok(e.QP.PostSend([]verbs.Send{s}))
	c := r.next(e)
	if c.ID != s.ID || c.QP != e.QP.Number() {
		r.Fatalf("unexpected completion %+v", c)
	}
	return c.Status
}

func (r rig) write(e *selfcheck.End, to verbs.Remote, n int) verbs.Status {
	r.Helper()
	copy(e.Memory, bytes.Repeat([]byte{0xee}, n))
	return r.do(e, verbs.Send{Op: verbs.OpWrite, Data: e.Memory[:n], Remote: to})
}

func (r rig) grant(e *selfcheck.End, sink []byte) verbs.Remote {
	r.Helper()
	w, err := e.QP.NewWindow()
	r.ok(err)
	remote, err := w.Aim(sink, e.Region.Key())
	r.ok(err)
	if status := r.do(e, verbs.Send{Op: verbs.OpGrant, Window: w}); status != verbs.Success {
		r.Fatal(status)
	}
	return remote
}

func (r rig) untouched(e *selfcheck.End) {
	r.Helper()
	if i := bytes.IndexByte(e.Memory, 0xee); i >= 0 {
		r.Fatalf("the peer wrote to byte %d", i)
	}
}

// echo proves that a connection works.
func (r rig) echo(from, to *selfcheck.End) {
	r.Helper()
	r.ok(to.QP.PostRecv([]verbs.Recv{{ID: 5, Key: to.Region.Key(), Data: to.Memory[:64]}}))
	if status := r.do(from, verbs.Send{Data: []byte("hello"), Inline: true}); status != verbs.Success {
		r.Fatal(status)
	}
	if c := r.next(to); c.ID != 5 || c.Err() != nil || string(to.Memory[:c.Bytes]) != "hello" {
		r.Fatalf("received %+v", c)
	}
}

func (r rig) ended(c verbs.Conn, kind error) {
	r.Helper()
	select {
	case <-c.Done():
		r.want(c.Err(), kind)
	case <-r.ctx.Done():
		r.Fatal("the connection did not end")
	}
}

func testSelfCheck(r rig) {
	steps := selfcheck.Run(r.ctx, r.client, clientAddr)
	if last := steps[len(steps)-1]; last.Err != nil || last.Name != "disconnect and release" {
		r.Fatalf("%s: %v", last.Name, last.Err)
	}
}

func testReject(r rig) {
	l := r.listen()
	client, result := r.dial(r.ctx, l.Addr(), "knock")
	c, data, err := l.Next()
	r.ok(err)
	if len(data) != verbs.MaxConnectData || !bytes.HasPrefix(data, []byte("knock\x00")) ||
		c.RemoteAddr() != client.Conn.LocalAddr() || c.LocalAddr() != l.Addr() {
		r.Errorf("request %q from %v to %v", data, c.RemoteAddr(), c.LocalAddr())
	}
	r.want(c.Reject(make([]byte, verbs.MaxRejectData+1)), verbs.ErrBadRequest)
	r.ok(c.Reject([]byte("go away")))
	r.ok(c.Close())
	got, _ := errors.AsType[*verbs.ConnError](<-result)
	if got == nil || got.Reason != verbs.ReasonConsumer || len(got.Data) != verbs.MaxRejectData || !bytes.HasPrefix(got.Data, []byte("go away\x00")) {
		r.Fatalf("got %+v", got)
	}
	r.ended(client.Conn, verbs.ErrRejected)

	r.ok(l.Close())
	_, _, err = l.Next()
	r.want(err, verbs.ErrClosed)
	release, err := r.server.Reserve(l.Addr())
	r.ok(err)
	defer release()
	_, result = r.dial(r.ctx, l.Addr(), "")
	if got, _ = errors.AsType[*verbs.ConnError](<-result); got == nil || got.Reason != verbs.ReasonNoListener {
		r.Fatalf("got %+v", got)
	}
}

func testPorts(r rig) {
	l := r.listen()
	_, err := r.server.Listen(l.Addr())
	r.want(err, verbs.ErrAddrInUse)
	_, err = r.server.Reserve(l.Addr())
	r.want(err, verbs.ErrAddrInUse)
	for _, foreign := range []string{"10.0.0.99", "127.0.0.1", "0.0.0.0", "fd00::1"} {
		addr := netip.MustParseAddr(foreign)
		_, _, err = r.server.Device(addr)
		r.want(err, verbs.ErrNoDevice)
		_, err = r.server.Listen(netip.AddrPortFrom(addr, 987))
		r.want(err, verbs.ErrNoDevice)
	}
	users, err := r.server.Endpoints(serverAddr)
	r.ok(err)
	if want := []verbs.Endpoint{{Local: l.Addr(), Listening: true, PID: os.Getpid()}}; !slices.Equal(users, want) {
		r.Errorf("users are %+v, want %+v", users, want)
	}
	client, _ := r.pair()
	users, err = r.client.Endpoints(clientAddr)
	r.ok(err)
	if want := []verbs.Endpoint{{Local: client.Conn.LocalAddr(), Remote: client.Conn.RemoteAddr(), PID: os.Getpid()}}; !slices.Equal(users, want) {
		r.Errorf("users are %+v, want %+v", users, want)
	}
	d, port, err := r.client.Device(clientAddr)
	r.ok(err)
	if active, err := d.PortActive(port); !active || err != nil || d != client.Conn.Device() {
		r.Errorf("port %d: active %v, %v", port, active, err)
	}
}

func testPrivilegedSource(r rig) {
	release, err := r.client.Reserve(netip.AddrPortFrom(clientAddr, 1023))
	r.ok(err)
	defer release()
	for range 2 {
		c, err := r.client.Resolve(r.ctx, verbs.Route{
			Local: netip.AddrPortFrom(clientAddr, 0), Remote: netip.AddrPortFrom(serverAddr, 1022), Privileged: true,
		})
		r.ok(err)
		defer c.Close()
		if want := netip.AddrPortFrom(clientAddr, 1021); c.LocalAddr() != want {
			r.Errorf("the source is %v, want %v", c.LocalAddr(), want)
		}
	}
}

func testDisconnect(r rig) {
	client, server := r.pair()
	r.echo(server, client)
	r.ok(server.QP.PostRecv([]verbs.Recv{{ID: 9, Key: server.Region.Key(), Data: server.Memory[:8]}}))
	r.ok(client.Conn.Disconnect())
	r.ended(client.Conn, verbs.ErrDisconnected)
	r.ended(server.Conn, verbs.ErrDisconnected)
	r.ok(server.Conn.Disconnect())
	if c := r.next(server); c.ID != 9 || c.Status != verbs.Flushed {
		r.Errorf("got %+v, want a flush", c)
	}
	r.want(server.CQ.Close(), verbs.ErrBadRequest)
	r.ok(server.Conn.Close())
	r.want(server.QP.PostSend([]verbs.Send{{}}), verbs.ErrClosed)
	r.want(server.QP.PostRecv([]verbs.Recv{{Data: server.Memory}}), verbs.ErrClosed)
	r.want(server.QP.Fail(), verbs.ErrClosed)
	_, err := server.QP.NewWindow()
	r.want(err, verbs.ErrClosed)
}

func testCancelConnect(r rig) {
	l := r.listen()
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	_, cancelled := r.dial(ctx, l.Addr(), "")
	other, closed := r.dial(r.ctx, l.Addr(), "")
	for range 2 {
		c, _, err := l.Next()
		r.ok(err)
		defer c.Close()
	}
	cancel()
	r.want(<-cancelled, context.Canceled)
	r.ok(other.Conn.Close())
	r.want(<-closed, verbs.ErrClosed)
}

func testBadRequests(r rig) {
	client, server := r.pair()
	foreign, err := server.QP.NewWindow()
	r.ok(err)
	_, err = foreign.Aim(nil, server.Region.Key())
	r.want(err, verbs.ErrBadRequest)
	for _, bad := range []verbs.Send{
		{Data: make([]byte, selfcheck.MaxInline+1), Inline: true},
		{Op: verbs.OpRevoke + 1},
		{Op: verbs.OpGrant},
		{Op: verbs.OpGrant, Window: foreign},
	} {
		r.want(client.QP.PostSend([]verbs.Send{{Signal: true}, bad}), verbs.ErrBadRequest)
	}
	r.want(client.QP.PostSend(make([]verbs.Send, 4*selfcheck.QueueDepth)), verbs.ErrQueueFull)
	good := verbs.Recv{ID: 1, Key: server.Region.Key(), Data: server.Memory[64:128]}
	r.want(server.QP.PostRecv([]verbs.Recv{good, {}}), verbs.ErrBadRequest)
	r.want(server.QP.PostRecv(slices.Repeat([]verbs.Recv{good}, 4*selfcheck.QueueDepth)), verbs.ErrQueueFull)
	_, err = client.Device.NewCQ(client.Device.Info().MaxCQ+1, 0)
	r.want(err, verbs.ErrBadRequest)
	r.echo(client, server) // nothing of a refused batch was queued

	r.ok(client.QP.PostSend([]verbs.Send{{ID: 3, Key: client.Region.Key() ^ 1, Data: client.Memory[:8]}}))
	if c := r.next(client); c.ID != 3 || c.Status != verbs.LocalProtection && c.Status != verbs.LocalOperation {
		r.Errorf("a send with a wrong key gave %+v", c)
	}
}

// A peer may write to the sink of its own transfer, and nowhere else.
func testWindowBounds(r rig) {
	const at, size = 4000, 5000
	for _, attempt := range []func(server *selfcheck.End, sink verbs.Remote) (verbs.Remote, int){
		func(_ *selfcheck.End, sink verbs.Remote) (verbs.Remote, int) { return sink, size + 1 },
		func(_ *selfcheck.End, sink verbs.Remote) (verbs.Remote, int) {
			return verbs.Remote{Addr: sink.Addr - 1, Key: sink.Key}, 1
		},
		func(_ *selfcheck.End, sink verbs.Remote) (verbs.Remote, int) {
			return verbs.Remote{Addr: sink.Addr + size, Key: sink.Key}, 1
		},
		func(server *selfcheck.End, _ verbs.Remote) (verbs.Remote, int) {
			return verbs.Remote{Addr: server.Region.Remote(server.Memory).Addr, Key: server.Region.Key()}, 1
		},
	} {
		client, server := r.pair()
		to, n := attempt(server, r.grant(server, server.Memory[at:at+size]))
		if status := r.write(client, to, n); status != verbs.RemoteAccess {
			r.Errorf("a write of %d bytes to %+v gave %v", n, to, status)
		}
		r.untouched(server)
		r.ok(errors.Join(client.Close(), server.Close()))
	}
}

func testCloseShutsWindows(r rig) {
	_, first := r.pair()
	sink := r.grant(first, first.Memory[:100])
	r.ok(first.Conn.Close())
	client, _ := r.pair()
	if status := r.write(client, sink, 100); status != verbs.RemoteAccess {
		r.Errorf("a write with the key of a closed connection gave %v", status)
	}
	r.untouched(first)
}

func testOpenRegion(r rig) {
	client, server := r.pair()
	open, err := server.Device.Register(server.Memory[:8192], verbs.RemoteWrite)
	r.ok(err)
	to := open.Remote(server.Memory[5000:])
	if status := r.write(client, to, 10); status != verbs.Success {
		r.Fatal(status)
	}
	if server.Memory[4999] != 0 || server.Memory[5000] != 0xee || server.Memory[5009] != 0xee || server.Memory[5010] != 0 {
		r.Errorf("wrote %x", server.Memory[4999:5011])
	}
	r.ok(open.Close())
	r.ok(open.Close())
	if status := r.write(client, to, 10); status != verbs.RemoteAccess {
		r.Errorf("a write to a closed region gave %v", status)
	}
}

// Closing a connection takes its completions out of a shared queue, and leaves the others in order.
func testCloseDropsLeftovers(r rig) {
	client, server := r.pair()
	client2 := r.end(r.client, clientAddr)
	server2 := &selfcheck.End{Stack: r.server, Addr: serverAddr, Memory: server.Memory, Region: server.Region, CQ: server.CQ}
	defer server2.Close()
	r.ok(selfcheck.Connect(r.ctx, client2, server2))
	for id := range uint64(12) {
		from, to := client, server
		if id%3 != 1 {
			from, to = client2, server2
		}
		r.ok(to.QP.PostRecv([]verbs.Recv{{ID: id, Key: to.Region.Key(), Data: to.Memory[:8]}}))
		r.want(r.do(from, verbs.Send{}), verbs.Success)
	}
	r.ok(server2.Conn.Close())
	for _, id := range []uint64{1, 4, 7, 10} {
		_, err := server.Expect(r.ctx, selfcheck.EventDriven, id)
		r.ok(err)
	}
	r.echo(client, server)
}

func testWakeAndClose(r rig) {
	cq := r.end(r.client, clientAddr).CQ
	cq.Wake()
	r.ok(cq.Wait())
	woke := make(chan error)
	go func() {
		for range 2 {
			woke <- cq.Wait()
		}
	}()
	cq.Wake()
	r.ok(<-woke)
	r.ok(cq.Close())
	r.want(<-woke, verbs.ErrClosed)
	_, err := cq.Poll(make([]verbs.Completion, 1))
	r.want(err, verbs.ErrClosed)
	r.want(cq.Arm(), verbs.ErrClosed)
}

func testNoAllocation(r rig) {
	client, server := r.pair()
	w, err := server.QP.NewWindow()
	r.ok(err)
	sends, recvs, done := make([]verbs.Send, 2), make([]verbs.Recv, 1), make([]verbs.Completion, 1)
	await := func(cq verbs.CQ) {
		for {
			r.ok(cq.Arm())
			cq.Wake()
			r.ok(cq.Wait())
			n, err := cq.Poll(done)
			r.ok(err)
			if n > 0 {
				r.ok(done[0].Err())
				return
			}
		}
	}
	transfer := func() {
		remote, err := w.Aim(server.Memory[:4096], server.Region.Key())
		r.ok(err)
		recvs[0] = verbs.Recv{Key: server.Region.Key(), Data: server.Memory[4096:8192]}
		r.ok(server.QP.PostRecv(recvs))
		sends[0] = verbs.Send{Op: verbs.OpGrant, Window: w, Signal: true}
		r.ok(server.QP.PostSend(sends[:1]))
		await(server.CQ)
		sends[0] = verbs.Send{Op: verbs.OpWrite, Key: client.Region.Key(), Data: client.Memory[:4096], Remote: remote}
		sends[1] = verbs.Send{Data: client.Memory[:60], Inline: true, Signal: true}
		r.ok(client.QP.PostSend(sends))
		await(client.CQ)
		await(server.CQ)
		sends[0] = verbs.Send{Op: verbs.OpRevoke, Window: w, Signal: true}
		r.ok(server.QP.PostSend(sends[:1]))
		await(server.CQ)
	}
	if n := testing.AllocsPerRun(50, transfer); n > 0 && !r.allocates && !testenv.Race {
		r.Errorf("a transfer allocates %v times", n)
	}
}

func testStackClose(r rig) {
	client, server := r.pair()
	l := r.listen()
	r.ok(r.server.Close())
	r.ended(server.Conn, verbs.ErrClosed)
	r.ended(client.Conn, verbs.ErrDisconnected)
	r.want(server.CQ.Wait(), verbs.ErrClosed)
	_, _, err := l.Next()
	r.want(err, verbs.ErrClosed)
	_, _, err = r.server.Device(serverAddr)
	r.want(err, verbs.ErrClosed)
	server.Memory[0] = 1 // it outlives the stack
}
