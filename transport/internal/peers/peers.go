// Package peers is a node's control plane: its records of peers, their discovery, the
// probing of doubtful paths, gateway checks, and what the node announces of itself.
//
// The caller holds one lock, the control lock, for every call but those whose comment
// says that they need none. Those serve healthy traffic. The package reads no clock and
// moves no message: it asks its [Host].
package peers

import (
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
	"github.com/lnetgo/lnetgo/wire"
)

// Host is the node, as the control plane sees it. It is called with the control lock held.
type Host interface {
	// Now returns the time as of the latest tick, and makes sure that another follows.
	Now() time.Duration
	// Running is false once the node has begun to close.
	Running() bool
	// Yield lets the shards that the host has locked get on with their traffic.
	Yield()
	// NextShard returns the shard for a new address.
	NextShard() *paths.Shard

	// Ping and Push send one of LNet's own requests. Each calls then once, perhaps at once.
	Ping(r Request, then func(Answer, error))
	Push(r Request, info []byte, then func(error))
	// NotSent returns the error of a discovery ping for which there is no path.
	NotSent(target wire.ProcessID, cause error) error
	// Classify says what the error of a Ping or Push means.
	Classify(error) Cause
	// DiscoveryEnded deals with the messages that are parked in d.
	DiscoveryEnded(p *Remote, d *Discovery, err error)

	// Busy reports whether p has an attempt from r, or from any rail if r is nil.
	Busy(r *Rail, p *Remote) bool
	// CanLeave reports whether a message on the path has another to take.
	CanLeave(r *Rail, p *Remote) bool
	// PathFailed moves what waits for the credits of a path on which a message has failed.
	PathFailed(r *Rail, p *Remote)
	// PeerNIDown and PeerNIRemoved move messages off p.
	PeerNIDown(p *Remote)
	PeerNIRemoved(p *Remote)
	// RouteDown moves the requests that wait to take a route, and RouteAvoided those whose
	// destination has come to avoid it.
	RouteDown(*selector.Route)
	RouteAvoided(*selector.Route)
	// Disconnect gives up a path's connections.
	Disconnect(r *Rail, p *Remote)
	// VisitUsed calls f for each peer NI that a message or an attached buffer needs.
	VisitUsed(f func(*Remote))

	Notify(Change)
	Warn(text string, details ...any)
}

// Request describes a ping or a push.
type Request struct {
	Target wire.ProcessID
	// Source may be nil.
	Source *Rail
	// Via, if it is valid, is the only gateway that may be taken.
	Via     wire.NID
	Timeout time.Duration
	// OnlyTarget keeps to the target's NID. Probe also makes one attempt only, which
	// costs no health.
	OnlyTarget, Probe bool
}

// Answer is what a ping brings.
type Answer struct {
	Info wire.PingInfo
	// Native says that the peer runs this package.
	Native bool
	// RoutedFrom is the source of the ping, if it was routed.
	RoutedFrom *Rail
}

// Cause is what a failure says about a path.
type Cause struct {
	// Local says that the reason lies with this node.
	Local bool
	// TimedOut says that the request's time ran out, and Dialling that it had no connection.
	TimedOut, Dialling bool
}

// Change is news of an interface, a peer or a route.
type Change struct {
	Kind       ChangeKind
	NID, Local wire.NID
	Net        wire.Net
}

// ChangeKind says what changed.
type ChangeKind uint8

// The kinds of change.
const (
	PeerChanged ChangeKind = iota
	PeerNIUp
	PeerNIDown
	PathSilent
	PathRestored
	RouteUp
	RouteDown
)

// Config holds the settings of transport.Config that concern the control plane.
type Config struct {
	Selector selector.Config
	PID      wire.PID
	// Discoverable says that a kernel can dial the node at every NID, which it will do if
	// it is told of them.
	Discoverable     bool
	DisableDiscovery bool

	MaxPeers, MaxPeerNIDs int
	PeerExpiry            time.Duration

	RecoveryLimit, FailoverDelay time.Duration

	// RouterCheckInterval is zero if gateways that work are not checked.
	RouterCheckInterval, RouterPingTimeout time.Duration
	IgnoreRouterFarSide                    bool
}

// Counters are the control plane's statistics.
type Counters struct {
	RefusedPeers, RefusedNIDs, Expired, ProbesDelayed uint64
}

// Table is the control plane of one node.
type Table struct {
	// Selector may be read by anybody. Only the Table adds and removes things.
	Selector *selector.Selector
	Counters Counters
	// Self stands for the node itself, as the peer of 0@lo.
	Self *Remote

	// noDiscovery stands in for config.DisableDiscovery, and may be read by anybody.
	noDiscovery atomic.Bool

	config Config
	host   Host
	rails  []*Rail // those that are being removed too

	addresses map[wire.NID]*Address
	batches   []slots.Batch[Remote] // for each shard but the first
	sponsor   *Address              // see newRemote
	callerIP  netip.Addr
	peerPool  share.Pool
	nidPool   share.Pool
	users     map[wire.NID]list.List[Remote] // those with a user-flagged PID
	retired   map[wire.ProcessID][]*Remote   // removed while they had attempts
	sweepAt   time.Duration

	announced  atomic.Pointer[announcement]
	pushing    int // announcements that are under way
	forwarding bool
	forwardAt  time.Duration // forwarding was last turned on or off
	linkLosses int           // the times that a local NI lost its link or was removed

	recovery *recovery // nil until a path is in doubt
	routing  atomic.Pointer[routing]
}

// New returns a table that knows no interface and no peer.
func New(c Config, host Host) *Table {
	const averageNIDs = 8
	t := &Table{config: c, host: host}
	t.noDiscovery.Store(c.DisableDiscovery)
	c.Selector.NewOwner = t.newRemote
	t.Selector = selector.New(c.Selector)
	t.peerPool.Init(share.Rules{Limit: int64(c.MaxPeers)})
	t.nidPool.Init(share.Rules{Limit: (averageNIDs - 1) * int64(c.MaxPeers)})
	t.Self = &Remote{table: t, Address: &Address{Address: paths.Address{Shard: host.NextShard()}}}
	t.Self.Hop.Address = &t.Self.Address.Address
	t.Announce()
	return t
}

// Tick does what is due, and returns when it next needs to be called.
func (t *Table) Tick(now time.Duration) time.Duration {
	t.tendPaths(now)
	t.tendRoutes(now)
	return min(t.ReviewRails(), t.expirePeers(now))
}

// NextTimer returns when the next probe or gateway check is due. It is for a node that
// is going to sleep, since it looks at every slot of their wheels.
func (t *Table) NextTimer(now time.Duration) time.Duration {
	next := wheel.Never
	if r := t.recovery; r != nil {
		if next = r.timers.Next(now); r.due.Len() > 0 {
			next = now + wheel.Tick
		}
	}
	if r := t.routing.Load(); r != nil {
		next = min(next, r.checks.Next(now), r.avoidances.Next(now))
	}
	return next
}

// A stamp is a time that any goroutine may set.
type stamp struct{ at atomic.Int64 }

func (s *stamp) get() time.Duration { return time.Duration(s.at.Load()) }

// set writes only once for each tick, since a write costs more than a read.
func (s *stamp) set(now time.Duration) {
	if s.get() != now {
		s.at.Store(int64(now))
	}
}
