package control

import (
	"context"
	"errors"
	"slices"
	"strconv"

	"github.com/lnetgo/lnetgo/internal/lnetyaml"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func (c *Controller) peer(nid wire.NID) (transport.PeerStatus, error) {
	if peer, known := c.Node.Peer(wire.ProcessID{NID: nid, PID: wire.LustrePID}); known {
		return peer, nil
	}
	return transport.PeerStatus{}, notFound("no peer has the NID %s", nid)
}

func nidsOf(peer transport.PeerStatus) (nids []wire.NID) {
	for _, ni := range peer.NIs {
		nids = append(nids, ni.NID)
	}
	return nids
}

func (c *Controller) showPeers(r *Request) (document, error) {
	peers := c.Node.Peers()
	if r.NID.IsValid() { // clients that do not listen may share it
		peers = slices.DeleteFunc(peers, func(p transport.PeerStatus) bool { return !slices.Contains(nidsOf(p), r.NID) })
		if len(peers) == 0 {
			return nil, notFound("no peer has the NID %s", r.NID)
		}
	}
	return fields("peer", list(peers, func(p transport.PeerStatus) lnetyaml.Map {
		m := fields("primary nid", p.ID.NID, "Multi-Rail", p.MultiRail)
		if p.ID.PID != wire.LustrePID {
			m.Add("pid", p.ID.PID.String())
		}
		if r.Verbose > 0 {
			m = append(m, fields("peer state", stateBits(&p), "static", p.Static, "discovered", p.Discovered)...)
		}
		m.Add("peer ni", list(p.NIs, func(ni transport.PeerNIStatus) lnetyaml.Map { return peerNI(&ni, r.Verbose) }))
		return m
	})), nil
}

// stateBits gives those bits of a kernel's peer state that have a meaning here.
func stateBits(p *transport.PeerStatus) (state int) {
	const multiRail, configured, discovered, nidsUpToDate = 1 << 0, 1 << 3, 1 << 4, 1 << 8
	for bits, set := range map[int]bool{multiRail: p.MultiRail, configured: p.Static, discovered | nidsUpToDate: p.Discovered} {
		if set {
			state |= bits
		}
	}
	return state
}

func peerNI(ni *transport.PeerNIStatus, verbose int) lnetyaml.Map {
	m := fields("nid", ni.NID, "state", upOrDown(ni.Up))
	if ni.Preferred.IsValid() {
		m.Add("preferred nid", ni.Preferred)
	}
	m.AddFilled("silent from", numbered(ni.SilentFrom))
	if verbose == 0 {
		return m
	}
	m = append(m, fields("max_ni_tx_credits", ni.Credits, "available_tx_credits", ni.FreeCredits,
		"min_tx_credits", ni.FewestCredits, "tx_q_num_of_buf", max(0, -ni.FreeCredits))...)
	m = append(m, traffic(&ni.NIStatus, verbose)...)
	if f := &ni.Failures; verbose >= 2 {
		m.Add("health stats", slices.Concat(
			fields("health value", ni.Health, "dropped", f[lnd.RemoteDropped], "timeout", f[lnd.RemoteTimeout],
				"error", f[lnd.RemoteError], "network timeout", f[lnd.NetworkTimeout]),
			probes(&ni.NIStatus),
			fields("address error", f[lnd.AddressError], "unreachable", f[lnd.Unreachable],
				"connect error", f[lnd.ConnectError], "rejected", f[lnd.Rejected]),
		))
	}
	return m
}

// numbered lists plain values as lnetctl does, under the keys 0, 1 and so on.
func numbered[T any](values []T) (m lnetyaml.Map) {
	for i, v := range values {
		m.Add(strconv.Itoa(i), v)
	}
	return m
}

// lustrePeers leaves out the clients that do not listen, which a NID does not name.
func (c *Controller) lustrePeers() []transport.PeerStatus {
	return slices.DeleteFunc(c.Node.Peers(), func(p transport.PeerStatus) bool { return p.ID.PID != wire.LustrePID })
}

func (c *Controller) listPeers(*Request) (document, error) {
	return fields("peer list", list(c.lustrePeers(), func(p transport.PeerStatus) lnetyaml.Map { return fields("nid", p.ID.NID) })), nil
}

// primary returns the peer whose primary NID is nid.
func (c *Controller) primary(nid wire.NID) (transport.PeerStatus, error) {
	peer, err := c.peer(nid)
	if err == nil && peer.ID.NID != nid {
		err = invalid("%s is not a primary NID: it belongs to the peer %s", nid, peer.ID.NID)
	}
	return peer, err
}

// addPeer adds NIDs to a peer, which it makes if it must.
func (c *Controller) addPeer(_ context.Context, r *Request) error {
	added, err := r.expandNIDs()
	if err != nil {
		return err
	}
	if r.NID.IsValid() {
		added = slices.Insert(added, 0, r.NID)
	} else if len(added) == 0 {
		return invalid("give --prim_nid")
	}
	known, err := c.primary(added[0])
	if err != nil && !errors.Is(err, transport.ErrNotFound) {
		return err
	}
	peer := transport.StaticPeer{NIDs: nidsOf(known), NonMultiRail: r.NonMultiRail || known.Static && !known.MultiRail}
	for _, nid := range added {
		if !slices.Contains(peer.NIDs, nid) {
			peer.NIDs = append(peer.NIDs, nid)
		}
	}
	return c.Node.ConfigurePeer(peer)
}

// deletePeer takes NIDs from a peer. With none, or with the primary, the peer goes.
func (c *Controller) deletePeer(_ context.Context, r *Request) error {
	if !r.NID.IsValid() {
		return invalid("give --prim_nid")
	}
	unwanted, err := r.expandNIDs()
	if err != nil {
		return err
	}
	peer, err := c.primary(r.NID)
	if err != nil {
		return err
	}
	nids := nidsOf(peer)
	for _, nid := range unwanted {
		if !slices.Contains(nids, nid) {
			return notFound("the peer %s has no NID %s", r.NID, nid)
		}
	}
	if len(unwanted) == 0 || slices.Contains(unwanted, r.NID) {
		return c.Node.RemovePeer(r.NID)
	}
	nids = slices.DeleteFunc(nids, func(nid wire.NID) bool { return slices.Contains(unwanted, nid) })
	return c.Node.ConfigurePeer(transport.StaticPeer{NIDs: nids, NonMultiRail: !peer.MultiRail})
}

func (c *Controller) setPeers(_ context.Context, r *Request) error {
	var nids []wire.NID
	switch {
	case r.Health == nil && !r.ClearPreferred && !r.Preferred.IsValid():
		return invalid("give --health, --preferred or --clear-preferred")
	case r.All == r.NID.IsValid():
		return invalid("give either --nid or --all")
	case r.Preferred.IsValid() && (r.All || r.ClearPreferred):
		return invalid("--preferred goes with --nid, and without --clear-preferred")
	case r.All:
		for _, peer := range c.lustrePeers() {
			nids = append(nids, nidsOf(peer)...)
		}
	default:
		if _, err := c.peer(r.NID); err != nil {
			return err
		}
		nids = []wire.NID{r.NID}
	}
	return each(nids, func(nid wire.NID) (err error) {
		if r.ClearPreferred {
			err = c.Node.ClearPreferred(nid)
		} else if r.Preferred.IsValid() {
			err = c.Node.SetPreferred(nid, r.Preferred)
		}
		if err == nil && r.Health != nil {
			err = c.Node.SetHealth(nid, *r.Health)
		}
		return err
	})
}
