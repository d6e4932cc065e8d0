package rdma

import "sync/atomic"

type counters struct {
	queueDepth atomic.Uint64 // of the latest connection

	dials, dialFailures, depthLowered atomic.Uint64
	accepts, handshakeFailures        atomic.Uint64

	refusedConns, refusedPerAddress, refusedHandshakes, refusedMemory atomic.Uint64
	refusedNotAllowed, refusedAddress, refusedPort, refusedBadRequest atomic.Uint64
	refusedDepth                                                      atomic.Uint64

	protocolErrors, timeouts, deviceChanges, blockedHandlers atomic.Uint64
	bouncedBytes, bounceWaits                                atomic.Uint64
}

func (n *ni) Counters() map[string]uint64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	c := &n.counters
	return map[string]uint64{
		"connections":      uint64(n.conns),
		"handshakes":       uint64(len(n.handshakes)),
		"registered_bytes": uint64(n.adapter.Load().account.Used()),
		"queue_depth":      c.queueDepth.Load(),

		"dials_total":               c.dials.Load(),
		"dial_failures_total":       c.dialFailures.Load(),
		"queue_depth_lowered_total": c.depthLowered.Load(),
		"accepts_total":             c.accepts.Load(),
		"handshake_failures_total":  c.handshakeFailures.Load(),

		"refused_max_conns_total":             c.refusedConns.Load(),
		"refused_max_conns_per_address_total": c.refusedPerAddress.Load(),
		"refused_max_handshakes_total":        c.refusedHandshakes.Load(),
		"refused_memory_total":                c.refusedMemory.Load(),
		"refused_not_allowed_total":           c.refusedNotAllowed.Load(),
		"refused_address_mismatch_total":      c.refusedAddress.Load(),
		"refused_unprivileged_total":          c.refusedPort.Load(),
		"refused_queue_depth_total":           c.refusedDepth.Load(),
		"refused_bad_request_total":           c.refusedBadRequest.Load(),

		"protocol_errors_total":  c.protocolErrors.Load(),
		"timeouts_total":         c.timeouts.Load(),
		"device_changes_total":   c.deviceChanges.Load(),
		"blocked_handlers_total": c.blockedHandlers.Load(),
		"bounced_bytes_total":    c.bouncedBytes.Load(),
		"bounce_waits_total":     c.bounceWaits.Load(),
	}
}
