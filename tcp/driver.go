package tcp

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/linkwatch"
	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp/internal/sock"
	"github.com/lnetgo/lnetgo/wire"
)

// These are what the zero values of a Driver's fields stand for.
const (
	DefaultPort               = sockwire.DefaultPort
	DefaultMaxConns           = 1 << 18
	DefaultMaxConnsPerAddress = 1 << 14
	DefaultMaxHandshakes      = 1 << 12
)

// ManagedPort is the acceptor port of managed Lustre services.
const ManagedPort = 6988

const (
	maxConnsPerPeer = 127 // the kernel's bound

	// Credits only limit the sender, so they can be as deep as a batch is useful.
	niCredits   = 8192
	peerCredits = 256
)

// AcceptPolicy says which source ports a listener accepts, as the kernel's
// accept option does.
type AcceptPolicy uint8

const (
	// AcceptDefault is AcceptSecure on a port up to 1023, and AcceptAll above.
	AcceptDefault AcceptPolicy = iota
	// AcceptSecure accepts only source ports up to 1023.
	AcceptSecure
	// AcceptAll accepts any source port.
	AcceptAll
)

// String returns "default", "secure" or "all".
func (p AcceptPolicy) String() string {
	if p > AcceptAll {
		return fmt.Sprintf("AcceptPolicy(%d)", uint8(p))
	}
	return [...]string{"default", "secure", "all"}[p]
}

// MarshalText returns what String does.
func (p AcceptPolicy) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText reads what String writes, in any letter case.
func (p *AcceptPolicy) UnmarshalText(text []byte) error {
	for known := range AcceptAll + 1 {
		if strings.EqualFold(string(text), known.String()) {
			*p = known
			return nil
		}
	}
	return fmt.Errorf("unknown accept policy %q: use secure or all", text)
}

// Driver opens @tcp interfaces. The zero value works, and one Driver may serve
// many nodes. Its fields must not change after the first Open.
type Driver struct {
	// Port is the acceptor's TCP port, which is the same on every node of a
	// network. Zero means DefaultPort.
	Port int
	// BulkPort is the port of bulk connections, which Lustre has from 2.17 as
	// accept_port_bulk. Zero means the same as Port. Bulk connections go to Port
	// if a peer takes none there. Open fails if it cannot listen on BulkPort,
	// unless that is DefaultPort, which 2.17 keeps when only accept_port is set.
	BulkPort int
	// Accept says which source ports may connect.
	Accept AcceptPolicy
	// ConnsPerPeer is the number of bulk connections that a dialer opens in each
	// direction. Zero means 1 up to 10 Gbit/s, 3 from 25 and 4 from 100.
	ConnsPerPeer int
	// BusyPoll spends a core on the connection that last had traffic, for the
	// lowest latency.
	BusyPoll bool
	// TOS is the IP type of service or IPv6 traffic class, from 0 to 255.
	TOS int
	// Checksum is a kernel's enable_csum: it adds a CRC-32 to each message sent in
	// version 2 of the protocol. Lustre up to 2.13 misreads one in later versions.
	// One that a peer sends is verified in any case.
	Checksum bool
	// AllowNAT believes a peer whose NID is not the address it connects from.
	// Without it, both must be on the NI's subnet and the source port privileged.
	AllowNAT bool
	// Version is the HELLO version to dial with: 2, 3 or 4. Zero chooses as a
	// kernel does, and IPv6 always takes 4.
	Version int

	// MaxConns bounds the dialled and accepted connections of one local address,
	// and MaxConnsPerAddress those from one remote address. A peer's first bulk
	// connection in each direction may go past them. Zero means the default, which
	// for one address is at most three quarters of the limit on descriptors.
	MaxConns, MaxConnsPerAddress int
	// MaxHandshakes bounds the unfinished handshakes at one local address. One
	// more closes the oldest. Zero means the default.
	MaxHandshakes int

	setConns atomic.Int32 // by SetConnsPerPeer

	links     linkwatch.Watcher
	heldPorts heldPorts
	started   sync.Once
	timers    *timers

	mu        sync.Mutex
	listeners map[netip.Addr]*listener
}

var _ lnd.Driver = (*Driver)(nil)

