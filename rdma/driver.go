package rdma

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/linkwatch"
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/pinned"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/wire"
)

// DefaultPort is the kernel's rdma_cm service port.
const DefaultPort = o2ibwire.DefaultPort

// DefaultQueueDepth is what a dial asks for unless Driver.QueueDepth is set.
const DefaultQueueDepth = kernelDepth

const (
	// kernelDepth is the most that a kernel with default settings accepts.
	kernelDepth = 8
	// maxDepth is the most credits that one message can return.
	maxDepth = math.MaxUint8
	// minDepth is the least that works: at 1 a kernel sends NOOPs for ever.
	minDepth = 2
)

// Driver opens o2ib interfaces. The zero value has the kernel's defaults. It is
// used by pointer, and must not change after its first Open.
type Driver struct {
	// Verbs says what carries the interfaces. The zero value is Auto.
	Verbs Verbs
	// Port is the rdma_cm service port, the same on both ends. Zero means
	// DefaultPort.
	Port int
	// QueueDepth is how many messages each end of a connection may have under
	// way, from 8 to 255: the kernel's peer_credits. A peer that asks for more is
	// rejected with this value, and dials again. Zero asks for 8, since a default
	// kernel logs an error for more, and grants what a peer asks for, up to 255.
	// Lustre 2.14 and older is then asked for its own peer_credits.
	QueueDepth int
	// ConnsPerPeer is how many connections a dial opens. Messages take them in
	// turn, and each has its own goroutine and interrupt vector. Zero means 1.
	ConnsPerPeer int
	// BusyPoll spins on the completion queues of connections in use, on up to
	// half of the processors, in place of waiting for interrupts.
	BusyPoll bool
	// TOS is the type of service, or traffic class, of the connections that we
	// open, from 0 to 255. Zero leaves the system's default. RoCE in software
	// also gives it to the connections that it accepts.
	TOS int
	// Keepalive is how long a connection may send nothing before it sends a NOOP.
	// Zero means 100 seconds, and a negative value never.
	Keepalive time.Duration

	// RequirePrivilegedPort refuses peers whose source port is above 1023.
	RequirePrivilegedPort bool
	// AllowNAT accepts a peer whose NID is not the address it connects from.
	AllowNAT bool

	// MaxConns limits the connections of one local address. Zero means 16,384.
	MaxConns int
	// MaxConnsPerAddress limits those accepted from one address. Zero means 64.
	MaxConnsPerAddress int
	// MaxHandshakes limits the accepted connections that the peer has yet to
	// confirm. Zero means 128.
	MaxHandshakes int
	// MaxRegisteredBytes limits the memory that one interface registers: message
	// buffers, bounce buffers and what lnd.Registrar is given. Zero means 16 GiB.
	MaxRegisteredBytes int64

	// openStack, if set, stands in for the host's devices. Each NI calls it once
	// and closes what it returns.
	openStack func(local netip.Addr) (verbs.Stack, error)

	links    linkwatch.Watcher
	memlock  pinned.WaitQueue
	spinners atomic.Int32 // connections that are busy polling

	mu        sync.Mutex
	open      map[*ni]struct{}
	endpoints map[netip.AddrPort]*endpoint
}

var _ lnd.Driver = (*Driver)(nil)

// settings are those of a Driver and an lnd.Config, checked and with defaults.
type settings struct {
	port                 uint16
	askDepth, grantDepth int
	connsPerPeer         int
	maxSpinners          int
	timeout, keepalive   time.Duration
	limits               backend.Limits
	maxRegisteredBytes   int64
}

