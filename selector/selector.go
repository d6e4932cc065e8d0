// Package selector decides which local interface, peer interface and gateway a
// message takes, and what a failure does to their health. It does no I/O and has
// no goroutine or clock: package transport tells it what happened.
//
// Health and credits are kept in one object per interface, a [Local] or a [PeerNI],
// which never moves. An immutable [Peer] record lists the peer NIs of one node, and is
// replaced when peers merge or split. [Selector.Lookup], [Selector.Select],
// [Selector.Heard] and the getters of interfaces take no lock and allocate nothing.
// Everything may be called from any goroutine.
//
// Comments cite rules such as S13 and H5, which rules.go lists.
package selector

import (
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/wire"
)

const (
	// MaxHealth is the health of an interface that has not failed lately.
	MaxHealth = 1000
	// MaxLocals is the most local interfaces that a Selector holds.
	MaxLocals = 64
)

// Config holds a Selector's settings. They are taken literally: zero does not
// stand for a default.
type Config struct {
	// Sensitivity is what an incident takes from health and a received message
	// gives back. Zero freezes health.
	Sensitivity int
	// Threshold is the least health that counts as healthy.
	Threshold int
	// Repin lets a healthy interface replace the unhealthy preferred NI of a peer
	// that is reached directly. Otherwise such a send fails with ErrPreferredUnhealthy.
	Repin bool
	// NUMARange makes all NUMA distances up to it count as equal.
	NUMARange int
	// Distance gives the distance from the memory's NUMA node to an adapter's.
	// If it is nil, a node is 10 from itself and 20 from any other.
	Distance func(from, to int) int
	// NewOwner, unless it is nil, makes the Owner of each new PeerNI before anybody else
	// can see that. It may read the ID, and must not call the Selector.
	NewOwner func(*PeerNI) any
}

// A Selector holds one node's interfaces, peers, routes and policies.
type Selector struct {
	config Config
	view   atomic.Pointer[view]
	table  table

	sensitivity, numaRange atomic.Int64 // those of config, which Retune changes

	ticking atomic.Bool // Tick has been called

	mu            sync.Mutex // serialises writers
	policies      []Policy
	index         policyIndex
	routesThrough map[wire.NID][]*Route
	peers         atomic.Int64
	usedSlots     uint64 // slots that have ever held a Local
	serial        uint32 // of the latest PeerNI
	nextTurn      uint32 // where a new peer's round robin starts
}

// A view is a snapshot of everything but the peers.
type view struct {
	locals    []*Local
	slots     [MaxLocals]*Local
	all       localSet
	nets      []localNet
	groups    []localGroup
	hasPolicy bool

	routes []*Route
	// byNet is copied only when a network gets its first route or loses its last.
	byNet map[wire.Net]*atomic.Pointer[[]*Route]
}

func (v *view) routesTo(net wire.Net) []*Route {
	if routes := v.byNet[net]; routes != nil {
		return *routes.Load()
	}
	return nil
}

type localNet struct {
	net    wire.Net
	locals localSet
}

// A localSet has one bit for the slot of each Local.
type localSet = uint64

func (v *view) localsOn(net wire.Net) localSet {
	for i := range v.nets {
		if n := &v.nets[i]; n.net == net {
			return n.locals
		}
	}
	return 0
}

// first returns the Local in the lowest slot of a set that is not empty.
func (v *view) first(set localSet) *Local {
	return v.slots[bits.TrailingZeros64(set)%MaxLocals]
}

// New returns a Selector that knows no interface and no peer.
func New(c Config) *Selector {
	c.Threshold = min(max(c.Threshold, 0), MaxHealth)
	s := &Selector{config: c, index: newPolicyIndex(nil), routesThrough: make(map[wire.NID][]*Route)}
	s.Retune(c.Sensitivity, c.NUMARange)
	s.table.init()
	s.view.Store(new(view))
	return s
}