// Open brings up one interface. Its errors are *lnd.Error, and wrap
// lnd.ErrNoInterface, lnd.ErrInUse or lnd.ErrPrivilege where one applies. The
// NI is also an lnd.Counting.
func (d *Driver) Open(ctx context.Context, c lnd.Config, h lnd.Handler) (lnd.NI, error) {
	if err := cmp.Or(ctx.Err(), d.checkSettings(), checkConfig(c)); err != nil {
		return nil, &lnd.Error{Stage: lnd.StageOpen, Err: err}
	}
	c.Timeout = cmp.Or(c.Timeout, lnd.DefaultTimeout)
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	d.started.Do(func() { d.timers = newTimers() })
	n := newNI(d, c, h)
	if err := n.start(); err != nil {
		return nil, err
	}
	return n, nil
}

func (d *Driver) checkSettings() error {
	const unbounded = 1<<31 - 1
	for _, s := range []struct {
		name       string
		value, max int
	}{
		{"Port", d.Port, 65535},
		{"BulkPort", d.BulkPort, 65535},
		{"Accept", int(d.Accept), int(AcceptAll)},
		{"ConnsPerPeer", d.ConnsPerPeer, maxConnsPerPeer},
		{"TOS", d.TOS, 255},
		{"MaxConns", d.MaxConns, unbounded},
		{"MaxConnsPerAddress", d.MaxConnsPerAddress, unbounded},
		{"MaxHandshakes", d.MaxHandshakes, unbounded},
	} {
		if s.value < 0 || s.value > s.max {
			return fmt.Errorf("the TCP setting %s is %d, outside 0 to %d", s.name, s.value, s.max)
		}
	}
	if d.Version != 0 && (d.Version < sockwire.V2 || d.Version > sockwire.V4) {
		return fmt.Errorf("the TCP setting Version is %d, not 2, 3 or 4", d.Version)
	}
	return nil
}

func checkConfig(c lnd.Config) error {
	switch {
	case !hasUsableAddress(c.NID):
		return fmt.Errorf("%w: %s is not a host's address on a tcp network", lnd.ErrNoInterface, c.NID)
	case c.PID == wire.AnyPID:
		return fmt.Errorf("the PID %s is a wildcard, and would halt a kernel peer", c.PID)
	case c.Timeout < 0:
		return fmt.Errorf("the timeout %v is negative", c.Timeout)
	}
	return nil
}

func hasUsableAddress(nid wire.NID) bool {
	addr := nid.Addr()
	return nid.Net().Type() == wire.TCP && addr.IsValid() && !addr.Is4In6() &&
		(addr.IsGlobalUnicast() || addr.IsLoopback() || addr.IsLinkLocalUnicast())
}

func (d *Driver) port() uint16 { return uint16(cmp.Or(d.Port, DefaultPort)) }

func (d *Driver) bulkPort() uint16 { return cmp.Or(uint16(d.BulkPort), d.port()) }

func (d *Driver) limits() backend.Limits {
	// One address must not take all of the process's descriptors.
	perAddress := min(DefaultMaxConnsPerAddress, max(1, sock.DescriptorLimit()/4*3))
	return backend.Limits{
		MaxConns:           cmp.Or(d.MaxConns, DefaultMaxConns),
		MaxConnsPerAddress: cmp.Or(d.MaxConnsPerAddress, perAddress),
		MaxHandshakes:      cmp.Or(d.MaxHandshakes, DefaultMaxHandshakes),
	}
}

// onHighPort reports whether the acceptor port is above 1023. Any user may then
// be the listener, so a privileged source port proves nothing either.
func (d *Driver) onHighPort() bool { return d.port() > sock.MaxPrivilegedPort }

func (d *Driver) acceptsHighPorts() bool {
	return d.Accept == AcceptAll || d.Accept == AcceptDefault && d.onHighPort()
}

// SetConnsPerPeer overrides ConnsPerPeer, on open interfaces too, for the peers that are
// dialled afterwards.
func (d *Driver) SetConnsPerPeer(n int) error {
	if n < 1 || n > maxConnsPerPeer {
		return fmt.Errorf("ConnsPerPeer is %d, not between 1 and %d", n, maxConnsPerPeer)
	}
	d.setConns.Store(int32(n))
	return nil
}

// CurrentConnsPerPeer returns ConnsPerPeer, or what has overridden it.
func (d *Driver) CurrentConnsPerPeer() int { return cmp.Or(int(d.setConns.Load()), d.ConnsPerPeer) }