func (d *Driver) settings(c lnd.Config) (settings, error) {
	for _, s := range []struct {
		name               string
		value, least, most int64
	}{
		{"Verbs", int64(d.Verbs), 0, int64(XDP)},
		{"Port", int64(d.Port), 1, math.MaxUint16},
		{"QueueDepth", int64(d.QueueDepth), kernelDepth, maxDepth},
		{"ConnsPerPeer", int64(d.ConnsPerPeer), 1, 64},
		{"TOS", int64(d.TOS), 0, math.MaxUint8},
		{"MaxConns", int64(d.MaxConns), 1, math.MaxInt32},
		{"MaxConnsPerAddress", int64(d.MaxConnsPerAddress), 1, math.MaxInt32},
		{"MaxHandshakes", int64(d.MaxHandshakes), 1, math.MaxInt32},
		{"MaxRegisteredBytes", d.MaxRegisteredBytes, 1, math.MaxInt64},
	} {
		if s.value != 0 && (s.value < s.least || s.value > s.most) {
			return settings{}, fmt.Errorf("the o2ib setting %s is %d, and must be from %d to %d", s.name, s.value, s.least, s.most)
		}
	}
	return settings{
		port:         uint16(cmp.Or(d.Port, DefaultPort)),
		askDepth:     cmp.Or(d.QueueDepth, kernelDepth),
		grantDepth:   cmp.Or(d.QueueDepth, maxDepth),
		connsPerPeer: cmp.Or(d.ConnsPerPeer, 1),
		maxSpinners:  max(1, runtime.GOMAXPROCS(0)/2),
		timeout:      cmp.Or(max(c.Timeout, 0), lnd.DefaultTimeout),
		keepalive:    cmp.Or(d.Keepalive, 100*time.Second),
		limits: backend.Limits{
			MaxConns:           cmp.Or(d.MaxConns, 16384),
			MaxConnsPerAddress: cmp.Or(d.MaxConnsPerAddress, 64),
			MaxHandshakes:      cmp.Or(d.MaxHandshakes, 128),
			HandshakeGrace:     handshakeGrace,
		},
		maxRegisteredBytes: cmp.Or(d.MaxRegisteredBytes, 16<<30),
	}, nil
}

// checkNID says why nid cannot be the address of an o2ib interface.
func checkNID(nid wire.NID) error {
	addr := nid.Addr()
	switch {
	case nid.Net().Type() != wire.O2IB:
		return fmt.Errorf("%s is not on an o2ib network", nid)
	case !addr.Is4():
		return fmt.Errorf("%s is not an IPv4 NID, and o2iblnd carries no other", nid)
	case addr.IsUnspecified() || addr.IsMulticast() || addr == netip.AddrFrom4([4]byte{255, 255, 255, 255}):
		return fmt.Errorf("%s is not the address of one interface", nid)
	}
	return nil
}

// Open brings up the interface whose IPv4 address is that of c.NID. The NI is
// also an [lnd.Registrar] and an [lnd.Counting]. Errors are of type *[lnd.Error];
// on a system other than Linux they wrap [errors.ErrUnsupported].
func (d *Driver) Open(ctx context.Context, c lnd.Config, h lnd.Handler) (lnd.NI, error) {
	s, err := d.settings(c)
	if err = cmp.Or(err, checkNID(c.NID), ctx.Err()); err != nil {
		return nil, &lnd.Error{Stage: lnd.StageOpen, Err: err}
	}
	n := &ni{
		settings: s, driver: d, handler: h, allow: c.Allow, trace: c.Trace, reportsOpened: c.ReportOpened,
		log:   cmp.Or(c.Logger, slog.New(slog.DiscardHandler)).With("nid", c.NID),
		local: o2ibwire.Endpoint{NID: c.NID},
		peers: make(map[wire.NID]*peer),
		pid:   c.PID, listens: c.Listen,
		moveSuspected: make(chan struct{}, 1),
		knownLimits:   make(map[wire.NID]peerLimits),
		closing:       make(map[*conn]struct{}),
	}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	if err := n.open(ctx); err != nil {
		_ = n.Close()
		return nil, hostError(lnd.StageOpen, err)
	}
	return n, nil
}

// onHost reports whether addresses are this host's, with interfaces and IP routes.
func (d *Driver) onHost() bool { return d.openStack == nil }

func (d *Driver) newStack(local netip.Addr) (verbs.Stack, error) {
	if d.openStack != nil {
		return d.openStack(local)
	}
	return d.Verbs.For(local).open(uint8(d.TOS))
}

func (d *Driver) add(n *ni) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.open == nil {
		d.open = make(map[*ni]struct{})
	}
	d.open[n] = struct{}{}
}

func (d *Driver) remove(n *ni) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.open, n)
}

// adapters returns the adapters of the open interfaces.
func (d *Driver) adapters() (all []*adapter) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for n := range d.open {
		all = append(all, n.adapter.Load())
	}
	return all
}
