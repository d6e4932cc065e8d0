// Package retransmit counts the packets that a node sends on a path, and those that it has
// to send again. A link can lose many packets and yet no LNet message.
package retransmit

import (
	"net/netip"
	"slices"

	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Counts are the packets that were sent, and those of them that were sent again. Lost leaves
// out the retransmissions that a late acknowledgement may have caused.
type Counts struct{ Packets, Retransmits, Lost int64 }

// Addrs are the two ends of a TCP connection.
type Addrs struct{ Local, Peer netip.Addr }

// OverTCP returns the counts of all this process's open connections, since they were made.
func OverTCP() map[Addrs]Counts {
	all := make(map[Addrs]Counts)
	for addrs, now := range readTCP() {
		all[addrs] = now.since(nil)
	}
	return all
}

// totals has the running counts of each connection, or of a port under key zero.
type totals map[uint32]total

// The counts of a total wrap at 2^32.
type total struct{ packets, resent, lost uint32 }

// A Meter reads one path. Over TCP it counts this process's connections to the peer alone.
// Over RDMA it counts the whole port, or the whole NI of software RoCE.
type Meter struct {
	node        *transport.Node
	local, peer wire.NID
	before      totals
}

// Start begins to count from a local NI to a peer's, which for a routed path is the gateway.
// Over TCP there must be a connection already.
func Start(node *transport.Node, local, peer wire.NID) *Meter {
	m := &Meter{node: node, local: local, peer: peer}
	m.before = m.read()
	return m
}

// Counts returns the counts since Start. They are zero if the system does not tell.
func (m *Meter) Counts() Counts {
	if m.before == nil {
		return Counts{}
	}
	return m.read().since(m.before)
}

func (t totals) since(before totals) (c Counts) {
	for key, now := range t {
		then := before[key]
		c.Packets += int64(now.packets - then.packets)
		c.Retransmits += int64(now.resent - then.resent)
		c.Lost += max(0, int64(int32(now.lost-then.lost)))
	}
	return c
}

func (m *Meter) read() totals {
	if m.local.Net().Type() == wire.TCP {
		return readTCP()[Addrs{m.local.Addr(), m.peer.Addr()}]
	}
	for _, ni := range m.node.Interfaces() {
		if _, software := ni.Counters["retransmits_total"]; software && ni.NID == m.local {
			// Its timeouts also fire when the peer's process is kept waiting, so only a NAK proves loss.
			return totals{0: {uint32(ni.Counters["packets_sent_total"]), uint32(ni.Counters["retransmits_total"]), uint32(ni.Counters["naks_received_total"])}}
		}
	}
	devices, _ := rdma.Devices() // without them there are no counts
	for _, device := range devices {
		for _, port := range device.Ports {
			if slices.Contains(port.Addrs, m.local.Addr()) {
				return ofPort(port.Counters)
			}
		}
	}
	return nil
}

// ofPort counts a NAK or a timeout as one loss, although all that follows it is sent again.
func ofPort(counters map[string]uint64) totals {
	if naks, soft := counters["rcvd_seq_err"]; soft { // rxe
		return totals{0: {uint32(counters["sent_pkts"]), uint32(naks), uint32(naks)}}
	}
	if naks, counted := counters["packet_seq_err"]; counted { // mlx5
		lost := uint32(naks + counters["implied_nak_seq_err"] + counters["local_ack_timeout_err"])
		return totals{0: {uint32(counters["port_xmit_packets"]), lost, lost}}
	}
	return nil
}
