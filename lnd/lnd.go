// Package lnd is the contract between the transport and a network backend, which
// Lustre calls an LND. Packages tcp and rdma implement it, and package lndtest
// holds the suite that every backend passes.
//
// A backend moves LNet messages one hop. It does not match, route, count send
// credits or resend: when a message fails, it says whose fault that was and
// whether the peer can have received it, and the transport decides the rest.
//
// # Calls and callbacks
//
// Every method of [NI], [Rx] and [Handler] may be called from any goroutine at
// any time, and none but NI.Close may block. A handler calls NI and Rx methods
// from inside its callbacks, so a backend must hold none of its own locks
// while it calls one. Send, Abort, Nudge and Disconnect never call the handler
// on the calling goroutine.
//
// A callback runs the application's code, which may wait, or end its goroutine as
// t.Fatal does. A backend should let neither cost more than one connection.
//
// # Epochs
//
// An epoch is one attempt to reach a peer: it begins with a dial or an accepted
// connection, and ends when that dial fails or the connections close. Each has a
// number above zero, higher than those before it on the same NI. Results carry
// it, so that the transport can charge one broken connection once, and tell the
// messages that went down with it from those sent since.
package lnd

import (
	"context"
	"log/slog"
	"net/netip"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

// A Driver opens network interfaces of one kind. One Driver may serve any number
// of NIs and nodes.
type Driver interface {
	// Open brings up one NI. The handler may be called before Open returns. The
	// context bounds the call alone.
	Open(ctx context.Context, c Config, h Handler) (NI, error)
}

// Config is what every backend is told about an NI. Settings of one backend
// belong to its Driver.
type Config struct {
	// NID is the interface's address.
	NID wire.NID
	// PID is the node's process id.
	PID wire.PID
	// Listen makes the NI accept connections. Without it, peers answer on the
	// connections that it opens.
	Listen bool
	// Timeout bounds a dial with its handshake, and any transfer that makes no
	// progress. Zero means DefaultTimeout.
	Timeout time.Duration
	// Allow, unless it is empty, lists the only NIDs that may connect.
	Allow wire.NIDList
	// Logger may be nil. Lines that a peer can provoke must be rate-limited; the
	// logger that the transport supplies already is.
	Logger *slog.Logger
	// Trace may be nil.
	Trace Trace
	// ReportOpened asks for the path state Opened.
	ReportOpened bool
}

// DefaultTimeout is the kernel's LND timeout.
const DefaultTimeout = 50 * time.Second

// An NI is an open network interface.
type NI interface {
	// Info describes the interface. The answer does not change.
	Info() Info

	// Send queues a message, dialling if it must, and never dials a peer whose
	// PID has the user flag. Exactly one Handler.Sent follows, even after Close.
	// Until then tx and its buffers belong to the backend.
	Send(tx *Tx)

	// Abort asks for the early end of the send (Tx.ID) or the receive
	// (Rx.Accept) with that id. Its Sent or Received follows promptly, even if
	// that costs the connection; the status is Canceled unless it had already
	// finished. An id that the backend does not hold is ignored.
	Abort(peer wire.ProcessID, id uint64)

	// Nudge says that an answer from peer is overdue. If the backend has a
	// connection with nothing unacknowledged on it, it sends something harmless,
	// so that a silent path shows itself. It never dials.
	Nudge(peer wire.ProcessID)

	// Disconnect gives up on the path to peer: it ends the epoch, dial included,
	// as if Config.Timeout had passed, without waiting for unsent data.
	Disconnect(peer wire.ProcessID)

	// Close fails every message that the backend holds with Canceled, lets what
	// it has reported as sent reach the peer, and releases everything. It returns
	// after the last callback, but for the Sent of a later Send and the Received
	// of a later Accept. It must not be called from a callback.
	Close() error
}

// Info describes an open NI.
type Info struct {
	// Device is the name of the network interface, such as eth0 or ib0.
	Device string
	// Verbs says what carries an o2ib NI: "kernel" for an RDMA device, and "udp" or
	// "xdp" for RoCE in software. It is empty on other networks.
	Verbs string
	// NUMANode is the adapter's NUMA node, or -1.
	NUMANode int
	// Credits and PeerCredits are how many unfinished sends suit the backend, in
	// total and to one peer.
	Credits, PeerCredits int
	// Shared reports that another LNet on this host, a kernel's or a listening
	// node's, owns the NID. The node then announces nothing about it to kernels.
	Shared bool
	// Down reports that the link was down when the NI opened.
	Down bool
}

// A Handler receives an NI's callbacks.
type Handler interface {
	// Arrived hands up a header. The handler answers rx exactly once, now or
	// later; until then the backend may stop reading from that connection.
	Arrived(rx Rx)

	// Received ends the receive that Rx.Accept started with that id. The backend
	// no longer touches the destination.
	Received(id uint64, r Result)

	// Sent ends a send. The backend no longer touches tx or its buffers. Success
	// means that the message has left, not that it has arrived.
	Sent(tx *Tx, r Result)

	// PathChanged reports on the path to a peer; see PathState. A backend that
	// cannot tell a NID's processes apart gives wire.AnyPID. Reports on one peer
	// come in order.
	PathChanged(peer wire.ProcessID, state PathState, r Result)

	// LinkChanged reports the state of the link. After reporting it down, the
	// backend ends every epoch with LocalDropped.
	LinkChanged(up bool)
}

// PathState is what a backend knows of the path to one peer.
type PathState uint8

const (
	// Responsive withdraws an earlier Silent.
	Responsive PathState = iota
	// Silent means that the peer's adapter or kernel has acknowledged nothing,
	// data or dial, for much longer than it should: about a quarter of a second
	// on a fast network. A peer that acknowledges but does not read is not
	// silent. Nothing has failed yet.
	Silent
	// Lost means that the epoch in the Result had a connection and has ended,
	// so that messages reported as sent may not have arrived. It comes after
	// every Sent of that epoch, and is not reported by Close.
	Lost
	// Opened means that the epoch in the Result has its first connection, whichever
	// end dialled. It is reported only if Config.ReportOpened is set, and can come
	// before the Lost of an earlier epoch.
	Opened
)

// Rx is an incoming message whose header has been read. It stays valid until it
// is answered, even if its connection fails or the NI closes, and no longer.
type Rx interface {
	// Header returns the message's header, already checked for form.
	Header() *wire.Header

	// From returns the last hop. A backend that learns no PID when it connects
	// gives the header's for a message from that hop itself, and
	// wire.LustrePID for a forwarded one.
	From() wire.ProcessID

	// RemoteAddr returns the IP address at the other end of the connection. A peer
	// can claim any NID and PID but not this, so limits are shared out by it. It
	// differs from From's address behind NAT, or when the peer dials from a second
	// address. It is the zero Addr on a network without IP addresses.
	RemoteAddr() netip.Addr

	// Direct reports a GET that carries its sink and is answered with Reply. No
	// REPLY message is sent for it.
	Direct() bool

	// Accept stores the first dst.Len() bytes of the payload, which may be none,
	// in dst and discards the rest. Exactly one Handler.Received follows,
	// possibly before Accept returns.
	Accept(id uint64, dst Buffer)

	// Reply answers a direct GET with tx.Payload. One Handler.Sent follows, as
	// for NI.Send.
	Reply(tx *Tx)

	// Drop discards the payload, if there is one, and no callback follows. It is
	// also the answer to a message that is all header. For a direct GET it tells
	// the sender that nothing matched.
	Drop()
}

// A BufferedRx is an Rx whose backend may have read the payload with the header. A handler
// that copies it from there and answers with Drop saves the calls of Accept and Received.
type BufferedRx interface {
	// Payload returns the whole payload, already checked, or false if Accept is needed.
	// Both the call and the bytes are valid only inside Arrived, before the answer.
	Payload() ([]byte, bool)
}

// A Registrar is an NI whose adapter moves registered memory without a copy.
// It must accept any other memory too.
type Registrar interface {
	// Register makes mem, whole pages outside the Go heap, known to the adapter.
	// It may block. A peer can write to mem only where and while it is the
	// destination of that peer's transfer, unless peerWritable opens all of it.
	Register(mem []byte, peerWritable bool) error
	// Deregister undoes Register. No transfer is using mem.
	Deregister(mem []byte) error
}

// A Counting NI keeps counters of its own, such as connections refused at a limit.
type Counting interface {
	// Counters returns them by snake_case name. The set of names is fixed. Those
	// that end in _total only rise; the others are present levels.
	Counters() map[string]uint64
}
