// Package verbs is the RDMA interface that o2iblnd is written against:
// connection management as rdma_cm has it, devices, registered memory, and
// reliable queue pairs that send and write.
//
// It is portable and holds no implementation. Package host gives the real one.
//
// # Rules for every method
//
// Everything is safe for concurrent use, Close included, unless a comment says
// otherwise. Close may be called again and then does nothing; other methods
// return [ErrClosed] after it. A method blocks on the network only if it takes
// a context or says so, but whatever creates or closes an object is a slow
// system call. The data path ([QP.PostSend], [QP.PostRecv], [Window.Aim],
// [CQ.Poll], [CQ.Arm], [CQ.Wait] and [CQ.Wake]) allocates nothing.
//
// Objects are closed from the leaves: a [Conn], which takes its [QP] and its
// windows with it; then each [CQ] and [Region]; then [Memory]; then the [Stack].
//
// # A connection
//
//	active                            passive
//	c := stack.Resolve(...)           l := stack.Listen(...)
//	qp := c.NewQP(...)
//	qp.PostRecv(...)
//	c.Connect(...) -----------------> c, data := l.Next()
//	                                  qp := c.NewQP(...)
//	                                  qp.PostRecv(...)
//	  (returns) <-------------------- c.Accept(...), or c.Reject(...)
//	<-c.Done(), or a failed completion
//	c.Close()                         c.Close()
package verbs

import (
	"context"
	"net/netip"
	"time"
)

// A Stack is one user's view of the host's RDMA devices. Addresses are IPv4.
type Stack interface {
	// Device returns the device and port that hold a local address. The same
	// device is always the same value, and lives until the Stack is closed.
	// It fails with ErrNoDevice or ErrUnsupportedDriver.
	Device(local netip.Addr) (dev Device, port int, err error)

	// Listen takes connection requests at a local address. Port 0 picks a free
	// one. It fails as Device does, or with ErrAddrInUse or ErrPrivilege.
	Listen(local netip.AddrPort) (Listener, error)

	// Reserve holds a port as Listen does, so that nobody else can listen on
	// it, but requests are refused with ReasonNoListener.
	Reserve(local netip.AddrPort) (release func(), err error)

	// Resolve finds the path to a peer and sends it nothing but address
	// resolution. It fails as Listen does, with a *ConnError (ErrAddr or
	// ErrRoute), or with the context's error.
	Resolve(ctx context.Context, r Route) (Conn, error)

	// Endpoints lists who uses a local address now, this process included. It
	// needs no privilege, and is only a snapshot.
	Endpoints(local netip.Addr) ([]Endpoint, error)

	// Alloc returns zeroed, page-aligned memory outside the Go heap, on a NUMA
	// node if it can (AnyNode for no wish) and in huge pages if there are some.
	// It outlives the Stack.
	Alloc(size, node int) (Memory, error)

	// Close closes whatever is still open, except Memory.
	Close() error
}

// AnyNode stands for no particular NUMA node.
const AnyNode = -1

// A Route says from where to where a connection goes.
type Route struct {
	// Local is the source. With port 0 one is picked.
	Local  netip.AddrPort
	Remote netip.AddrPort
	// Privileged picks a source port from 512 to 1023, another for each
	// dial, and shares it with other outgoing connections.
	// It fails with ErrPrivilege if that is not allowed.
	Privileged bool
	// TOS is the type of service (traffic class); 0 leaves the default.
	TOS uint8
	// Timeout bounds address and route resolution, each; 0 means 5 seconds.
	Timeout time.Duration
}

// An Endpoint is one rdma_cm id in the port space that we use.
type Endpoint struct {
	Local     netip.AddrPort // the address may be the wildcard
	Remote    netip.AddrPort // zero unless it has a peer
	Listening bool
	Module    string // the kernel module that owns it, such as "ko2iblnd", or ""
	PID       int    // the process that owns it, or 0
}

// A Listener receives connection requests.
type Listener interface {
	Addr() netip.AddrPort
	// Next blocks for a request, and returns it with its private data, padded
	// with zeros to MaxConnectData. The caller answers with Accept or Reject
	// and always closes the Conn. It fails with ErrClosed or ErrDeviceGone.
	Next() (c Conn, data []byte, err error)
	// Close wakes Next and refuses the requests not yet taken. Conns that Next
	// returned stay open.
	Close() error
}

// The most private data that each message carries. Received data is padded
// with zeros to this length.
const (
	MaxConnectData = 56
	MaxAcceptData  = 196
	MaxRejectData  = 148
)

// Params are one side's terms for a connection. No RDMA READ is ever allowed.
type Params struct {
	Data       []byte // private data; copied
	Retries    uint8  // transport retries, 0 to 7; only Connect sets them
	RNRRetries uint8  // the peer's retries when we have no receive posted; 7 is endless
	AckTimeout uint8  // 4.096 µs << AckTimeout; 0 leaves the default
}

// A Conn is one rdma_cm id: a resolved route or a request, then a connection.
// One goroutine sets it up (NewQP, then Connect, Accept or Reject, once).
type Conn interface {
	Device() Device
	LocalAddr() netip.AddrPort
	RemoteAddr() netip.AddrPort

	// NewQP makes the connection's only queue pair, ready for PostRecv.
	// It may fail with ErrMemlock.
	NewQP(QPConfig) (QP, error)

	// Connect sends the request and blocks for the answer. It returns the
	// acceptor's private data, with the queue pair ready to send. It fails with
	// a *ConnError (ErrRejected, ErrUnreachable, ErrConnect), ErrClosed or the
	// context's error. A failed Conn can only be closed; a retry starts anew.
	Connect(ctx context.Context, p Params) (data []byte, err error)

	// Accept answers a request and blocks until the peer confirms. Receives can
	// complete before it returns, and sending is allowed once one has. It fails
	// as Connect does, or with ErrDisconnected.
	Accept(ctx context.Context, p Params) error

	// Reject refuses a request with ReasonConsumer and this private data.
	Reject(data []byte) error

	// Disconnect moves the queue pair to the error state, as QP.Fail does, and
	// tells the peer. It does not wait for the peer.
	Disconnect() error

	// Done is closed when the connection has ended, and Err then says why:
	// ErrDisconnected (by either side), ErrQueuePair, ErrDeviceGone, ErrClosed,
	// or the *ConnError of a failed setup. Not every fault closes it: a failed
	// completion may be the only sign. The owner still calls Close, and
	// Disconnect first if it wants the flushed completions.
	Done() <-chan struct{}
	Err() error

	// Close disconnects if need be (after Accept the peer never sees a reject),
	// and destroys the queue pair and its windows. Once it returns, the device
	// touches no buffer on this connection's behalf, and no Poll that starts
	// later returns a completion of it. So Close alone is a safe teardown, also
	// on a device that is gone and flushes nothing. It may be called from the
	// goroutine that polls.
	Close() error
}
