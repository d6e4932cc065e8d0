package peers

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/portal"
	"github.com/lnetgo/lnetgo/transport/internal/router"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
	"github.com/lnetgo/lnetgo/wire"
)

// Address is the far end of connections, with its account in each pool. A peer can
// claim any PID, and as a router any source, but it cannot choose its address.
type Address struct {
	paths.Address
	Responses share.Account
	Portal    portal.Account
	Router    router.Account

	key   wire.NID
	users int // remotes that are at it, or that it sponsors
	named *namedAccounts
}

// namedAccounts are charged for the peers that an address has named.
type namedAccounts struct{ peers, nids, probes share.Account }

func (a *Address) accounts() *namedAccounts {
	if a.named == nil {
		a.named = new(namedAccounts)
	}
	return a.named
}

// enlarge gives a gateway's address a router's share of what its messages use.
func (a *Address) enlarge() {
	a.Responses.Enlarge()
	a.Router.Enlarge()
	a.accounts().peers.Enlarge()
	a.accounts().nids.Enlarge()
}

// keyOf names an IP address by its NID on one fixed network, so that it is the same on
// all of them. A NID that has no IP address names itself.
func keyOf(nid wire.NID, ip netip.Addr) wire.NID {
	if !ip.IsValid() {
		ip = nid.Addr()
	}
	if !ip.IsValid() {
		return nid
	}
	return wire.NIDFromAddr(keyNet, ip)
}

var keyNet = wire.MustParseNet("tcp")

// useAddress returns the address with that key, which lasts until releaseAddress.
func (t *Table) useAddress(key wire.NID) *Address {
	a := t.addresses[key]
	if a == nil {
		if t.addresses == nil {
			t.addresses = make(map[wire.NID]*Address)
		}
		a = &Address{Address: paths.Address{Shard: t.host.NextShard()}, key: key}
		t.addresses[key] = a
	}
	a.users++
	return a
}

func (t *Table) releaseAddress(a *Address) {
	if a.users--; a.users == 0 && t.addresses[a.key] == a {
		delete(t.addresses, a.key)
	}
}

// Remote is the node's record of one peer NI. The lock of its address's shard guards
// its Hop.
type Remote struct {
	paths.Hop
	Address *Address
	// Discovery is the one that is under way, or nil.
	Discovery *Discovery

	table           *Table
	usedAt, heardAt stamp
	known           atomic.Pointer[peerState] // nil until it is configured, discovered or has pushed
	shownFrom       atomic.Pointer[[]*Rail]   // see peerState.oneSource
	routes          atomic.Pointer[routeTrials]
	watched         atomic.Bool // a path to it is in doubt
	gatewayNID      atomic.Bool // a gateway has listed its NID
	unchecked       atomic.Bool // it is a gateway whose first check is under way

	preferredByCaller bool
	namesPeer         bool // the peer was first known by this NID, and keeps it even if it removes the NI
	added             bool // by AddPeer, so that it never expires
	unlisted          bool // the peer's latest ping info lacks it

	sponsor  *Address    // what made the node remember it; nil for the node's own callers
	chargeIn *share.Pool // the pool in which it holds a unit, or nil
	userLink list.Link[Remote]
	trouble  *trouble // nil until something goes wrong
}

// RemoteOf returns the record of a peer NI. It needs no lock.
func RemoteOf(cell *selector.PeerNI) *Remote { return cell.Owner.(*Remote) }

// newRemote makes the record of a peer NI that the selector is adding. The selector
// cannot pass on who has caused that, so its caller leaves that in the table.
func (t *Table) newRemote(cell *selector.PeerNI) any {
	id := cell.ID()
	address := t.useAddress(keyOf(id.NID, t.callerIP))
	p := t.batchOf(address.Shard).New()
	p.table, p.Address, p.sponsor = t, address, t.sponsor
	p.ID, p.Cell, p.Hop.Address = id, cell, &p.Address.Address
	p.usedAt.set(t.host.Now())
	if p.sponsor != nil {
		p.sponsor.users++
	}
	if i := slices.IndexFunc(t.rails, func(r *Rail) bool { return r.NID.Net() == id.NID.Net() }); i >= 0 {
		p.SetCredits(t.rails[i].PeerCredits)
	}
	if r := t.routing.Load(); r != nil && r.gatewayNIDs[id.NID] > 0 {
		p.gatewayNID.Store(true)
	}
	if id.PID.IsUser() {
		if t.users == nil {
			t.users = make(map[wire.NID]list.List[Remote])
		}
		users := t.users[id.NID]
		users.PushBack(&p.userLink, p)
		t.users[id.NID] = users
	}
	return p
}

