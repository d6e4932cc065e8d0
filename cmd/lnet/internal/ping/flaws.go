package ping

import (
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/retransmit"
	"github.com/lnetgo/lnetgo/wire"
)

// countTCP gives each series the counts of its connection, which must still be open. A routed
// series shares its connection with others, unless it is alone.
func (p *pinger) countTCP(results []*Result) {
	all := retransmit.OverTCP()
	count := func(s *Series) {
		if s.Local.Net().Type() != wire.TCP {
			return
		}
		if s.Local.Net() == s.Target.NID.Net() {
			s.Packets = all[retransmit.Addrs{Local: s.Local.Addr(), Peer: s.Target.NID.Addr()}]
		} else if p.alone {
			for _, c := range all {
				s.addPackets(c)
			}
		}
	}
	for _, r := range results {
		count(&r.Series)
		for _, path := range r.Paths {
			count(path)
			r.addPackets(path.Packets)
		}
	}
}

func (s *Series) addPackets(c retransmit.Counts) {
	s.Packets.Packets += c.Packets
	s.Packets.Retransmits += c.Retransmits
}

// Flawless reports that every ping was answered, no packet was sent twice, and the node
// announces no rail as down.
func (s *Series) Flawless() bool {
	return s.OK() && s.Received == s.Sent && s.Packets.Retransmits == 0 && len(s.announcedDown()) == 0
}

func (s *Series) announcedDown() (nids []wire.NID) {
	for _, ni := range s.Answer.NIs {
		if ni.Status != wire.StatusUp {
			nids = append(nids, ni.NID)
		}
	}
	return nids
}

// DeadRails counts the dead rails of the nodes that answered. A rail is dead if it answered on
// no path that was tried, or was not tried and is announced as down.
func DeadRails(results []*Result) (count int) {
	dead, tried := make(map[wire.NID]bool), make(map[wire.NID]bool)
	for _, r := range results {
		for _, nid := range r.announcedDown() {
			dead[nid] = dead[nid] || !tried[nid]
		}
		for _, path := range r.Paths {
			if nid := path.Target.NID; path.Sent > 0 && r.OK() {
				dead[nid], tried[nid] = !path.OK() && (dead[nid] || !tried[nid]), true
			}
		}
	}
	for _, is := range dead {
		if is {
			count++
		}
	}
	return count
}
