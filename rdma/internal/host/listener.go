//go:build linux && (amd64 || arm64)

package host

import (
	"net/netip"
	"sync"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/rdmacm"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// backlog bounds the requests that wait for Next. More are refused.
const backlog = 1024

type listener struct {
	stack    *stack
	tag      uint64
	id       rdmacm.ID
	device   *device
	addr     netip.AddrPort
	requests chan rdmacm.Event
	endState
	closeOnce sync.Once
}

// hold binds a port, without listening on it yet.
func (s *stack) hold(local netip.AddrPort, backlog int) (*listener, error) {
	l := &listener{stack: s, tag: s.tags.Add(1), requests: make(chan rdmacm.Event, backlog), endState: newEndState()}
	id, route, err := s.bind(l.tag, local)
	if err != nil {
		return nil, err
	}
	l.id, l.addr = id, route.SrcAddr.AddrPort()
	if l.device, err = s.deviceOf(route); err == nil {
		err = s.add(l.tag, l)
	}
	if err != nil {
		_ = id.Destroy()
		return nil, err
	}
	return l, nil
}

func (s *stack) Reserve(local netip.AddrPort) (func(), error) {
	l, err := s.hold(local, 0)
	if err != nil {
		return nil, err
	}
	return func() { _ = l.Close() }, nil
}

func (s *stack) Listen(local netip.AddrPort) (verbs.Listener, error) {
	l, err := s.hold(local, backlog)
	if err != nil {
		return nil, err
	}
	if err := l.id.Listen(backlog); err != nil {
		_ = l.Close()
		return nil, s.bindError(local, err)
	}
	return l, nil
}

func (l *listener) Addr() netip.AddrPort { return l.addr }

func (l *listener) handle(e rdmacm.Event) {
	switch e.Kind {
	case abi.CMEventDeviceRemoval:
		l.device.deviceLost(verbs.DeviceRemoved)
	case abi.CMEventAddrChange:
		l.device.announce(verbs.Event{Kind: verbs.AddressChanged})
	case abi.CMEventConnectRequest:
		select {
		case l.requests <- e:
		default:
			_ = e.ID.Destroy()
		}
		if l.Err() != nil { // Close may have emptied the queue already
			l.refuseWaiting()
		}
	}
}

func (l *listener) deviceLost(d *device) {
	if d == l.device {
		l.end(verbs.ErrDeviceGone)
	}
}

func (l *listener) Next() (verbs.Conn, []byte, error) {
	for l.Err() == nil {
		select {
		case <-l.Done():
		case e := <-l.requests:
			c, err := l.stack.newConn(l.stack.tags.Add(1), e.ID, requested)
			if err != nil {
				return nil, nil, err
			}
			if c.locate() == nil {
				return c, padded(e.Data, verbs.MaxConnectData), nil
			}
			_ = c.Close() // One bad request does not end the listener.
		}
	}
	return nil, nil, l.Err()
}

func (l *listener) refuseWaiting() {
	for {
		select {
		case e := <-l.requests:
			_ = e.ID.Destroy()
		default:
			return
		}
	}
}

func (l *listener) Close() (err error) {
	l.closeOnce.Do(func() {
		l.end(verbs.ErrClosed)
		err = wrap("destroy an rdma_cm id", l.id.Destroy())
		l.refuseWaiting()
		l.stack.remove(l.tag)
	})
	return err
}

// An endState records the end of a connection or a listener, with the first reason given.
type endState struct {
	once *sync.Once
	done chan struct{}
	err  error
}

func newEndState() endState { return endState{once: new(sync.Once), done: make(chan struct{})} }

func (e *endState) end(reason error) {
	e.once.Do(func() {
		e.err = reason
		close(e.done)
	})
}

func (e *endState) Done() <-chan struct{} { return e.done }

func (e *endState) Err() error {
	select {
	case <-e.done:
		return e.err
	default:
		return nil
	}
}
