package tcp

import (
	"cmp"
	"container/list"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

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
// their network number.
type listener struct {
	driver   *Driver
	socket   *net.TCPListener
	logger   *slog.Logger
	timeout  time.Duration
	counters counters
	tasks    sync.WaitGroup

	mu         sync.Mutex
	nis        map[wire.NID]*ni
	handshakes list.List // of *handshake, oldest first
}

// A handshake is an accepted connection that belongs to no session yet.
type handshake struct {
	socket  *sock.Socket
	from    netip.AddrPort
	started time.Time
	element *list.Element // nil once finished or evicted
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
		socket, err := n.openListener()
		if err != nil {
			return err
		}
		l = &listener{
			driver: d, socket: socket, logger: n.config.Logger,
			timeout: min(n.config.Timeout, maxHandshakeTime), nis: map[wire.NID]*ni{},
		}
		if d.listeners == nil {
			d.listeners = map[netip.Addr]*listener{}
		}
		d.listeners[n.addr] = l
		defer l.tasks.Go(l.acceptLoop)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.nis[n.config.NID] != nil {
		return n.inUse()
	}
	l.nis[n.config.NID], n.listener = n, l
	return nil
}

func (n *ni) openListener() (*net.TCPListener, error) {
	at := netip.AddrPortFrom(n.addr, n.driver.port())
	socket, err := sock.Listen(at, n.link.Name)
	switch {
	case err == nil:
		return socket, nil
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, n.inUse()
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
	for last && l.handshakes.Len() > 0 {
		l.evictOldest()
	}
	l.mu.Unlock()
	if last {
		delete(d.listeners, n.addr)
		_ = l.socket.Close() // it has no data to lose
	}
	d.mu.Unlock()
	if last {
		l.tasks.Wait()
	}
}

func (l *listener) acceptLoop() {
	for {
		c, err := l.socket.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			l.recover(err)
			continue
		}
		from := c.RemoteAddr().(*net.TCPAddr).AddrPort()
		from = netip.AddrPortFrom(from.Addr().Unmap().WithZone(""), from.Port())
		socket, err := sock.Adopt(c)
		switch {
		case err != nil:
			l.counters[countAcceptFailures].Add(1)
		case from.Port() > sock.MaxPrivilegedPort && !l.driver.acceptsHighPorts():
			l.counters[countRefusedPort].Add(1)
			l.logger.Warn("refusing a connection from an unprivileged port", "from", from)
			socket.Release()
		default:
			l.begin(&handshake{socket: socket, from: from, started: time.Now()})
		}
	}
}

// recover outlasts a failure to accept. Dialers wait in the backlog meanwhile.
func (l *listener) recover(err error) {
	l.counters[countAcceptFailures].Add(1)
	l.logger.Warn("cannot accept connections", "error", cause(err))
	l.mu.Lock()
	for isOutOfDescriptors(err) && l.handshakes.Len() > 0 && time.Since(l.oldest().started) > stalledHandshake {
		l.evictOldest()
	}
	l.mu.Unlock()
	time.Sleep(acceptPause)
}

func (l *listener) begin(h *handshake) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.nis) == 0 {
		h.socket.Release()
		return
	}
	if l.handshakes.Len() >= cmp.Or(l.driver.MaxHandshakes, DefaultMaxHandshakes) {
		l.evictOldest()
	}
	_ = h.socket.SetDeadline(h.started.Add(l.timeout))
	h.element = l.handshakes.PushBack(h)
	l.counters[countHandshakes].Add(1)
	l.tasks.Go(func() { l.serve(h) })
}

func (l *listener) oldest() *handshake { return l.handshakes.Front().Value.(*handshake) }

// evictOldest needs l.mu. The handshake's own goroutine closes the socket.
func (l *listener) evictOldest() {
	h := l.oldest()
	l.remove(h)
	l.counters[countEvictedHandshakes].Add(1)
	_ = h.socket.SetDeadline(longAgo)
}

func (l *listener) remove(h *handshake) {
	l.handshakes.Remove(h.element)
	h.element = nil
	l.counters[countHandshakes].Add(-1)
}

// finish reports false for a handshake that has been evicted.
func (l *listener) finish(h *handshake) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if h.element == nil {
		return false
	}
	l.remove(h)
	return true
}
