package tcp

import (
	"errors"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp/internal/sock"
)

const (
	minPrivilegedPort = 512
	// redialAfter is when an unanswered connect is replaced by a new one, because
	// TCP's own retries grow too far apart to notice a path that has come back.
	redialAfter = 2 * time.Second
)

// A portPolicy says which source ports a dialer may use.
type portPolicy uint8

const (
	anyPort        portPolicy = iota // privileged if possible
	privilegedPort                   // from a high port the peer would take us for another process
	highPort                         // an earlier search found no privileged port
)

// connect returns a connected socket, which the dialer must release.
func (d *dialer) connect(first bool) (*sock.Socket, lnd.Result) {
	for {
		socket, r := d.startConnect(first)
		if socket == nil {
			return nil, r
		}
		err := d.awaitConnect(socket, first)
		if err == nil {
			return socket, lnd.Result{}
		}
		d.release(socket)
		if err == errUnwanted {
			return nil, unwanted()
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) || time.Until(d.deadline) <= 0 || d.onBulkPort() {
			if errors.Is(err, syscall.ECONNREFUSED) {
				d.setSilent(false, first)
			}
			return nil, connectFailure(err, d.n.addr, d.remote)
		}
	}
}

func (d *dialer) startConnect(first bool) (*sock.Socket, lnd.Result) {
	s := d.s
	s.mu.Lock()
	wanted := !s.dial.interrupted && (!first || s.waiting.Len() > 0)
	s.dial.active, s.dial.stage, s.dial.began = wanted, lnd.StageConnect, time.Now()
	needed := s.lacksBulk(d.kind)
	s.mu.Unlock()
	if !wanted {
		return nil, unwanted()
	}
	admission := d.n.admission
	if needed {
		admission.AdmitPastLimit(netip.Addr{})
	} else if err := admission.Admit(netip.Addr{}); err != nil {
		return nil, failure(lnd.LocalError, lnd.StageConnect, "raise it", "%w", err)
	}
	d.n.counters.Add(backend.Dials, 1)
	socket, r := d.fromBestPort()
	if socket == nil {
		admission.Release(netip.Addr{})
		return nil, r
	}
	socket.OnRelease(func() { admission.Release(netip.Addr{}) })
	s.mu.Lock()
	s.dial.socket = socket
	s.mu.Unlock()
	return socket, lnd.Result{}
}

// fromBestPort starts to connect from a privileged port or, if that is safe, a high one.
func (d *dialer) fromBestPort() (*sock.Socket, lnd.Result) {
	socket, err := d.fromPrivilegedPort()
	d.highPort = socket == nil && err == nil
	if d.highPort {
		if d.ports == privilegedPort || d.kernelMayAssert() && (!d.n.driver.onHighPort() || d.remote.Port() == ManagedPort) {
			return nil, d.noPrivilegedPort(lnd.LocalError, lnd.StageConnect, nil)
		}
		socket, err = d.from(0)
	}
	if err != nil {
		return nil, connectFailure(err, d.n.addr, d.remote)
	}
	return socket, lnd.Result{}
}

// kernelMayAssert reports whether a HELLO on this connection would halt a kernel
// that has accept=all. No kernel has a NID on a loopback address.
func (d *dialer) kernelMayAssert() bool {
	return d.highPort && d.remote.Addr().Is6() && !d.remote.Addr().IsLoopback()
}

// noPrivilegedPort explains the failure of a dial that needed a privileged source
// port. hungUp is nil if we did not try without one.
func (d *dialer) noPrivilegedPort(status lnd.Status, stage lnd.Stage, hungUp error) lnd.Result {
	switch {
	case d.portsExhausted && hungUp != nil:
		return failure(status, stage, morePortsCure, "%s %w, likely for our source port: %w: every privileged one of %s is in use",
			d.remote, hungUp, lnd.ErrLimit, d.n.addr)
	case d.portsExhausted:
		return failure(status, stage, morePortsCure, "%w: every privileged source port of %s is in use", lnd.ErrLimit, d.n.addr)
	case hungUp != nil:
		return failure(status, stage, privilegeCure+", or set accept=all on the peer",
			"%s %w, likely because our source port is above 1023: %w", d.remote, hungUp, lnd.ErrPrivilege)
	}
	return failure(status, stage, privilegeCure, "%w: dialling %s from a source port above 1023 could halt a kernel there", lnd.ErrPrivilege, d.remote)
}

