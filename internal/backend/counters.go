package backend

import "sync/atomic"

// A Counter is one of the counters that every backend has.
type Counter int

// The first two are present levels, and the others only rise.
const (
	Connections  Counter = iota
	Handshakes           // accepted, and not finished
	Dials                // connections that we began to open
	DialFailures         // epochs that ended without a connection
	Accepts
	HandshakeFailures // of accepted connections
	HandshakesEvicted
	RefusedMaxHandshakes
	RefusedMaxConns
	RefusedMaxConnsPerAddress
	RefusedUnprivileged
	RefusedNotAllowed
	RefusedAddressMismatch
	ProtocolErrors
	Timeouts
	numCounters
)

var counterNames = [numCounters]string{
	Connections:               "connections",
	Handshakes:                "handshakes",
	Dials:                     "dials_total",
	DialFailures:              "dial_failures_total",
	Accepts:                   "accepts_total",
	HandshakeFailures:         "handshake_failures_total",
	HandshakesEvicted:         "handshakes_evicted_total",
	RefusedMaxHandshakes:      "refused_max_handshakes_total",
	RefusedMaxConns:           "refused_max_conns_total",
	RefusedMaxConnsPerAddress: "refused_max_conns_per_address_total",
	RefusedUnprivileged:       "refused_unprivileged_total",
	RefusedNotAllowed:         "refused_not_allowed_total",
	RefusedAddressMismatch:    "refused_address_mismatch_total",
	ProtocolErrors:            "protocol_errors_total",
	Timeouts:                  "timeouts_total",
}

// Counters is a set of them. The zero value is ready, and safe for concurrent use.
type Counters [numCounters]atomic.Int64

// Add changes one counter.
func (c *Counters) Add(which Counter, delta int64) { c[which].Add(delta) }

// AddTo adds every counter to values, under its name for lnd.Counting.
func (c *Counters) AddTo(values map[string]uint64) {
	for which, name := range counterNames {
		values[name] += uint64(c[which].Load())
	}
}