// batchOf returns nil for the first shard, which is all that a small client has.
func (t *Table) batchOf(shard *paths.Shard) *slots.Batch[Remote] {
	number := int(shard.Serial.Shard)
	if number == 0 {
		return nil
	}
	for len(t.batches) < number {
		t.batches = append(t.batches, slots.Batch[Remote]{})
	}
	return &t.batches[number-1]
}

// forget undoes newRemote, once the selector has removed the peer NI.
func (t *Table) forget(p *Remote) {
	t.charge(p, nil)
	t.releaseAddress(p.Address)
	if p.sponsor != nil {
		t.releaseAddress(p.sponsor)
	}
	if users, ok := t.users[p.ID.NID]; ok && p.ID.PID.IsUser() {
		if users.Remove(&p.userLink); users.Len() == 0 {
			delete(t.users, p.ID.NID)
		} else {
			t.users[p.ID.NID] = users
		}
	}
	if t.host.Busy(nil, p) {
		if t.retired == nil {
			t.retired = make(map[wire.ProcessID][]*Remote)
		}
		t.retired[p.ID] = append(t.retired[p.ID], p)
	}
}

// claimOf returns a sponsor's claim on the pool of peers, or on that of further NIDs.
func (t *Table) claimOf(pool *share.Pool, sponsor *Address, units int) share.Claim {
	c := share.Claim{Units: int64(units)}
	if sponsor != nil && pool == &t.peerPool {
		c.From = &sponsor.accounts().peers
	} else if sponsor != nil {
		c.From = &sponsor.accounts().nids
	}
	return c
}

func (t *Table) hasRoom(pool *share.Pool, sponsor *Address, units int) bool {
	claim := t.claimOf(pool, sponsor, units)
	if !pool.Take(nil, claim, 0) {
		return false
	}
	pool.Give(nil, claim, 0, false)
	return true
}

// charge moves p's unit to another pool, or to none. Whoever must stay within a limit has
// checked it beforehand.
func (t *Table) charge(p *Remote, pool *share.Pool) {
	if p.chargeIn == pool {
		return
	}
	if old := p.chargeIn; old != nil {
		old.Give(nil, t.claimOf(old, p.sponsor, 1), 0, false)
	}
	if p.chargeIn = pool; pool != nil {
		pool.Force(t.claimOf(pool, p.sponsor, 1), 0)
	}
}

// Owns reports whether nid is one of the NIDs of p's node. It needs no lock.
func (p *Remote) Owns(nid wire.NID) bool {
	if p.Cell == nil {
		return nid.Net().Type() == wire.Lo || p.table.Selector.Local(nid) != nil
	}
	for _, ni := range p.Cell.Peer().NIs() {
		if ni.NID() == nid {
			return true
		}
	}
	return false
}

// Primary returns the primary NID of p's node. It needs no lock.
func (p *Remote) Primary() wire.NID {
	if p.Cell != nil {
		return p.Cell.Peer().Primary()
	}
	if locals := p.table.Selector.Locals(); len(locals) > 0 {
		return locals[0].NID()
	}
	return wire.LoopbackNID()
}

// Known reports whether p has been configured or discovered, or has pushed. It needs no lock.
func (p *Remote) Known() bool { return p.known.Load() != nil }

// Touch keeps p from expiring. It needs no lock.
func (p *Remote) Touch(now time.Duration) { p.usedAt.set(now) }

// Successor returns the peer NI that takes the messages of a removed one, or nil.
func (p *Remote) Successor() *Remote {
	if known := p.known.Load(); known != nil && !known.primary.Removed() {
		return RemoteOf(known.primary)
	}
	return nil
}

// Find returns the record of a peer NI, or nil. It needs no lock.
func (t *Table) Find(id wire.ProcessID) *Remote {
	if cell := t.Selector.Lookup(id); cell != nil {
		return RemoteOf(cell)
	}
	return nil
}

// IsInterfaceNID reports whether an interface can have that NID.
func IsInterfaceNID(nid wire.NID) bool {
	return nid.IsValid() && !nid.IsAny() && nid.Net().Type() != wire.Lo
}