// Retune changes Config.Sensitivity and Config.NUMARange.
func (s *Selector) Retune(sensitivity, numaRange int) {
	s.sensitivity.Store(int64(min(max(sensitivity, 0), MaxHealth)))
	s.numaRange.Store(int64(numaRange))
}

// publishLocals replaces the view with one that has these local interfaces.
func (s *Selector) publishLocals(locals []*Local) {
	old := s.view.Load()
	v := &view{locals: slices.Clip(locals), hasPolicy: len(s.policies) > 0, routes: old.routes, byNet: old.byNet}
	for _, l := range locals {
		if l.alone.Swap(len(locals) == 1) {
			l.own.credits.Store(0) // Its last value is from before it became the only one.
		}
		v.slots[l.slot] = l
		v.all |= l.bit()
		i := slices.IndexFunc(v.nets, func(n localNet) bool { return n.net == l.nid.Net() })
		if i < 0 {
			i = len(v.nets)
			v.nets = append(v.nets, localNet{net: l.nid.Net()})
		}
		v.nets[i].locals |= l.bit()
	}
	for _, net := range v.nets {
		v.groups = append(v.groups, groupsOf(net.net, locals)...)
	}
	s.view.Store(v)
}

// checkNID refuses what cannot be the address of an interface.
func checkNID(nid wire.NID) error {
	switch {
	case !nid.IsValid():
		return errors.New("not a valid NID")
	case nid.IsAny():
		return errors.New("the wildcard names no interface")
	case nid.Net().Type() == wire.Lo:
		return errors.New("the loopback network takes no part in selection")
	}
	return nil
}

// AddLocal adds an interface of this node, at full health and with no credits.
// Its numaNode is -1 if unknown.
func (s *Selector) AddLocal(nid wire.NID, numaNode int, owner any) (*Local, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v := s.view.Load()
	err := checkNID(nid)
	switch {
	case err != nil:
	case s.Local(nid) != nil:
		err = ErrExists
	case len(v.locals) == MaxLocals:
		err = fmt.Errorf("a node has at most %d interfaces", MaxLocals)
	case len(v.routesTo(nid.Net())) > 0:
		err = fmt.Errorf("%v is reached by a route, which must be removed first", nid.Net())
	}
	if err != nil {
		return nil, fmt.Errorf("interface %v: %w", nid, err)
	}
	l := &Local{numaNode: numaNode, slot: uint8(bits.TrailingZeros64(^v.all))}
	l.nid, l.state, l.Owner = nid, &l.own, owner
	l.policy.Store(s.resolve(nid, &s.index.local))
	if s.usedSlots&l.bit() != 0 {
		s.clearSlot(l) // a Heard may have raced with the removal of the slot's last owner
	}
	s.usedSlots |= l.bit()
	s.publishLocals(append(v.locals, l))
	return l, nil
}

// RemoveLocal takes an interface out of selection for good. No peer prefers it after that.
func (s *Selector) RemoveLocal(l *Local) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v := s.view.Load()
	if v.slots[l.slot] != l {
		return
	}
	l.state.setFlag(flagRemoved, true)
	s.publishLocals(without(v.locals, l))
	s.clearSlot(l)
}

// clearSlot makes every peer NI forget what it knows of l's slot.
func (s *Selector) clearSlot(l *Local) {
	for ni := range s.table.all {
		ni.heardBy.And(^l.bit())
		ni.setSuspect(l, false)
	}
}

func without[T comparable](list []T, unwanted T) []T {
	return slices.DeleteFunc(slices.Clone(list), func(x T) bool { return x == unwanted })
}

// Local returns this node's interface with that NID, or nil.
func (s *Selector) Local(nid wire.NID) *Local {
	for _, l := range s.view.Load().locals {
		if l.nid == nid {
			return l
		}
	}
	return nil
}

// Locals returns this node's interfaces in the order in which they were added. The
// caller must not change the slice.
func (s *Selector) Locals() []*Local { return s.view.Load().locals }

// HasNet reports whether this node has an interface on net, up or down.
func (s *Selector) HasNet(net wire.Net) bool { return s.view.Load().localsOn(net) != 0 }
