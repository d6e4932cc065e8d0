package metrics

import (
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
)

// ForNode returns the collector of a node's counters. It reads them only when it
// is scraped.
func ForNode(node *transport.Node) prometheus.Collector { return nodeCollector{node} }

type nodeCollector struct{ node *transport.Node }

// Describe says nothing, since backends name counters of their own.
func (nodeCollector) Describe(chan<- *prometheus.Desc) {}

func (c nodeCollector) Collect(out chan<- prometheus.Metric) {
	stats := c.node.Stats()
	collectStats(out, &stats)
	collectLimits(out, &stats, c.node.Config())
	for _, ni := range c.node.Interfaces() {
		collectInterface(out, &ni)
	}
	for _, route := range c.node.Routes() {
		emit(out, "route_up", "Whether the route is in use.", oneIf(route.Down == nil), "net", route.Net.String(), "gateway", route.Gateway.String())
	}
}

// emit sends one sample: a counter if its name ends in _total, and otherwise a
// gauge. The labels alternate names and values.
func emit[T int | int64 | uint64](out chan<- prometheus.Metric, name, help string, value T, labels ...string) {
	kind, pairs := prometheus.GaugeValue, prometheus.Labels{}
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	for ; len(labels) > 0; labels = labels[2:] {
		pairs[labels[0]] = labels[1]
	}
	out <- prometheus.MustNewConstMetric(prometheus.NewDesc("lnet_"+name, help, nil, pairs), kind, float64(value))
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}

func collectTraffic(out chan<- prometheus.Metric, prefix string, t *transport.Traffic, labels ...string) {
	for direction, counts := range map[string]transport.Counts{"sent": t.Sent, "received": t.Received, "dropped": t.Dropped} {
		labels := append([]string{"direction", direction}, labels...)
		emit(out, prefix+"payload_bytes_total", "Payload bytes.", counts.Bytes, labels...)
		for kind, n := range map[string]uint64{"put": counts.Put, "get": counts.Get, "ack": counts.Ack, "reply": counts.Reply} {
			emit(out, prefix+"messages_total", "Messages, by type.", n, append([]string{"type", kind}, labels...)...)
		}
	}
}

func collectFailures(out chan<- prometheus.Metric, prefix string, f *transport.Failures, labels ...string) {
	for status := lnd.AddressError; status <= lnd.Unexpected; status++ {
		if status != lnd.Canceled {
			emit(out, prefix+"failures_total", "Failed attempts to send, by status.", f[status], append([]string{"status", status.String()}, labels...)...)
		}
	}
}

func collectStats(out chan<- prometheus.Metric, s *transport.Stats) {
	collectTraffic(out, "", &s.Traffic)
	collectFailures(out, "", &s.Failures)
	emit(out, "routed_messages_total", "Messages forwarded for other nodes.", s.Routed.Messages())
	emit(out, "routed_bytes_total", "Payload bytes forwarded for other nodes.", s.Routed.Bytes)
	emit(out, "errors_total", "Messages that failed for good.", s.Errors)
	emit(out, "resends_total", "Attempts after the first.", s.Resends)
	emit(out, "resent_messages_total", "Messages that were resent, by outcome.", s.SuccessfulResends, "outcome", "success")
	emit(out, "resent_messages_total", "Messages that were resent, by outcome.", s.FailedResends, "outcome", "failure")
	emit(out, "response_timeouts_total", "ACKs and REPLYs that never came.", s.ResponseTimeouts)
	emit(out, "repins_total", "Moves of an unhealthy preferred NI.", s.Repins)
	emit(out, "peers_expired_total", "Idle peers that were forgotten.", s.PeersExpired)
	emit(out, "probes_delayed_total", "Recovery pings that had to wait for others.", s.ProbesDelayed)
	emit(out, "credits_forfeited_total", "Credits of local NIs that were taken from a stalled peer.", s.CreditsForfeited)
	emit(out, "peers", "Known peers.", s.Peers)
	emit(out, "operations", "Unfinished PUTs and GETs.", s.Operations)
	emit(out, "messages_sending", "Messages that are being sent.", s.Messages)
	emit(out, "messages_awaiting_response", "Messages that have left, and wait for an ACK or REPLY.", s.AwaitingAnswer)
	emit(out, "messages_receiving", "Incoming messages that are held or unfinished.", s.Receiving)
}

func collectLimits(out chan<- prometheus.Metric, s *transport.Stats, c transport.Config) {
	r, l := &s.Refused, &c.Limits
	for limit, n := range map[string]uint64{
		"peers": r.Peers, "peer-nids": r.PeerNIDs, "operations": r.Operations, "responses": r.Responses, "lazy": r.Lazy, "router-buffers": r.RouterBuffers,
		"changes": r.Changes,
	} {
		emit(out, "refused_total", "What a limit turned away.", n, "limit", limit)
	}
	for limit, n := range map[string]int64{
		"peers": int64(l.Peers), "peer-nids": int64(l.PeerNIDs), "operations": int64(l.Operations), "operation-bytes": l.OperationBytes,
		"responses": int64(l.Responses), "lazy-messages": int64(l.LazyMessages), "lazy-bytes": l.LazyBytes,
	} {
		emit(out, "limit", "The value of a limit.", n, "limit", limit)
	}
	if c.Forward {
		for _, pool := range s.RouterPools {
			size := strconv.Itoa(pool.Size)
			emit(out, "router_buffers", "The router's buffers, by their size in bytes.", pool.Total, "size", size)
			emit(out, "router_buffers_in_use", "Those that hold a message.", pool.InUse, "size", size)
		}
	}
}

func collectInterface(out chan<- prometheus.Metric, ni *transport.InterfaceStatus) {
	nid := []string{"nid", ni.NID.String()}
	emit(out, "ni_up", "Whether the local NI and its link are up.", oneIf(ni.Up && !ni.LinkDown), append([]string{"interface", ni.Device}, nid...)...)
	emit(out, "ni_health", "Health, from 0 to 1000.", ni.Health, nid...)
	emit(out, "ni_credits", "Send credits.", ni.Credits, nid...)
	emit(out, "ni_free_credits", "Unused send credits; below zero, messages wait.", ni.FreeCredits, nid...)
	collectTraffic(out, "ni_", &ni.Traffic, nid...)
	collectFailures(out, "ni_", &ni.Failures, nid...)
	for name, n := range ni.Counters {
		emit(out, "lnd_"+name, "The backend's "+strings.ReplaceAll(strings.TrimSuffix(name, "_total"), "_", " ")+".", n, nid...)
	}
}
