//go:build linux && (amd64 || arm64)

package host_test

import (
	"context"
	"errors"
	"net/netip"
	"reflect"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/mlx5/mlx5test"
	"github.com/lnetgo/lnetgo/rdma/internal/selfcheck"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	suite "github.com/lnetgo/lnetgo/rdma/internal/verbssuite"
)

// onModel returns a rig of two model hosts, on which nothing may be left at the end.
func onModel(t *testing.T, o mlx5test.Options) (r suite.Rig, client, server *mlx5test.Host) {
	before := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, before) })
	fabric := mlx5test.NewFabric(t)
	client, server = fabric.Host(o, suite.ClientAddr), fabric.Host(o, suite.ServerAddr)
	r = suite.NewRig(t, client.Stack(), server.Stack())
	r.Allocates = o.NoWindows
	t.Cleanup(func() {
		for _, h := range []*mlx5test.Host{client, server} {
			if live := h.Live(); live != (mlx5test.Live{}) {
				t.Errorf("left over: %+v", live)
			}
		}
	})
	return r, client, server
}

func TestOnModel(t *testing.T) {
	for name, o := range map[string]mlx5test.Options{
		"RoCE":        {},
		"InfiniBand":  {InfiniBand: true},
		"WrappedOnly": {Generation: mlx5test.WrappedOnly, NoWindows: true},
		"WriteOnly":   {Generation: mlx5test.WriteOnly, InfiniBand: true, CQEVersion0: true},
	} {
		t.Run(name, func(t *testing.T) {
			suite.Run(t, func(t *testing.T) suite.Rig {
				r, _, _ := onModel(t, o)
				return r
			})
		})
	}
}

func TestOtherDriver(t *testing.T) {
	r, _, _ := onModel(t, mlx5test.Options{Driver: abi.DriverMLX4})
	_, err := r.Server.Listen(netip.AddrPortFrom(suite.ServerAddr, 987))
	r.WantText(err, verbs.ErrUnsupportedDriver, "mlx5_0 is driven by driver2", "ConnectX-4", "rxe")
}

func TestDoorbellPageOutOfReach(t *testing.T) {
	r, _, _ := onModel(t, mlx5test.Options{UARsTaken: 1 << 16})
	if _, _, err := r.Client.Device(suite.ClientAddr); err == nil || !strings.Contains(err.Error(), "doorbell page 65601") {
		t.Errorf("got %v", err)
	}
}

func TestMemlockOnRings(t *testing.T) {
	r, _, _ := onModel(t, mlx5test.Options{Memlock: 3 << 20})
	e := r.End(r.Client, suite.ClientAddr)
	_, err := e.Device.NewCQ(1<<15, 0)
	r.WantText(err, verbs.ErrMemlock, "3072 KiB", "ulimit -l")
	c, err := r.Client.Resolve(r.Ctx, verbs.Route{Remote: netip.AddrPortFrom(suite.ServerAddr, 987)})
	r.OK(err)
	defer c.Close()
	_, err = c.NewQP(verbs.QPConfig{CQ: e.CQ, Sends: e.Device.Info().MaxSends, Recvs: 1})
	r.Want(err, verbs.ErrMemlock)
}

func TestTuningReachesTheAdapter(t *testing.T) {
	for generation, relaxed := range map[mlx5test.Generation]int{mlx5test.Current: 1, mlx5test.WrappedOnly: 0} {
		r, dialer, listener := onModel(t, mlx5test.Options{Generation: generation})
		l := r.Listen()
		client, connected := r.Dial(r.Ctx, l.Addr(), "")
		c, _, err := l.Next()
		r.OK(err)
		r.OK(r.End(r.Server, suite.ServerAddr).Adopt(c))
		r.OK(errors.Join(c.Accept(r.Ctx, selfcheck.Params), <-connected))
		want := mlx5test.Tuning{Vectors: []int{0}, TrafficClasses: []uint8{suite.DialTOS}, RelaxedRegions: relaxed}
		if got := listener.Tuning(); !reflect.DeepEqual(got, want) {
			t.Errorf("the listener has %+v, want %+v", got, want)
		}

		cq, err := client.Device.NewCQ(1, client.Device.Info().Vectors+3)
		r.OK(err)
		want.Vectors = []int{0, 3}
		if got := dialer.Tuning(); !reflect.DeepEqual(got, want) {
			t.Errorf("the dialer has %+v, want %+v", got, want)
		}
		r.OK(cq.Close())
	}
}

func TestPortEvents(t *testing.T) {
	r, host, _ := onModel(t, mlx5test.Options{})
	client, _ := r.Pair()
	events := make(chan verbs.Event, 2)
	defer client.Device.Watch(func(e verbs.Event) { events <- e })()
	host.SetLink(false)
	if active, _ := client.Device.PortActive(1); active || <-events != (verbs.Event{Kind: verbs.PortDown, Port: 1}) {
		t.Error("the port is not reported down")
	}
	_, err := r.Client.Resolve(r.Ctx, verbs.Route{Remote: netip.AddrPortFrom(suite.ServerAddr, 987)})
	r.Want(err, verbs.ErrAddr)
	if status := r.Do(client, verbs.Send{}); status != verbs.RetriesExceeded {
		t.Errorf("a send gave %v", status)
	}
	host.SetLink(true)
	if e := <-events; e != (verbs.Event{Kind: verbs.PortUp, Port: 1}) {
		t.Errorf("got %+v", e)
	}
}

