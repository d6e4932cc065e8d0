package verbssuite

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/rdma/internal/selfcheck"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// The addresses of a Rig.
var (
	ClientAddr = netip.MustParseAddr("10.0.0.1")
	ServerAddr = netip.MustParseAddr("10.0.0.2")
)

// DialTOS is the type of service that Dial asks for.
const DialTOS = 0x68

// A Rig is two stacks that reach each other.
type Rig struct {
	*testing.T
	Ctx            context.Context
	Client, Server verbs.Stack
	Loopback       bool // a loopback address has a device too
	Allocates      bool // the kernel is a model that allocates for each transfer
}

// NewRig returns a Rig whose stacks have ClientAddr and ServerAddr.
func NewRig(t *testing.T, client, server verbs.Stack) Rig {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	t.Cleanup(cancel)
	return Rig{T: t, Ctx: ctx, Client: client, Server: server}
}

// OK ends the test on an error.
func (r Rig) OK(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// Want ends the test unless err is of that kind.
func (r Rig) Want(err, kind error) {
	r.Helper()
	if !errors.Is(err, kind) {
		r.Fatalf("got %v, want %v", err, kind)
	}
}

// End returns an End that lasts as long as the test.
func (r Rig) End(s verbs.Stack, addr netip.Addr) *selfcheck.End {
	r.Helper()
	e, err := selfcheck.NewEnd(s, addr)
	r.OK(err)
	r.Cleanup(func() { r.OK(e.Close()) })
	return e
}

// Pair returns two connected Ends.
func (r Rig) Pair() (client, server *selfcheck.End) {
	r.Helper()
	client, server = r.End(r.Client, ClientAddr), r.End(r.Server, ServerAddr)
	r.OK(selfcheck.Connect(r.Ctx, client, server))
	return client, server
}

// Listen listens on a free port of the server.
func (r Rig) Listen() verbs.Listener {
	r.Helper()
	l, err := r.Server.Listen(netip.AddrPortFrom(ServerAddr, 0))
	r.OK(err)
	r.Cleanup(func() { r.OK(l.Close()) })
	return l
}

// Dial starts to connect, and delivers the outcome.
func (r Rig) Dial(ctx context.Context, to netip.AddrPort, data string) (*selfcheck.End, <-chan error) {
	r.Helper()
	e := r.End(r.Client, ClientAddr)
	c, err := r.Client.Resolve(ctx, verbs.Route{Local: netip.AddrPortFrom(ClientAddr, 0), Remote: to, TOS: DialTOS})
	r.OK(err)
	r.OK(e.Adopt(c))
	result := make(chan error, 1)
	go func() {
		_, err := c.Connect(ctx, verbs.Params{Data: []byte(data), Retries: 7, AckTimeout: 18})
		result <- err
	}()
	return e, result
}

// Next waits for a completion.
func (r Rig) Next(e *selfcheck.End) verbs.Completion {
	r.Helper()
	c, err := e.Next(r.Ctx, selfcheck.EventDriven)
	r.OK(err)
	return c
}

// Do posts one signalled request and returns its status.
func (r Rig) Do(e *selfcheck.End, s verbs.Send) verbs.Status {
	r.Helper()
	s.ID, s.Signal, s.Key = 77, true, e.Region.Key()
	r.OK(e.QP.PostSend([]verbs.Send{s}))
	c := r.Next(e)
	if c.ID != s.ID || c.QP != e.QP.Number() {
		r.Fatalf("unexpected completion %+v", c)
	}
	return c.Status
}

// Write writes n bytes of 0xee, and returns the status.
func (r Rig) Write(e *selfcheck.End, to verbs.Remote, n int) verbs.Status {
	r.Helper()
	copy(e.Memory, bytes.Repeat([]byte{0xee}, n))
	return r.Do(e, verbs.Send{Op: verbs.OpWrite, Data: e.Memory[:n], Remote: to})
}

// Grant opens a window on sink.
func (r Rig) Grant(e *selfcheck.End, sink []byte) verbs.Remote {
	r.Helper()
	w, err := e.QP.NewWindow()
	r.OK(err)
	remote, err := w.Aim(sink, e.Region.Key())
	r.OK(err)
	if status := r.Do(e, verbs.Send{Op: verbs.OpGrant, Window: w}); status != verbs.Success {
		r.Fatal(status)
	}
	return remote
}

// Untouched ends the test if a Write has reached e.
func (r Rig) Untouched(e *selfcheck.End) {
	r.Helper()
	if i := bytes.IndexByte(e.Memory, 0xee); i >= 0 {
		r.Fatalf("the peer wrote to byte %d", i)
	}
}

// Echo proves that a connection works.
func (r Rig) Echo(from, to *selfcheck.End) {
	r.Helper()
	r.OK(to.QP.PostRecv([]verbs.Recv{{ID: 5, Key: to.Region.Key(), Data: to.Memory[:64]}}))
	if status := r.Do(from, verbs.Send{Data: []byte("hello"), Inline: true}); status != verbs.Success {
		r.Fatal(status)
	}
	if c := r.Next(to); c.ID != 5 || c.Err() != nil || string(to.Memory[:c.Bytes]) != "hello" {
		r.Fatalf("received %+v", c)
	}
}

// Ended waits for a connection to end with that kind of error.
func (r Rig) Ended(c verbs.Conn, kind error) {
	r.Helper()
	select {
	case <-c.Done():
		r.Want(c.Err(), kind)
	case <-r.Ctx.Done():
		r.Fatal("the connection did not end")
	}
}

// WantText is Want for an error that must also mention some things.
func (r Rig) WantText(err, kind error, parts ...string) {
	r.Helper()
	r.Want(err, kind)
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			r.Errorf("%q does not mention %q", err, part)
		}
	}
}
