package transport

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/ratelog"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/loopback"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/wire"
)

// Node is one LNet node. Its methods are safe for concurrent use.
type Node struct {
	config Config // with defaults; the lists in it are left empty
	log    *slog.Logger
	sel    *selector.Selector
	cookie uint64 // tells this node's wire handles from an earlier one's
	loop   *rail
	self   *remote // the sender of what arrives on loop

	reconfiguring turnstile // held while an interface opens or closes
	regions       regions
	background    sync.WaitGroup
	closed        chan struct{}

	// mu guards the rest, and every rail, remote, message and receipt. No backend
	// or callback is called with it held: see actions.go.
	mu      sync.Mutex
	phase   phase
	actions []action
	changes []Change // the first is being reported
	clock   clock
	rails   []*rail

	serial   slots.Serial
	messages slots.Table[message]
	receipts slots.Table[receipt]
	load     load
	passive  passive

	announced announcement
	watched   map[pathKey]*watch
	gateways  map[wire.NID]*gateway
	// removedRoutes lists, by remote network, the gateways whose route to it was removed.
	removedRoutes map[wire.Net][]wire.NID
	linkLosses    int // counts the times that a local NI lost its link or was removed
	router        router
	stats         Stats
}

// phase only rises.
type phase uint8

const (
	running  phase = iota
	draining       // no new work; responses that are owed may still leave
	stopping       // nothing more is sent
	stopped
)

// closeGrace bounds the draining phase.
const closeGrace = time.Second

// New opens the interfaces and returns a running node. The context bounds the
// call alone.
func New(ctx context.Context, c Config) (*Node, error) {
	if err := c.complete(); err != nil {
		return nil, err
	}
	n := &Node{
		config: c,
		log:    ratelog.New(c.Logger),
		sel: selector.New(selector.Config{
			Sensitivity: max(c.HealthSensitivity, 0),
			Threshold:   c.HealthyThreshold,
			Repin:       c.Repin,
			NUMARange:   c.NUMARange,
			Distance:    c.NUMADistance,
		}),
		cookie:        rand.Uint64() >> (64 - cookieBits),
		closed:        make(chan struct{}),
		reconfiguring: make(turnstile, 1),
		clock:         clock{born: time.Now()},
		router:        newRouter(&c),
	}
	n.config.Interfaces, n.config.Peers, n.config.Routes, n.config.Policies = nil, nil, nil, nil
	n.loop = &rail{node: n, spec: Interface{NID: wire.LoopbackNID()}}
	n.loop.ni = loopback.New(n.loop)
	n.self = &remote{node: n}
	n.mu.Lock()
	n.announce()
	n.unlock()

	err := errors.Join(each(c.Interfaces, func(i Interface) error { return n.AddInterface(ctx, i) }))
	if err == nil {
		err = errors.Join(
			each(c.Peers, n.ConfigurePeer),
			each(c.Policies, func(p Policy) error { return n.AddPolicy(p, -1) }))
	}
	if err == nil { // last, since a route is checked as soon as it is added
		err = n.addRoutes(c.Routes)
	}
	if err != nil {
		_ = n.Close()
		return nil, err
	}
	return n, nil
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
	return wire.ProcessID{NID: n.self.primary(), PID: n.config.PID}
}

// NIDs returns the node's NIDs, the primary first, without 0@lo.
func (n *Node) NIDs() []wire.NID {
	var nids []wire.NID
	for _, local := range n.sel.Locals() {
		nids = append(nids, local.NID())
	}
	return nids
}

// Config returns the configuration now in force, with its defaults filled in.
func (n *Node) Config() Config {
	c := n.config
	n.mu.Lock()
	defer n.mu.Unlock()
	c.Forward = n.router.on
	for _, local := range n.sel.Locals() {
		c.Interfaces = append(c.Interfaces, railOf(local).spec)
	}
	for peer := range n.sel.Peers() {
		if peer.Static() {
			c.Peers = append(c.Peers, StaticPeer{NIDs: nidsOf(peer), NonMultiRail: !peer.MultiRail()})
		}
	}
	slices.SortFunc(c.Peers, func(a, b StaticPeer) int { return a.NIDs[0].Compare(b.NIDs[0]) })
	for _, route := range n.sel.Routes() {
		c.Routes = append(c.Routes, route.Spec())
	}
	c.Policies = n.sel.Policies()
	return c
}

// Done returns a channel that is closed once Close has finished.
func (n *Node) Done() <-chan struct{} { return n.closed }

// Close fails every unfinished operation with ErrClosed, unlinks every buffer,
// lets the ACKs and REPLYs that are owed leave, and closes the interfaces. It
// returns after the last callback; from inside a callback, it returns at once and
// the node closes behind it.
func (n *Node) Close() error {
	n.mu.Lock()
	first := n.phase == running
	if first {
		n.phase = draining
		n.abandonWork(false)
	}
	n.unlockAside()
	if insideCallback() {
		if first {
			go func() { _ = n.shutDown() }()
		}
		return nil
	}
	if first {
		return n.shutDown()
	}
	<-n.closed
	return nil
}

func (n *Node) shutDown() error {
	defer close(n.closed)
	grace, cancel := context.WithTimeout(context.Background(), closeGrace)
	defer cancel()
	_ = n.waitUntil(grace, n.idle)

	n.reconfiguring.Lock()
	defer n.reconfiguring.Unlock()
	n.mu.Lock()
	n.phase = stopping
	n.abandonWork(true)
	rails := slices.Clone(n.rails)
	n.unlock()
	var err error
	for _, r := range rails {
		err = errors.Join(err, n.closeRail(r))
	}
	_ = n.waitUntil(context.Background(), n.idle)

	n.mu.Lock()
	n.phase = stopped
	n.clock.stop()
	n.mu.Unlock()
	n.background.Wait()
	return errors.Join(err, n.loop.ni.Close())
}

func (n *Node) idle() bool { return n.messages.Len() == 0 && n.receipts.Len() == 0 }

// abandonWork ends the node's own requests or, with all, every message.
func (n *Node) abandonWork(all bool) {
	for m := range n.messages.All() {
		if all || m.role == roleRequest {
			n.interrupt(m, ErrClosed)
		}
	}
	for r := range n.receipts.All() {
		if r.held != nil {
			n.dropHeld(r)
		}
	}
	for a := range n.passive.attachments.All() {
		if !a.detached {
			n.unlink(a)
		}
	}
	n.load.signal()
}

// load is what counts against the Limits, and a way to wait for it to fall.
type load struct {
	operations, responses, lazyMessages int
	operationBytes, lazyBytes           int64
	fell                                chan struct{} // nil while nobody waits
}

func (l *load) signal() {
	if l.fell != nil {
		close(l.fell)
		l.fell = nil
	}
}

// waitUntil tries ready, under the lock, whenever a message or receipt ends.
func (n *Node) waitUntil(ctx context.Context, ready func() bool) error {
	for {
		n.mu.Lock()
		if ready() {
			n.mu.Unlock()
			return nil
		}
		if n.load.fell == nil {
			n.load.fell = make(chan struct{})
		}
		fell := n.load.fell
		n.mu.Unlock()
		select {
		case <-fell:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// turnstile is a lock that may be held across a sleep: under testing/synctest,
// waiting for a sync.Mutex would stop the clock.
type turnstile chan struct{}

func (t turnstile) Lock()   { t <- struct{}{} }
func (t turnstile) Unlock() { <-t }