// checkRemoval has the server's device removed under a connection, a listener and a waiter.
func checkRemoval(r suite.Rig, remove func()) {
	client, server := r.Pair()
	r.Grant(server, server.Memory[:100])
	l := r.Listen()
	events, waited := make(chan verbs.Event, 8), make(chan error, 1)
	defer server.Device.Watch(func(e verbs.Event) { events <- e })()
	go func() {
		_, err := server.Next(r.Ctx, selfcheck.EventDriven)
		waited <- err
	}()
	removed := make(chan struct{})
	go func() {
		defer close(removed)
		remove()
	}()
	r.Want(<-waited, verbs.ErrDeviceGone)
	<-server.Conn.Done() // the peer, if it was on the same device, may have hung up first
	_, _, err := l.Next()
	r.Want(err, verbs.ErrDeviceGone)
	for (<-events).Kind != verbs.DeviceRemoved {
	}
	_, err = server.Device.Register(server.Memory, verbs.Local)
	r.Want(err, verbs.ErrDeviceGone)
	r.OK(errors.Join(server.Close(), client.Close(), r.Client.Close()))
	<-removed // with the server's stack still open
	_, _, err = r.Server.Device(suite.ServerAddr)
	r.Want(err, verbs.ErrNoDevice)
}

func TestDeviceRemoval(t *testing.T) {
	r, _, host := onModel(t, mlx5test.Options{})
	checkRemoval(r, host.Remove)
}

func TestOverrun(t *testing.T) {
	r, host, _ := onModel(t, mlx5test.Options{})
	client, _ := r.Pair()
	for range 4*selfcheck.QueueDepth + 1 {
		host.Misreport(client.QP.Number(), 1, false)
	}
	r.Want(client.CQ.Wait(), verbs.ErrOverrun)
}

func TestUnexpectedCompletions(t *testing.T) {
	r, host, _ := onModel(t, mlx5test.Options{})
	client, server := r.Pair()
	r.Echo(client, server)
	own := client.QP.Number()
	for _, name := range []uint32{own, 0x123456} {
		for _, receive := range []bool{false, true} {
			host.Misreport(own, name, receive)
			if c := r.Next(client); c.Status != verbs.UnexpectedCompletion || c.QP != name || c.ID != 0 {
				t.Errorf("got %+v", c)
			}
		}
	}
	r.Echo(client, server)
	r.Echo(server, client)
}

func TestAccessFaultEndsTheConnection(t *testing.T) {
	r, _, _ := onModel(t, mlx5test.Options{})
	client, server := r.Pair()
	r.Want(r.Write(client, verbs.Remote{}, 1), verbs.RemoteAccess)
	r.Ended(server.Conn, verbs.ErrQueuePair)
}

// The peer is established while we still wait for its confirmation. Giving up
// must reach it as a disconnection; the model fails the test on a reject.
func TestNoRejectAfterAccept(t *testing.T) {
	r, _, _ := onModel(t, mlx5test.Options{LoseConfirmations: true})
	l := r.Listen()
	client, connected := r.Dial(r.Ctx, l.Addr(), "")
	c, _, err := l.Next()
	r.OK(err)
	r.OK(r.End(r.Server, suite.ServerAddr).Adopt(c))
	ctx, cancel := context.WithCancel(r.Ctx)
	go func() {
		defer cancel()
		if err := <-connected; err != nil {
			t.Error(err)
		}
	}()
	r.Want(c.Accept(ctx, selfcheck.Params), context.Canceled)
	r.OK(c.Close())
	r.Ended(client.Conn, verbs.ErrDisconnected)
}

func TestSelfCheckNamesTheStepAndSyndrome(t *testing.T) {
	r, host, _ := onModel(t, mlx5test.Options{})
	steps := selfcheck.Run(r.Ctx, faultyStack{r.Client, host}, suite.ClientAddr)
	last := steps[len(steps)-1]
	r.WantText(last.Err, verbs.LocalOperation, "refused the queue entry", "vendor syndrome 0x82")
	if last.Name != "sends, polled" {
		t.Errorf("the failing step is %q", last.Name)
	}
}

// A faultyStack's outgoing connections fail their first send.
type faultyStack struct {
	verbs.Stack
	host *mlx5test.Host
}

type faultyConn struct {
	verbs.Conn
	host *mlx5test.Host
}

func (s faultyStack) Resolve(ctx context.Context, r verbs.Route) (verbs.Conn, error) {
	c, err := s.Stack.Resolve(ctx, r)
	return faultyConn{c, s.host}, err
}

func (c faultyConn) NewQP(config verbs.QPConfig) (verbs.QP, error) {
	q, err := c.Conn.NewQP(config)
	if err == nil {
		c.host.FailNext(q.Number(), 0x02)
	}
	return q, err
}
