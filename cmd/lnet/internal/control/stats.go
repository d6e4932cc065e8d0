package control

import (
	"time"

	"github.com/lnetgo/lnetgo/internal/lnetyaml"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
)

// fields makes a mapping of alternating keys and values.
func fields(pairs ...any) (m lnetyaml.Map) {
	for ; len(pairs) > 0; pairs = pairs[2:] {
		m.Add(pairs[0].(string), pairs[1])
	}
	return m
}

// list is never nil, so that JSON has [] for no items.
func list[T any](items []T, entry func(T) lnetyaml.Map) []lnetyaml.Map {
	entries := make([]lnetyaml.Map, len(items))
	for i, item := range items {
		entries[i] = entry(item)
	}
	return entries
}

func upOrDown(up bool) string {
	if up {
		return "up"
	}
	return "down"
}

func (c *Controller) showStats(*Request) (document, error) {
	s := c.Node.Stats()
	m := fields("msgs_alloc", s.Messages, "msgs_max", s.MessagesMax, "rst_alloc", s.AwaitingAnswer, "errors", s.Errors,
		"send_count", s.Sent.Messages(), "resend_count", s.Resends, "response_timeout_count", s.ResponseTimeouts)
	failures := func(statuses ...lnd.Status) {
		for _, status := range statuses {
			m.Add(status.String()+"_count", s.Failures[status])
		}
	}
	failures(lnd.LocalInterrupt, lnd.LocalDropped, lnd.LocalAborted, lnd.LocalNoRoute, lnd.LocalTimeout, lnd.LocalError,
		lnd.RemoteDropped, lnd.RemoteError, lnd.RemoteTimeout, lnd.NetworkTimeout)
	m = append(m, fields("failed_resends", s.FailedResends, "successful_resends", s.SuccessfulResends,
		"recv_count", s.Received.Messages(), "route_count", s.Routed.Messages(), "drop_count", s.Dropped.Messages(),
		"send_length", s.Sent.Bytes, "recv_length", s.Received.Bytes, "route_length", s.Routed.Bytes, "drop_length", s.Dropped.Bytes)...)

	// The kernel has none of the rest.
	failures(lnd.AddressError, lnd.Unreachable, lnd.ConnectError, lnd.Rejected, lnd.Unexpected)
	m = append(m, fields("repins", s.Repins, "peers", s.Peers, "peers_expired", s.PeersExpired,
		"refused_peers", s.Refused.Peers, "refused_peer_nids", s.Refused.PeerNIDs, "refused_operations", s.Refused.Operations,
		"refused_responses", s.Refused.Responses, "refused_lazy", s.Refused.Lazy, "refused_router_buffers", s.Refused.RouterBuffers,
		"refused_changes", s.Refused.Changes, "probes_delayed", s.ProbesDelayed, "credits_forfeited", s.CreditsForfeited)...)
	return fields("statistics", m), nil
}

// traffic gives the keys that a local NI and a peer NI share.
func traffic(s *transport.NIStatus, verbose int) lnetyaml.Map {
	m := fields("statistics", fields("send_count", s.Sent.Messages(), "recv_count", s.Received.Messages(), "drop_count", s.Dropped.Messages()))
	if verbose < 2 {
		return m
	}
	byType := func(c transport.Counts) lnetyaml.Map {
		return fields("put", c.Put, "get", c.Get, "reply", c.Reply, "ack", c.Ack, "hello", 0)
	}
	return append(m, fields("udsp info", fields("net priority", s.NetPriority, "nid priority", s.Priority),
		"sent_stats", byType(s.Sent), "received_stats", byType(s.Received), "dropped_stats", byType(s.Dropped))...)
}

// probes gives next_ping in seconds from now.
func probes(s *transport.NIStatus) lnetyaml.Map {
	return fields("ping_count", s.Probes, "next_ping", int64(max(0, time.Until(s.NextProbe).Seconds()+0.999)))
}
