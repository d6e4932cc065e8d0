package tcp

import (
	"cmp"
	"net/netip"
	"sync"
	"sync/atomic"
)

type counter int

const (
	countConns counter = iota
	countHandshakes
	countDialled
	countAccepted
	countDialFailures
	countAcceptFailures
	countRefusedPort
	countRefusedNID
	countRefusedNotAllowed
	countRefusedAddress
	countRefusedMaxConns
	countRefusedMaxPerAddress
	countEvictedHandshakes
	countBadHandshakes
	countRaces
	countRestarts
	countProtocolErrors
	countTimeouts
	countSilences
	countZCAcks
	counterKinds
)

var counterNames = [counterKinds]string{
	countConns:                "connections",
	countHandshakes:           "handshakes",
	countDialled:              "dialled_total",
	countAccepted:             "accepted_total",
	countDialFailures:         "dial_failures_total",
	countAcceptFailures:       "accept_failures_total",
	countRefusedPort:          "refused_insecure_port_total",
	countRefusedNID:           "refused_unknown_nid_total",
	countRefusedNotAllowed:    "refused_not_allowed_total",
	countRefusedAddress:       "refused_address_mismatch_total",
	countRefusedMaxConns:      "refused_max_conns_total",
	countRefusedMaxPerAddress: "refused_max_conns_per_address_total",
	countEvictedHandshakes:    "handshakes_evicted_total",
	countBadHandshakes:        "handshakes_failed_total",
	countRaces:                "connection_races_total",
	countRestarts:             "peer_restarts_total",
	countProtocolErrors:       "protocol_errors_total",
	countTimeouts:             "timeouts_total",
	countSilences:             "silences_total",
	countZCAcks:               "zc_acks_total",
}

type counters [counterKinds]atomic.Int64

// Counters implements lnd.Counting. What happens before a dialer has named a NID
// counts for every NI at that address.
func (n *ni) Counters() map[string]uint64 {
	values := make(map[string]uint64, counterKinds)
	for kind, name := range counterNames {
		values[name] = uint64(n.counters[kind].Load())
		if n.listener != nil {
			values[name] += uint64(n.listener.counters[kind].Load())
		}
	}
	return values
}

// census counts a Driver's accepted connections.
type census struct {
	mu        sync.Mutex
	total     int
	byAddress map[netip.Addr]int
}

// enter counts one more connection, or says which limit forbids it.
func (c *census) enter(d *Driver, from netip.Addr) refusal {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.total >= cmp.Or(d.MaxConns, DefaultMaxConns):
		return refusedMaxConns
	case c.byAddress[from] >= cmp.Or(d.MaxConnsPerAddress, DefaultMaxConnsPerAddress):
		return refusedMaxPerAddress
	case c.byAddress == nil:
		c.byAddress = map[netip.Addr]int{}
	}
	c.total++
	c.byAddress[from]++
	return notRefused
}

func (c *census) leave(from netip.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.total--
	if c.byAddress[from]--; c.byAddress[from] == 0 {
		delete(c.byAddress, from)
	}
}