func (d *dialer) from(port uint16) (*sock.Socket, error) {
	return sock.Connect(netip.AddrPortFrom(d.n.addr, port), d.remote, d.n.link.Index, d.n.driver.TOS)
}

// fromPrivilegedPort returns a nil socket and no error if it cannot have such a
// port. It always searches from the top, which keeps few ports in TIME_WAIT, where
// this host's kernel LNet cannot use them.
func (d *dialer) fromPrivilegedPort() (*sock.Socket, error) {
	if d.ports == highPort {
		return nil, nil
	}
	d.portsExhausted = false
	for port := uint16(sock.MaxPrivilegedPort); port >= minPrivilegedPort; port-- {
		if port == DefaultPort || port == d.n.driver.port() || port == d.n.driver.bulkPort() {
			continue // A listener may want that port.
		}
		held, ends := &d.n.driver.heldPorts, [2]netip.AddrPort{netip.AddrPortFrom(d.n.addr, port), d.remote}
		if !held.claim(ends) {
			d.portsExhausted = true
			continue
		}
		socket, err := d.from(port)
		if err == nil {
			socket.OnRelease(func() { held.release(ends) })
			return socket, nil
		}
		held.release(ends)
		switch errno := cause(err); {
		case errno == syscall.EADDRINUSE, errno == syscall.EADDRNOTAVAIL && failedCall(err) == "connect":
			d.portsExhausted = true
		case failedCall(err) == "bind" && (errno == syscall.EACCES || errno == syscall.EPERM):
			return nil, nil
		default:
			return nil, err
		}
	}
	return nil, nil
}

// heldPorts lists the address pairs of a Driver's own connections from privileged
// ports. Without it, a thousand nodes would make half a million failed attempts to
// find free ports.
type heldPorts struct {
	mu   sync.Mutex
	ends map[[2]netip.AddrPort]bool
}

func (h *heldPorts) claim(ends [2]netip.AddrPort) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ends[ends] {
		return false
	}
	if h.ends == nil {
		h.ends = map[[2]netip.AddrPort]bool{}
	}
	h.ends[ends] = true
	return true
}

func (h *heldPorts) release(ends [2]netip.AddrPort) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.ends, ends)
}

// release closes a socket that joins no session.
func (d *dialer) release(socket *sock.Socket) {
	d.s.mu.Lock()
	d.s.dial.socket = nil
	leaving := d.s.closing && !d.s.ended
	d.s.mu.Unlock()
	if leaving && d.helloUnsent {
		d.greetBeforeClosing(socket)
	}
	socket.Release()
}

// waitUpTo sets the socket's deadline, unless the dial is over.
func (d *dialer) waitUpTo(socket *sock.Socket, longest time.Duration) error {
	d.s.mu.Lock()
	defer d.s.mu.Unlock()
	left := time.Until(d.deadline)
	switch {
	case d.s.dial.interrupted:
		return errUnwanted
	case left <= 0:
		return os.ErrDeadlineExceeded
	}
	return socket.SetDeadline(time.Now().Add(min(left, longest)))
}

// setSilent reports on the path during the first dial. Once the session has a
// connection, checkDelivery does that.
func (d *dialer) setSilent(silent, first bool) {
	d.s.mu.Lock()
	defer d.s.mu.Unlock()
	if first && len(d.s.conns) == 0 && !d.s.closing {
		d.s.setSilent(silent)
	}
}

func (d *dialer) awaitConnect(socket *sock.Socket, first bool) (err error) {
	var connected bool
	settled := func(uintptr) bool {
		connected, err = socket.Connected()
		return connected || err != nil
	}
	for i, longest := range []time.Duration{minSilence, redialAfter - minSilence} {
		if err := d.waitUpTo(socket, longest); err != nil {
			return err
		}
		// A deadline may pass unseen in a starved process, so ask the socket too.
		if socket.Raw.Write(settled) == nil || settled(0) {
			if connected {
				d.setSilent(false, first)
			}
			return err
		}
		if i == 0 {
			d.setSilent(true, first)
		}
	}
	return os.ErrDeadlineExceeded
}