// IsSelf reports whether id names this node. It needs no lock.
func (t *Table) IsSelf(id wire.ProcessID) bool {
	return id.NID.Net().Type() == wire.Lo || id.PID == t.config.PID && t.Selector.Local(id.NID) != nil
}

// ErrNotAPeer is why Remember refuses an id that no peer can have.
var ErrNotAPeer = errors.New("cannot be a peer")

// Remember returns the record of a peer NI, and makes one if the sponsor has room. The
// sponsor is the address that has named the peer, or nil for the node's own callers.
func (t *Table) Remember(id wire.ProcessID, sponsor *Address) (*Remote, error) {
	if p := t.Find(id); p != nil {
		return p, nil
	}
	if !IsInterfaceNID(id.NID) || id.PID == wire.AnyPID {
		return nil, fmt.Errorf("%s %w", id, ErrNotAPeer)
	}
	if limit := t.config.MaxPeers; t.Selector.Len() >= limit {
		t.Counters.RefusedPeers++
		t.host.Warn("refused a new peer: the peer table is full", "peer", id, "limit", limit)
		return nil, fmt.Errorf("%d peers are known: %w", limit, lnd.ErrLimit)
	}
	if sponsor != nil && !t.hasRoom(&t.peerPool, sponsor, 1) {
		t.Counters.RefusedPeers++
		t.host.Warn("refused a new peer: the address that named it has its share of the peer table", "peer", id, "address", sponsor)
		return nil, fmt.Errorf("%s has its share of the peer table: %w", sponsor, lnd.ErrLimit)
	}
	t.sponsor = sponsor
	p := RemoteOf(t.Selector.Add(id))
	t.sponsor = nil
	t.charge(p, &t.peerPool)
	return p, nil
}

// RememberCaller is Remember for the far end of a connection, which sponsors itself.
func (t *Table) RememberCaller(id wire.ProcessID, ip netip.Addr) (*Remote, error) {
	a := t.useAddress(keyOf(id.NID, ip))
	defer t.releaseAddress(a)
	t.callerIP = ip
	defer func() { t.callerIP = netip.Addr{} }()
	return t.Remember(id, a)
}

func (a *Address) String() string {
	if ip := a.key.Addr(); ip.IsValid() {
		return ip.String()
	}
	return a.key.String()
}

// Named returns the peer NIs that a backend's name for a peer covers, with those that
// have left the table and still have attempts.
func (t *Table) Named(name wire.ProcessID) (all []*Remote) {
	id := name
	if !name.PID.IsUser() || name.PID == wire.AnyPID {
		id.PID = wire.LustrePID
	}
	if p := t.Find(id); p != nil {
		all = append(all, p)
	}
	all = append(all, t.retired[id]...)
	if users := t.users[name.NID]; name.PID == wire.AnyPID {
		for p := range users.All() {
			if t.host.Busy(nil, p) {
				all = append(all, p)
			}
		}
	}
	return all
}

// expirePeers forgets idle peers, and returns when to look again.
func (t *Table) expirePeers(now time.Duration) time.Duration {
	if t.Selector.Len() == 0 && len(t.retired) == 0 {
		return wheel.Never
	}
	if expiry := t.config.PeerExpiry; now >= t.sweepAt {
		if t.sweepAt = now + expiry/2; now >= expiry {
			t.sweep(now)
		}
	}
	return t.sweepAt
}

func (t *Table) sweep(now time.Duration) {
	t.host.VisitUsed(func(p *Remote) { p.Touch(now) })
	inUse := func(ni *selector.PeerNI) bool {
		p := RemoteOf(ni)
		return now-p.usedAt.get() < t.config.PeerExpiry || p.preferredByCaller || p.added || t.gatewayAt(p.ID.NID) != nil
	}
	for peer := range t.Selector.Peers() {
		if !peer.Static() && !slices.ContainsFunc(peer.NIs(), inUse) {
			t.remove(peer)
			t.Counters.Expired++
			t.host.Yield()
		}
	}
	for id, remotes := range t.retired {
		if t.retired[id] = slices.DeleteFunc(remotes, func(p *Remote) bool { return !t.host.Busy(nil, p) }); len(t.retired[id]) == 0 {
			delete(t.retired, id)
		}
	}
}

func (t *Table) remove(peer *selector.Peer) {
	t.Selector.RemovePeer(peer)
	for _, ni := range peer.NIs() {
		t.forget(RemoteOf(ni))
	}
}
