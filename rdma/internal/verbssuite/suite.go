// Package verbssuite tests an implementation of package verbs against its contract.
package verbssuite

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/rdma/internal/selfcheck"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// Run runs what must hold on every device.
func Run(t *testing.T, open func(*testing.T) Rig) {
	for name, test := range map[string]func(Rig){
		"SelfCheck":          SelfCheck,
		"Reject":             testReject,
		"Ports":              Ports,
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

// SelfCheck runs the check that users run.
func SelfCheck(r Rig) {
	steps := selfcheck.Run(r.Ctx, r.Client, ClientAddr)
	if last := steps[len(steps)-1]; last.Err != nil || last.Name != "disconnect and release" {
		r.Fatalf("%s: %v", last.Name, last.Err)
	}
}

func testReject(r Rig) {
	l := r.Listen()
	client, result := r.Dial(r.Ctx, l.Addr(), "knock")
	c, data, err := l.Next()
	r.OK(err)
	if len(data) != verbs.MaxConnectData || !bytes.HasPrefix(data, []byte("knock\x00")) ||
		c.RemoteAddr() != client.Conn.LocalAddr() || c.LocalAddr() != l.Addr() {
		r.Errorf("request %q from %v to %v", data, c.RemoteAddr(), c.LocalAddr())
	}
	r.Want(c.Reject(make([]byte, verbs.MaxRejectData+1)), verbs.ErrBadRequest)
	r.OK(c.Reject([]byte("go away")))
	r.OK(c.Close())
	got, _ := errors.AsType[*verbs.ConnError](<-result)
	if got == nil || got.Reason != verbs.ReasonConsumer || len(got.Data) != verbs.MaxRejectData || !bytes.HasPrefix(got.Data, []byte("go away\x00")) {
		r.Fatalf("got %+v", got)
	}
	r.Ended(client.Conn, verbs.ErrRejected)

	r.OK(l.Close())
	_, _, err = l.Next()
	r.Want(err, verbs.ErrClosed)
	release, err := r.Server.Reserve(l.Addr())
	r.OK(err)
	defer release()
	_, result = r.Dial(r.Ctx, l.Addr(), "")
	if got, _ = errors.AsType[*verbs.ConnError](<-result); got == nil || got.Reason != verbs.ReasonNoListener {
		r.Fatalf("got %+v", got)
	}
}

// Ports checks who may hold a port, and that its users are listed.
func Ports(r Rig) {
	l := r.Listen()
	_, err := r.Server.Listen(l.Addr())
	r.Want(err, verbs.ErrAddrInUse)
	_, err = r.Server.Reserve(l.Addr())
	r.Want(err, verbs.ErrAddrInUse)
	for _, foreign := range []string{"10.0.0.99", "127.0.0.1", "0.0.0.0", "fd00::1"} {
		addr := netip.MustParseAddr(foreign)
		if addr.IsLoopback() && r.Loopback {
			continue
		}
		_, _, err = r.Server.Device(addr)
		r.Want(err, verbs.ErrNoDevice)
		_, err = r.Server.Listen(netip.AddrPortFrom(addr, 987))
		r.Want(err, verbs.ErrNoDevice)
	}
	users, err := r.Server.Endpoints(ServerAddr)
	r.OK(err)
	if want := []verbs.Endpoint{{Local: l.Addr(), Listening: true, PID: os.Getpid()}}; !slices.Equal(users, want) {
		r.Errorf("users are %+v, want %+v", users, want)
	}
	client, _ := r.Pair()
	users, err = r.Client.Endpoints(ClientAddr)
	r.OK(err)
	if want := []verbs.Endpoint{{Local: client.Conn.LocalAddr(), Remote: client.Conn.RemoteAddr(), PID: os.Getpid()}}; !slices.Equal(users, want) {
		r.Errorf("users are %+v, want %+v", users, want)
	}
	d, port, err := r.Client.Device(ClientAddr)
	r.OK(err)
	if active, err := d.PortActive(port); !active || err != nil || d != client.Conn.Device() {
		r.Errorf("port %d: active %v, %v", port, active, err)
	}
}

func testPrivilegedSource(r Rig) {
	release, err := r.Client.Reserve(netip.AddrPortFrom(ClientAddr, 1023))
	r.OK(err)
	defer release()
	for range 2 {
		c, err := r.Client.Resolve(r.Ctx, verbs.Route{
			Local: netip.AddrPortFrom(ClientAddr, 0), Remote: netip.AddrPortFrom(ServerAddr, 1022), Privileged: true,
		})
		r.OK(err)
		defer c.Close()
		if source := c.LocalAddr(); source.Addr() != ClientAddr || source.Port() < 512 || source.Port() > 1021 {
			r.Errorf("the source is %v, want a port from 512 that is neither reserved nor the peer's", source)
		}
	}
}

func testDisconnect(r Rig) {
	client, server := r.Pair()
	r.Echo(server, client)
	r.OK(server.QP.PostRecv([]verbs.Recv{{ID: 9, Key: server.Region.Key(), Data: server.Memory[:8]}}))
	r.OK(client.Conn.Disconnect())
	r.Ended(client.Conn, verbs.ErrDisconnected)
	r.Ended(server.Conn, verbs.ErrDisconnected)
	r.OK(server.Conn.Disconnect())
	if c := r.Next(server); c.ID != 9 || c.Status != verbs.Flushed {
		r.Errorf("got %+v, want a flush", c)
	}
	r.Want(server.CQ.Close(), verbs.ErrBadRequest)
	r.OK(server.Conn.Close())
	r.Want(server.QP.PostSend([]verbs.Send{{}}), verbs.ErrClosed)
	r.Want(server.QP.PostRecv([]verbs.Recv{{Data: server.Memory}}), verbs.ErrClosed)
	r.Want(server.QP.Fail(), verbs.ErrClosed)
	_, err := server.QP.NewWindow()
	r.Want(err, verbs.ErrClosed)
}

func testCancelConnect(r Rig) {
	l := r.Listen()
	ctx, cancel := context.WithCancel(r.Ctx)
	defer cancel()
	_, cancelled := r.Dial(ctx, l.Addr(), "")
	other, closed := r.Dial(r.Ctx, l.Addr(), "")
	for range 2 {
		c, _, err := l.Next()
		r.OK(err)
		defer c.Close()
	}
	cancel()
	r.Want(<-cancelled, context.Canceled)
	r.OK(other.Conn.Close())
	r.Want(<-closed, verbs.ErrClosed)
}

func testBadRequests(r Rig) {
	client, server := r.Pair()
	foreign, err := server.QP.NewWindow()
	r.OK(err)
	_, err = foreign.Aim(nil, server.Region.Key())
	r.Want(err, verbs.ErrBadRequest)
	for _, bad := range []verbs.Send{
		{Data: make([]byte, selfcheck.MaxInline+1), Inline: true},
		{Op: verbs.OpRevoke + 1},
		{Op: verbs.OpGrant},
		{Op: verbs.OpGrant, Window: foreign},
	} {
		r.Want(client.QP.PostSend([]verbs.Send{{Signal: true}, bad}), verbs.ErrBadRequest)
	}
	r.Want(client.QP.PostSend(make([]verbs.Send, 4*selfcheck.QueueDepth)), verbs.ErrQueueFull)
	good := verbs.Recv{ID: 1, Key: server.Region.Key(), Data: server.Memory[64:128]}
	r.Want(server.QP.PostRecv([]verbs.Recv{good, {}}), verbs.ErrBadRequest)
	r.Want(server.QP.PostRecv(slices.Repeat([]verbs.Recv{good}, 4*selfcheck.QueueDepth)), verbs.ErrQueueFull)
	_, err = client.Device.NewCQ(client.Device.Info().MaxCQ+1, 0)
	r.Want(err, verbs.ErrBadRequest)
	r.Echo(client, server) // nothing of a refused batch was queued

	r.OK(client.QP.PostSend([]verbs.Send{{ID: 3, Key: client.Region.Key() ^ 1, Data: client.Memory[:8]}}))
	if c := r.Next(client); c.ID != 3 || c.Status != verbs.LocalProtection && c.Status != verbs.LocalOperation {
		r.Errorf("a send with a wrong key gave %+v", c)
	}
}

// A peer may write to the sink of its own transfer, and nowhere else.
func testWindowBounds(r Rig) {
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
		client, server := r.Pair()
		to, n := attempt(server, r.Grant(server, server.Memory[at:at+size]))
		if status := r.Write(client, to, n); status != verbs.RemoteAccess {
			r.Errorf("a write of %d bytes to %+v gave %v", n, to, status)
		}
		r.Untouched(server)
		r.OK(errors.Join(client.Close(), server.Close()))
	}
}

func testCloseShutsWindows(r Rig) {
	_, first := r.Pair()
	sink := r.Grant(first, first.Memory[:100])
	r.OK(first.Conn.Close())
	client, _ := r.Pair()
	if status := r.Write(client, sink, 100); status != verbs.RemoteAccess {
		r.Errorf("a write with the key of a closed connection gave %v", status)
	}
	r.Untouched(first)
}

func testOpenRegion(r Rig) {
	client, server := r.Pair()
	open, err := server.Device.Register(server.Memory[:8192], verbs.RemoteWrite)
	r.OK(err)
	to := open.Remote(server.Memory[5000:])
	if status := r.Write(client, to, 10); status != verbs.Success {
		r.Fatal(status)
	}
	if server.Memory[4999] != 0 || server.Memory[5000] != 0xee || server.Memory[5009] != 0xee || server.Memory[5010] != 0 {
		r.Errorf("wrote %x", server.Memory[4999:5011])
	}
	r.OK(open.Close())
	r.OK(open.Close())
	if status := r.Write(client, to, 10); status != verbs.RemoteAccess {
		r.Errorf("a write to a closed region gave %v", status)
	}
}

// Closing a connection takes its completions out of a shared queue, and leaves the others in order.
func testCloseDropsLeftovers(r Rig) {
	client, server := r.Pair()
	client2 := r.End(r.Client, ClientAddr)
	server2 := &selfcheck.End{Stack: r.Server, Addr: ServerAddr, Memory: server.Memory, Region: server.Region, CQ: server.CQ}
	defer server2.Close()
	r.OK(selfcheck.Connect(r.Ctx, client2, server2))
	for id := range uint64(12) {
		from, to := client, server
		if id%3 != 1 {
			from, to = client2, server2
		}
		r.OK(to.QP.PostRecv([]verbs.Recv{{ID: id, Key: to.Region.Key(), Data: to.Memory[:8]}}))
		r.Want(r.Do(from, verbs.Send{}), verbs.Success)
	}
	r.OK(server2.Conn.Close())
	for _, id := range []uint64{1, 4, 7, 10} {
		_, err := server.Expect(r.Ctx, selfcheck.EventDriven, id)
		r.OK(err)
	}
	r.Echo(client, server)
}

func testWakeAndClose(r Rig) {
	cq := r.End(r.Client, ClientAddr).CQ
	cq.Wake()
	r.OK(cq.Wait())
	woke := make(chan error)
	go func() {
		for range 2 {
			woke <- cq.Wait()
		}
	}()
	cq.Wake()
	r.OK(<-woke)
	r.OK(cq.Close())
	r.Want(<-woke, verbs.ErrClosed)
	_, err := cq.Poll(make([]verbs.Completion, 1))
	r.Want(err, verbs.ErrClosed)
	r.Want(cq.Arm(), verbs.ErrClosed)
}

func testNoAllocation(r Rig) {
	client, server := r.Pair()
	w, err := server.QP.NewWindow()
	r.OK(err)
	sends, recvs, done := make([]verbs.Send, 2), make([]verbs.Recv, 1), make([]verbs.Completion, 1)
	await := func(cq verbs.CQ) {
		for {
			r.OK(cq.Arm())
			cq.Wake()
			r.OK(cq.Wait())
			n, err := cq.Poll(done)
			r.OK(err)
			if n > 0 {
				r.OK(done[0].Err())
				return
			}
		}
	}
	transfer := func() {
		remote, err := w.Aim(server.Memory[:4096], server.Region.Key())
		r.OK(err)
		recvs[0] = verbs.Recv{Key: server.Region.Key(), Data: server.Memory[4096:8192]}
		r.OK(server.QP.PostRecv(recvs))
		sends[0] = verbs.Send{Op: verbs.OpGrant, Window: w, Signal: true}
		r.OK(server.QP.PostSend(sends[:1]))
		await(server.CQ)
		sends[0] = verbs.Send{Op: verbs.OpWrite, Key: client.Region.Key(), Data: client.Memory[:4096], Remote: remote}
		sends[1] = verbs.Send{Data: client.Memory[:60], Inline: true, Signal: true}
		r.OK(client.QP.PostSend(sends))
		await(client.CQ)
		await(server.CQ)
		sends[0] = verbs.Send{Op: verbs.OpRevoke, Window: w, Signal: true}
		r.OK(server.QP.PostSend(sends[:1]))
		await(server.CQ)
	}
	if n := testing.AllocsPerRun(50, transfer); n > 0 && !r.Allocates && !testenv.Race {
		r.Errorf("a transfer allocates %v times", n)
	}
}

func testStackClose(r Rig) {
	client, server := r.Pair()
	l := r.Listen()
	r.OK(r.Server.Close())
	r.Ended(server.Conn, verbs.ErrClosed)
	r.Ended(client.Conn, verbs.ErrDisconnected)
	r.Want(server.CQ.Wait(), verbs.ErrClosed)
	_, _, err := l.Next()
	r.Want(err, verbs.ErrClosed)
	_, _, err = r.Server.Device(ServerAddr)
	r.Want(err, verbs.ErrClosed)
	server.Memory[0] = 1 // it outlives the stack
}
