package tcp

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp/internal/sock"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// maxHandshakeTime is how long a dialer has for its request and HELLO.
	maxHandshakeTime = 10 * time.Second
	// acceptPause spaces attempts to accept while descriptors or memory are short.
	acceptPause = 20 * time.Millisecond
	// stalledHandshake is the age from which a handshake gives up its descriptor
	// to a newcomer.
	stalledHandshake = 250 * time.Millisecond
)

// A listener accepts for all of a Driver's NIs at one address, which differ in
// their network number. Like a kernel, it takes any type of connection on either
// of its ports.
type listener struct {
	driver    *Driver
	sockets   []*net.TCPListener
	logger    *slog.Logger
	timeout   time.Duration
	admission *backend.Admission
	tasks     sync.WaitGroup

	acceptFailures, unknownNIDs atomic.Uint64

	mu  sync.Mutex
	nis map[wire.NID]*ni
}

// A handshake is an accepted connection that belongs to no session yet.
type handshake struct {
	socket *sock.Socket
	from   netip.AddrPort
}

// listensFor reports whether the Driver listens for nid, if it listens at its address.
func (d *Driver) listensFor(nid wire.NID) (listens, known bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	l := d.listeners[nid.Addr()]
	return l != nil && l.find(nid) != nil, l != nil
}

func (l *listener) find(nid wire.NID) *ni {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.nis[nid]
}

func (d *Driver) listen(n *ni) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	l := d.listeners[n.addr]
	if l == nil {
		sockets, err := n.listenOnPorts()
		if err != nil {
			return err
		}
		l = &listener{
			driver: d, sockets: sockets, logger: n.config.Logger, admission: n.admission,
			timeout: min(n.config.Timeout, maxHandshakeTime), nis: map[wire.NID]*ni{},
		}
		if d.listeners == nil {
			d.listeners = map[netip.Addr]*listener{}
		}
		d.listeners[n.addr] = l
		for _, socket := range sockets {
			defer l.tasks.Go(func() { l.acceptLoop(socket) })
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.nis[n.config.NID] != nil {
		return n.inUse(d.port())
	}
	l.nis[n.config.NID], n.listener, n.admission = n, l, l.admission
	return nil
}

func (n *ni) listenOnPorts() ([]*net.TCPListener, error) {
	d := n.driver
	first, err := n.listenOn(d.port())
	if err != nil {
		return nil, err
	} else if d.bulkPort() == d.port() {
		return []*net.TCPListener{first}, nil
	}
	second, err := n.listenOn(d.bulkPort())
	switch {
	case err == nil:
		return []*net.TCPListener{first, second}, nil
	case d.bulkPort() == DefaultPort:
		// Nobody may have chosen this port: it is what Lustre 2.17 keeps when only
		// accept_port is changed. Without it, all traffic takes the first connection.
		n.config.Logger.Warn("not listening on the bulk port", "error", err, "setting", bulkPortSetting)
		return []*net.TCPListener{first}, nil
	}
	_ = first.Close()
	return nil, err
}

const bulkPortSetting = "BulkPort (accept_port_bulk)"

func (n *ni) listenOn(port uint16) (*net.TCPListener, error) {
	at := netip.AddrPortFrom(n.addr, port)
	socket, err := sock.Listen(at, n.link.Name)
	switch {
	case err == nil:
		return socket, nil
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, n.inUse(port)
	case errors.Is(err, syscall.EACCES):
		return nil, &lnd.Error{
			Stage: lnd.StageOpen, Err: fmt.Errorf("%w to listen on %s", lnd.ErrPrivilege, at),
			Cure: privilegeCure + ", or use a port above 1023 on both ends",
		}
	}
	return nil, &lnd.Error{Stage: lnd.StageOpen, Err: fmt.Errorf("cannot listen on %s: %w", at, cause(err))}
}

func (d *Driver) unlisten(n *ni) {
	l := n.listener
	d.mu.Lock()
	l.mu.Lock()
	delete(l.nis, n.config.NID)
	last := len(l.nis) == 0
	l.mu.Unlock()
	if last {
		l.admission.EvictHandshakes(time.Now())
		delete(d.listeners, n.addr)
		for _, socket := range l.sockets {
			_ = socket.Close() // It has no data to lose.
		}
	}
	d.mu.Unlock()
	if last {
		l.tasks.Wait()
	}
}

func (l *listener) acceptLoop(listening *net.TCPListener) {
	for {
		c, err := listening.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			l.pauseAfter(err)
			continue
		}
		from := c.RemoteAddr().(*net.TCPAddr).AddrPort()
		from = netip.AddrPortFrom(from.Addr().Unmap().WithZone(""), from.Port())
		socket, err := sock.Adopt(c)
		switch {
		case err != nil:
			l.acceptFailures.Add(1)
		case from.Port() > sock.MaxPrivilegedPort && !l.driver.acceptsHighPorts():
			l.admission.Counters.Add(backend.RefusedUnprivileged, 1)
			l.logger.Warn("refusing a connection from an unprivileged port", "from", from, "setting", "Accept (--accept all)")
			socket.Release()
		default:
			l.begin(&handshake{socket: socket, from: from})
		}
	}
}

// pauseAfter waits out a failure to accept. Dialers wait in the backlog meanwhile.
func (l *listener) pauseAfter(err error) {
	l.acceptFailures.Add(1)
	l.logger.Warn("cannot accept connections", "error", cause(err))
	if isOutOfDescriptors(err) {
		l.admission.EvictHandshakes(time.Now().Add(-stalledHandshake))
	}
	time.Sleep(acceptPause)
}

// begin starts the handshake's goroutine. The lock keeps it from starting after
// unlisten has evicted the others.
func (l *listener) begin(h *handshake) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.nis) == 0 {
		h.socket.Release()
		return
	}
	now := time.Now()
	_ = h.socket.SetDeadline(now.Add(l.timeout))
	// Without a HandshakeGrace, there is always room.
	place, _ := l.admission.BeginHandshake(h.from.Addr(), now, func() { _ = h.socket.SetDeadline(longAgo) })
	l.tasks.Go(func() { l.serve(h, place) })
}
