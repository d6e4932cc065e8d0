package selfcheck

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"runtime"
	"slices"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// An End is one side of a connection, with all that it needs.
type End struct {
	Stack  verbs.Stack
	Addr   netip.Addr
	Device verbs.Device
	Memory []byte
	Region verbs.Region // over Memory
	CQ     verbs.CQ
	Conn   verbs.Conn
	QP     verbs.QP

	owned []io.Closer
}

// The sizes of an End. The queues are short, so that they soon wrap.
const (
	MemorySize = 2 * maxWrite
	QueueDepth = 16
	MaxInline  = 200
)

// Params are the terms on which Ends connect.
var Params = verbs.Params{Retries: 7, RNRRetries: 7}

// NewEnd prepares an End on the device that has an address.
func NewEnd(stack verbs.Stack, addr netip.Addr) (*End, error) {
	e := &End{Stack: stack, Addr: addr}
	if err := e.open(); err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

func (e *End) open() (err error) {
	if e.Device, _, err = e.Stack.Device(e.Addr); err != nil {
		return err
	}
	memory, err := e.Stack.Alloc(MemorySize, e.Device.Info().Node)
	if err != nil {
		return err
	}
	e.Memory, e.owned = memory.Bytes(), append(e.owned, memory)
	if e.Region, err = e.Device.Register(e.Memory, verbs.Local); err != nil {
		return err
	}
	e.owned = append(e.owned, e.Region)
	if e.CQ, err = e.Device.NewCQ(2*QueueDepth, 0); err != nil {
		return err
	}
	e.owned = append(e.owned, e.CQ)
	return nil
}

// Adopt makes c the End's connection, and gives it a queue pair.
func (e *End) Adopt(c verbs.Conn) (err error) {
	e.Conn, e.owned = c, append(e.owned, c)
	e.QP, err = c.NewQP(verbs.QPConfig{CQ: e.CQ, Sends: QueueDepth, Recvs: QueueDepth, Inline: MaxInline})
	return err
}

// Close releases all but the Stack.
func (e *End) Close() (err error) {
	for _, c := range slices.Backward(e.owned) {
		err = errors.Join(err, c.Close())
	}
	e.owned = nil
	return err
}

// Connect joins two Ends through a listener on a free port of the server's
// address. Private data goes both ways, and a stranger's request is refused.
func Connect(ctx context.Context, client, server *End) error {
	l, err := server.Stack.Listen(netip.AddrPortFrom(server.Addr, 0))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	p := Params
	p.Data = []byte(rand.Text())
	accepted := make(chan error, 1)
	go func() {
		err := server.accept(ctx, l, p)
		if err != nil {
			cancel(err)
		}
		accepted <- err
	}()
	stop := context.AfterFunc(ctx, func() { _ = l.Close() })
	defer stop()
	if err = client.dial(ctx, l.Addr(), p); err != nil {
		cancel(err)
	}
	if <-accepted != nil || err != nil {
		err = context.Cause(ctx)
	}
	return errors.Join(err, l.Close())
}

func (e *End) dial(ctx context.Context, remote netip.AddrPort, p verbs.Params) error {
	c, err := e.Stack.Resolve(ctx, verbs.Route{Local: netip.AddrPortFrom(e.Addr, 0), Remote: remote})
	if err != nil {
		return err
	}
	if err := e.Adopt(c); err != nil {
		return err
	}
	answer, err := c.Connect(ctx, p)
	if err == nil && !bytes.HasPrefix(answer, p.Data) {
		return errors.New("the private data of the answer is wrong")
	}
	return err
}

func (e *End) accept(ctx context.Context, l verbs.Listener, p verbs.Params) error {
	for {
		c, data, err := l.Next()
		if err != nil {
			return err
		}
		if !bytes.HasPrefix(data, p.Data) {
			_ = c.Close()
			continue
		}
		if err := e.Adopt(c); err != nil {
			return err
		}
		return c.Accept(ctx, p)
	}
}

// A Mode is a way to wait for completions.
type Mode bool

// The modes.
const (
	Polled      Mode = false
	EventDriven Mode = true
)

// Next returns the next completion, failed or not.
func (e *End) Next(ctx context.Context, mode Mode) (verbs.Completion, error) {
	var one [1]verbs.Completion
	for armed := false; ; {
		if n, err := e.CQ.Poll(one[:]); n > 0 || err != nil {
			return one[0], err
		}
		var err error
		switch {
		case ctx.Err() != nil:
			err = fmt.Errorf("no completion came: %w", context.Cause(ctx))
		case mode == Polled:
			runtime.Gosched()
		case armed:
			err = e.wait(ctx)
		default:
			err = e.CQ.Arm()
		}
		if armed = !armed; err != nil {
			return verbs.Completion{}, err
		}
	}
}

func (e *End) wait(ctx context.Context) error {
	defer context.AfterFunc(ctx, e.CQ.Wake)()
	err := e.CQ.Wait()
	if err == nil && ctx.Err() != nil {
		return fmt.Errorf("no completion event came: %w", context.Cause(ctx))
	}
	return err
}

// Expect takes the next completion, which must be the success of a request.
func (e *End) Expect(ctx context.Context, mode Mode, id uint64) (verbs.Completion, error) {
	c, err := e.Next(ctx, mode)
	switch {
	case err != nil:
		return c, fmt.Errorf("request %d: %w", id, err)
	case c.Status != verbs.Success:
		return c, fmt.Errorf("request %d: %w", c.ID, c.Err())
	case c.ID != id || c.QP != e.QP.Number():
		return c, fmt.Errorf("request %d of queue pair %#x completed in place of %d of %#x", c.ID, c.QP, id, e.QP.Number())
	}
	return c, nil
}
