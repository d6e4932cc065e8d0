package lndtest

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/intercept"
	"github.com/lnetgo/lnetgo/wire"
)

// A Network is a backend that carries messages in memory, between NIDs of the
// same net, of any type.
//
// Two processes share one connection, which delivers in order; an unanswered
// header holds it back. A send succeeds once the message is in the connection's
// buffer of 256 KiB. On o2ib nets GETs are direct and an NI is an
// [lnd.Registrar]. Any number of PIDs may share a NID, and one of them may
// listen.
//
// An idle NI has no goroutine or timer, and a steady flow of messages allocates
// nothing. To use a Network in a synctest bubble, make it there. All methods may
// be called from any goroutine. Faults belong to a NID: they may be set before
// an NI opens there, and they outlast it.
type Network struct {
	interceptors, reordering intercept.Chain
	observers                hooks[func(Message)]

	// mu guards every site, NI, connection and message. No callback runs under it.
	mu         sync.Mutex
	sites      map[wire.NID]*site
	cutPairs   map[[2]*site]bool
	pool       pool
	registered int
}

// A site is a NID: its faults, and whatever is open at it.
type site struct {
	nid      wire.NID
	info     lnd.Info
	nis      map[wire.PID]*ni
	listener *ni
	conns    map[*conn]bool // the live connection ends at the site or towards it

	cut, down, paused bool
	delay             time.Duration
	dialFailure       lnd.Status
}

// NewNetwork returns a network with no faults and nothing on it.
func NewNetwork() *Network {
	return &Network{sites: map[wire.NID]*site{}, cutPairs: map[[2]*site]bool{}}
}

// Open implements [lnd.Driver].
func (n *Network) Open(ctx context.Context, c lnd.Config, h lnd.Handler) (lnd.NI, error) {
	return n.interceptors.Wrap(n.reordering.Wrap(fabric{n})).Open(ctx, c, h)
}

// A fabric is the network beneath its interceptors.
type fabric struct{ *Network }

func (f fabric) Open(ctx context.Context, c lnd.Config, h lnd.Handler) (lnd.NI, error) {
	n := f.Network
	if err := ctx.Err(); err != nil {
		return nil, &lnd.Error{Stage: lnd.StageOpen, Err: err}
	}
	if !c.NID.IsValid() || c.NID.IsAny() {
		return nil, &lnd.Error{Stage: lnd.StageOpen, Err: fmt.Errorf("%w: %q", lnd.ErrNoInterface, c.NID)}
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	s := n.site(c.NID)
	if s.nis[c.PID] != nil || c.Listen && s.listener != nil {
		return nil, &lnd.Error{Stage: lnd.StageOpen, Err: fmt.Errorf("%v: %w", c.NID, lnd.ErrInUse)}
	}
	c.Timeout = cmp.Or(c.Timeout, lnd.DefaultTimeout)
	opened := newNI(n, s, c, h)
	s.nis[c.PID] = opened
	if c.Listen {
		s.listener = opened
	}
	if opened.rdma {
		return registrar{opened}, nil
	}
	return opened, nil
}

// SetInfo sets the device, NUMA node and credits that NIs opened at nid from now
// on report. Zero credits mean the kernel's 256 in all and 8 to a peer.
func (n *Network) SetInfo(nid wire.NID, info lnd.Info) {
	n.change(nid, func(s *site) { s.info = info })
}

// Registered returns the number of memory regions that open NIs have registered.
func (n *Network) Registered() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.registered
}

func (n *Network) site(nid wire.NID) *site {
	s := n.sites[nid]
	if s == nil {
		s = &site{
			nid:   nid,
			info:  lnd.Info{Device: "mem0", NUMANode: -1},
			nis:   map[wire.PID]*ni{},
			conns: map[*conn]bool{},
		}
		n.sites[nid] = s
	}
	return s
}

// change alters a site and lets its connections react.
func (n *Network) change(nid wire.NID, alter func(*site)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	s := n.site(nid)
	alter(s)
	// What a cut held up crosses first, before either end can learn that the
	// other has gone and dial anew.
	for c := range s.conns {
		c.releaseStranded()
	}
	for c := range s.conns {
		c.advance()
	}
	for _, at := range s.nis {
		at.wakeReader()
	}
}

// severed reports whether nothing passes between two sites.
func (n *Network) severed(a, b *site) bool {
	return a.cut || b.cut || a.down || b.down || len(n.cutPairs) > 0 && n.cutPairs[[2]*site{a, b}]
}
