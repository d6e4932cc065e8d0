package transport

import (
	"cmp"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// Off turns off a setting whose zero value means its default.
const Off = -1

// MaxInterfaces is the most local NIs that a node can have.
const MaxInterfaces = selector.MaxLocals

// Config describes a node. Every zero value works; the default stands in
// brackets. With no interfaces, a node has only 0@lo.
type Config struct {
	// Interfaces are the local NIs. The first is the primary.
	Interfaces []Interface
	// Listen makes a full node: one that accepts connections.
	Listen bool
	// PID is the process id [12345 with Listen, else a random user-flagged one].
	PID wire.PID
	// Allow, unless it is empty, lists the only NIDs that may connect.
	Allow wire.NIDList

	Peers    []StaticPeer
	Routes   []Route
	Policies []Policy

	// DisableDiscovery leaves every peer that is not static a single NID.
	DisableDiscovery bool
	// Repin moves an unhealthy preferred NI in place of failing the send.
	Repin bool
	// RetryCount is how often a message is resent [2, or Off].
	RetryCount int
	// HealthSensitivity is what an incident costs, of 1000 [100, or Off].
	HealthSensitivity int
	// HealthyThreshold is the least health that counts as healthy [500].
	HealthyThreshold int
	// RecoveryLimit ends the probing of a peer not heard from for so long [none].
	RecoveryLimit time.Duration
	// NUMARange makes NUMA distances up to it count as equal.
	NUMARange int
	// NUMADistance gives the distance between two NUMA nodes [same node or not].
	NUMADistance func(from, to int) int

	// TransactionTimeout bounds an operation, resends included [180 s].
	TransactionTimeout time.Duration
	// LNDTimeout bounds a dial, and a transfer that makes no progress [50 s].
	LNDTimeout time.Duration
	// FailoverDelay is how long a silent path keeps its connections when the
	// peer can be reached another way [500 ms]. New traffic leaves it at once.
	FailoverDelay time.Duration

	// Forward makes the node a router.
	Forward       bool
	RouterBuffers RouterBuffers
	// RouterCheckInterval is the time between pings of a gateway that works [60 s, or
	// Off]. With Off, a router never announces a network down for being quiet.
	RouterCheckInterval time.Duration
	// RouterPingTimeout bounds such a ping [50 s].
	RouterPingTimeout time.Duration
	// IgnoreRouterFarSide keeps a route up when its gateway reports the remote
	// network down. It is the kernel's avoid_asym_router_failure=0.
	IgnoreRouterFarSide bool
	// DropAsymmetric drops a routed message whose last hop is not one of this
	// node's gateways to its source.
	DropAsymmetric bool

	Limits Limits

	// OnChange is told of changes to interfaces, peers, connections and routes.
	OnChange func(Change)
	// OnDrop is told of each incoming message that the node discards. Like a buffer's
	// handler, it holds up the connection while it runs.
	OnDrop func(Drop)
	// Logger gets rate-limited reports of trouble [none].
	Logger *slog.Logger
}

// Interface describes a local NI.
type Interface struct {
	NID    wire.NID
	Driver lnd.Driver
	// Credits and PeerCredits bound the unfinished sends on this NI, in total and
	// to one peer NI [the backend's choice].
	Credits, PeerCredits int
}

// StaticPeer lists the NIDs of a peer. Discovery does not change those of a peer in
// Config.Peers, or of one given to ConfigurePeer.
type StaticPeer struct {
	// NIDs lists the primary first.
	NIDs         []wire.NID
	NonMultiRail bool
}

// RouterBuffers bounds the messages that a router holds. Memory is taken as it is
// needed, outside the Go heap, and is registered with every RDMA interface.
type RouterBuffers struct {
	Tiny  int // without payload [4096]
	Small int // of up to 4 KiB [4096]
	Large int // of up to 1 MiB [128]
	// PerPeer is how many of each size the senders at one address may hold [a third of
	// those that are free, so a quarter at most].
	PerPeer int
}

// Limits bound what peers and callers can make a node hold. Stats.Refused counts
// what each has turned away. The peers at one address can use a quarter of a limit at
// most, and a gateway half.
type Limits struct {
	// Peers is the number of known peers [131072]. Discovery gives them at most eight
	// NIDs each on average.
	Peers int
	// PeerNIDs is the number of NIDs that a discovered peer may have [199].
	PeerNIDs int
	// PeerExpiry is how long an idle peer is remembered, unless it is static or a
	// gateway [10 min].
	PeerExpiry time.Duration
	// Operations and OperationBytes bound the unfinished PUTs and GETs
	// [65536, 16 GiB].
	Operations     int
	OperationBytes int64
	// Responses bounds the ACKs and REPLYs that are owed and have not left [65536].
	Responses int
	// LazyMessages and LazyBytes bound the PUTs that wait on lazy portals
	// [16384, 1 GiB], and LazyTimeout how long each does while no older one finds a
	// buffer [10 s].
	LazyMessages int
	LazyBytes    int64
	LazyTimeout  time.Duration
}

const defaultRouterCheckInterval = time.Minute

// discoverable reports whether a kernel can dial the node at every NID, which it will
// do if it is told of them.
func (c *Config) discoverable() bool { return c.Listen && c.PID == wire.LustrePID }

// routerSilence is the longest that a node with a route may go without checking it.
func (c *Config) routerSilence() time.Duration {
	if c.RouterCheckInterval == Off {
		return defaultRouterCheckInterval + c.RouterPingTimeout
	}
	return c.RouterCheckInterval + c.RouterPingTimeout
}

// maxCount keeps the sum of all limits within the tables' capacity.
const maxCount = 1 << 21

// complete checks c and fills in its defaults.
func (c *Config) complete() error {
	var err error
	l, b := &c.Limits, &c.RouterBuffers
	if c.RetryCount != Off {
		setting(&err, "RetryCount", &c.RetryCount, 2, 255)
	}
	if c.HealthSensitivity != Off {
		setting(&err, "HealthSensitivity", &c.HealthSensitivity, 100, selector.MaxHealth)
	}
	setting(&err, "HealthyThreshold", &c.HealthyThreshold, 500, selector.MaxHealth)
	setting(&err, "NUMARange", &c.NUMARange, 0, maxCount)
	const year = 365 * 24 * time.Hour
	setting(&err, "RecoveryLimit", &c.RecoveryLimit, 0, year)
	setting(&err, "TransactionTimeout", &c.TransactionTimeout, 180*time.Second, year)
	setting(&err, "LNDTimeout", &c.LNDTimeout, lnd.DefaultTimeout, year)
	setting(&err, "FailoverDelay", &c.FailoverDelay, 500*time.Millisecond, year)
	if c.RouterCheckInterval != Off {
		setting(&err, "RouterCheckInterval", &c.RouterCheckInterval, defaultRouterCheckInterval, year)
	}
	setting(&err, "RouterPingTimeout", &c.RouterPingTimeout, 50*time.Second, year)
	setting(&err, "RouterBuffers.Tiny", &b.Tiny, 4096, maxCount)
	setting(&err, "RouterBuffers.Small", &b.Small, 4096, maxCount)
	setting(&err, "RouterBuffers.Large", &b.Large, 128, maxCount)
	setting(&err, "RouterBuffers.PerPeer", &b.PerPeer, 0, maxCount)
	setting(&err, "Limits.Peers", &l.Peers, 1<<17, maxCount)
	setting(&err, "Limits.PeerNIDs", &l.PeerNIDs, wire.MaxInterfaces-1, wire.MaxInterfaces)
	setting(&err, "Limits.PeerExpiry", &l.PeerExpiry, 10*time.Minute, year)
	setting(&err, "Limits.Operations", &l.Operations, 1<<16, maxCount)
	setting(&err, "Limits.OperationBytes", &l.OperationBytes, 16<<30, 1<<60)
	setting(&err, "Limits.Responses", &l.Responses, 1<<16, maxCount)
	setting(&err, "Limits.LazyMessages", &l.LazyMessages, 1<<14, maxCount)
	setting(&err, "Limits.LazyBytes", &l.LazyBytes, 1<<30, 1<<60)
	setting(&err, "Limits.LazyTimeout", &l.LazyTimeout, 10*time.Second, year)
	if err != nil {
		return err
	}
	if c.Listen {
		c.PID = cmp.Or(c.PID, wire.LustrePID)
	}
	c.PID = cmp.Or(c.PID, NewUserPID())
	switch {
	case c.PID == wire.AnyPID:
		return invalid("the wildcard cannot be a node's PID")
	case c.Forward && !c.discoverable():
		return invalid("a router must listen, with PID %d", wire.LustrePID)
	}
	return nil
}

func setting[T ~int | ~int64](err *error, name string, value *T, standard, most T) {
	if *value < 0 || *value > most {
		*err = invalid("%s is %v, not between 0 and %v", name, *value, most)
	}
	*value = cmp.Or(*value, standard)
}

// Nodes of one process take consecutive PIDs from a random start. Two with the same
// PID at one NID would evict each other, and chance alone allows that among thousands.
var (
	firstPID = rand.Uint32()
	pidsUsed atomic.Uint32
)

// NewUserPID returns a PID for a node that does not listen. It avoids the low
// values, which a kernel makes from source ports, and the reserved bits.
func NewUserPID() wire.PID {
	const ports, reserved = 1 << 16, 1 << 28
	return wire.UserFlag | wire.PID(ports+(uint64(firstPID)+uint64(pidsUsed.Add(1)))%(reserved-ports))
}

// invalidError matches ErrInvalid, whose words would add nothing to its own.
type invalidError struct{ error }

func (e invalidError) Unwrap() []error { return []error{ErrInvalid, e.error} }

func invalid(format string, args ...any) error { return invalidError{fmt.Errorf(format, args...)} }
