package rdma

import (
	"maps"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/verbslist"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// counters adds o2iblnd's own counters to those of every backend.
type counters struct {
	backend.Counters

	queueDepth   atomic.Uint64 // of the latest connection
	depthLowered atomic.Uint64

	refusedMemory, refusedDepth, refusedBadRequest atomic.Uint64
	deviceChanges, blockedHandlers, creditRequests atomic.Uint64
	bouncedBytes, bounceWaits                      atomic.Uint64
	udpPeers, xdpPeers                             atomic.Uint64 // connections
}

func (c *counters) noteConnection(established *conn) {
	c.queueDepth.Store(uint64(established.depth))
	if stamp := established.remote.Stamp; usesVerbs(stamp, UDP) {
		c.udpPeers.Add(1)
	} else if usesVerbs(stamp, XDP) {
		c.xdpPeers.Add(1)
	}
}

// Counters implements lnd.Counting. The counts of handshakes and of refusals at a
// limit are those of the address, which other interfaces may share.
func (n *ni) Counters() map[string]uint64 {
	c := &n.counters
	values := map[string]uint64{
		"registered_bytes": uint64(n.adapter.Load().account.Used()),
		"queue_depth":      c.queueDepth.Load(),

		"queue_depth_lowered_total": c.depthLowered.Load(),
		"refused_memory_total":      c.refusedMemory.Load(),
		"refused_queue_depth_total": c.refusedDepth.Load(),
		"refused_bad_request_total": c.refusedBadRequest.Load(),
		"device_changes_total":      c.deviceChanges.Load(),
		"blocked_handlers_total":    c.blockedHandlers.Load(),
		"credit_requests_total":     c.creditRequests.Load(),
		"bounced_bytes_total":       c.bouncedBytes.Load(),
		"bounce_waits_total":        c.bounceWaits.Load(),

		verbslist.PeerCounter(UDP.String()): c.udpPeers.Load(),
		verbslist.PeerCounter(XDP.String()): c.xdpPeers.Load(),
	}
	if software, ok := n.adapter.Load().device.(verbs.SoftwareDevice); ok {
		maps.Copy(values, software.Counters())
	}
	c.AddTo(values)
	n.endpoint.admission.Counters.AddTo(values)
	return values
}
