package transport

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/ratelog"
	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/loopback"
	"github.com/lnetgo/lnetgo/transport/internal/ops"
	"github.com/lnetgo/lnetgo/transport/internal/peers"
	"github.com/lnetgo/lnetgo/transport/internal/portal"
	"github.com/lnetgo/lnetgo/transport/internal/router"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/wire"
)

// Node is one LNet node. Its methods are safe for concurrent use.
type Node struct {
	config Config // with defaults; the lists in it are left empty
	// live is config as Reconfigure has last changed it. The settings that it lists are read here.
	live   atomic.Pointer[Config]
	log    *slog.Logger
	cookie uint64 // tells this node's wire handles from an earlier one's
	tag    uint   // see callback.go
	loop   *peers.Rail

	// Healthy traffic uses these without the control lock.
	selector     *selector.Selector
	peers        *peers.Table
	portals      *portal.Table
	shards       atomic.Pointer[[]*shard]
	phase        atomic.Uint32
	router       atomic.Pointer[router.Router] // nil unless the node has ever forwarded
	forwardUntil atomic.Int64
	room         ops.Room
	responses    share.Pool
	clock        clock
	counters     counters

	// controlMu is the control lock. See section.go for what it guards.
	controlMu    sync.Mutex
	control      section
	maxShards    int
	addresses    int // how many have been given a shard
	mostMessages int
	keepers      []*keeper

	changes       changeQueue
	handover      handover
	inboxes       sync.Map // by portal
	regions       regions
	reconfiguring turnstile // held while an interface opens or closes
	background    sync.WaitGroup
	progress      chan struct{} // signalled, while the node closes, when something may have ended
	closed        chan struct{}
}

// responsePatience is how long an address that takes no response keeps its share while
// the responses are all but used up.
const responsePatience = 5 * time.Second

// New opens the interfaces and returns a running node. The context bounds the
// call alone.
func New(ctx context.Context, c Config) (*Node, error) {
	// Shards are made as addresses turn up. With several for each core, two cores seldom
	// want the same one.
	return newNode(ctx, c, min(max(64, 4*runtime.GOMAXPROCS(0)), slots.MaxShards))
}

func newNode(ctx context.Context, c Config, maxShards int) (*Node, error) {
	if err := c.complete(); err != nil {
		return nil, err
	}
	n := &Node{
		config: c, log: ratelog.New(c.Logger), cookie: rand.Uint64() >> (64 - cookieBits), tag: tags.take(),
		clock: clock{born: time.Now()}, maxShards: maxShards,
		reconfiguring: make(turnstile, 1), progress: make(chan struct{}, 1), closed: make(chan struct{}),
	}
	n.config.Interfaces, n.config.Peers, n.config.Routes, n.config.Policies = nil, nil, nil, nil
	n.live.Store(&n.config)
	n.control.node, n.regions.log = n, n.log
	n.room.Init(c.Limits.Operations, c.Limits.OperationBytes)
	n.responses.Init(share.Rules{Limit: int64(c.Limits.Responses), Patience: responsePatience})
	stripes := 1 // a client has few connections to contend for its buffers
	if c.Listen {
		stripes = min(maxShards, portal.MaxStripes)
	}
	n.portals = portal.New(portal.Config{Stripes: stripes, LazyMessages: c.Limits.LazyMessages, LazyBytes: c.Limits.LazyBytes})
	n.peers = peers.New(c.forPeers(), host{&n.control})
	n.selector = n.peers.Selector
	n.loop = new(peers.Rail)
	n.loop.NID, n.loop.NI = wire.LoopbackNID(), loopback.New(&backend{node: n, rail: n.loop})

	if err := n.configure(ctx, &c); err != nil {
		_ = n.Close()
		return nil, err
	}
	return n, nil
}

func (c *Config) forPeers() peers.Config {
	return peers.Config{
		Selector: selector.Config{
			Sensitivity: max(c.HealthSensitivity, 0), Threshold: c.HealthyThreshold, Repin: c.Repin,
			NUMARange: c.NUMARange, Distance: c.NUMADistance,
		},
		PID: c.PID, Discoverable: c.discoverable(), DisableDiscovery: c.DisableDiscovery,
		MaxPeers: c.Limits.Peers, MaxPeerNIDs: c.Limits.PeerNIDs, PeerExpiry: c.Limits.PeerExpiry,
		RecoveryLimit: c.RecoveryLimit, FailoverDelay: c.FailoverDelay,
		RouterCheckInterval: max(c.RouterCheckInterval, 0), RouterPingTimeout: c.RouterPingTimeout,
		IgnoreRouterFarSide: c.IgnoreRouterFarSide,
	}
}

// configure applies the policies before the peers, so that each peer is ranked once, and
// the routes last, since a route is checked as soon as it is added.
func (n *Node) configure(ctx context.Context, c *Config) error {
	if err := n.SetForwarding(c.Forward); err != nil {
		return err
	}
	if err := each(c.Interfaces, func(i Interface) error { return n.AddInterface(ctx, i) }); err != nil {
		return err
	}
	if err := n.selector.AddPolicies(convert(c.Policies, func(p Policy) selector.Policy { return selector.Policy(p) })); err != nil {
		return invalid("%w", err)
	}
	if err := each(c.Peers, n.ConfigurePeer); err != nil {
		return err
	}
	return n.addRoutes(c.Routes)
}

func each[T any](items []T, add func(T) error) error {
	for _, item := range items {
		if err := add(item); err != nil {
			return err
		}
	}
	return nil
}

// ID returns the node's primary NID and its PID.
func (n *Node) ID() wire.ProcessID {
	return wire.ProcessID{NID: n.peers.Self.Primary(), PID: n.config.PID}
}

// NIDs returns the node's NIDs, the primary first, without 0@lo.
func (n *Node) NIDs() []wire.NID {
	return convert(n.selector.Locals(), (*selector.Local).NID)
}

// Config returns the configuration now in force, with its defaults filled in.
func (n *Node) Config() Config {
	c := *n.live.Load()
	defer n.lockControl().unlockAside()
	c.Forward = n.forwarding()
	for _, local := range n.selector.Locals() {
		r := peers.RailOf(local)
		c.Interfaces = append(c.Interfaces, Interface{NID: r.NID, Driver: r.Driver, Credits: r.Credits(), PeerCredits: r.PeerCredits})
	}
	for peer := range n.selector.Peers() {
		if peer.Static() {
			c.Peers = append(c.Peers, StaticPeer{NIDs: peers.NIDsOf(peer), NonMultiRail: !peer.MultiRail()})
		}
	}
	slices.SortFunc(c.Peers, func(a, b StaticPeer) int { return a.NIDs[0].Compare(b.NIDs[0]) })
	c.Routes = convert(n.selector.Routes(), func(r *selector.Route) Route { return Route(r.Spec()) })
	c.Policies = n.Policies()
	return c
}

// turnstile is a lock that may be held across a sleep: under testing/synctest,
// waiting for a sync.Mutex would stop the clock.
type turnstile chan struct{}

func (t turnstile) Lock()   { t <- struct{}{} }
func (t turnstile) Unlock() { <-t }
