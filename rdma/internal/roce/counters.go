package roce

import (
	"sync/atomic"

	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/rc"
)

type counters struct {
	link packet.Counters
	rc   rc.Counters

	received                                 atomic.Uint64
	badICRC, malformed, unknownQP, badSource atomic.Uint64
	peerClass                                atomic.Uint32 // of the latest request, without ECN
	pathMTU                                  atomic.Uint32 // of the latest connection
}

// Counters implements verbs.SoftwareDevice.
func (d *device) Counters() map[string]uint64 {
	a := d.adapter
	a.mu.Lock()
	defer a.mu.Unlock()
	c, cm := &a.counters, a.manager.Counters
	var dropped uint64
	if !a.closed {
		dropped = a.link.Dropped()
	}
	var zeroCopy uint64
	if c.link.ZeroCopy.Load() {
		zeroCopy = 1
	}
	return map[string]uint64{
		"path_mtu":           uint64(c.pathMTU.Load()),
		"peer_traffic_class": uint64(c.peerClass.Load()),
		"sink_budget_bytes":  uint64(a.budget.limit),
		"sink_waits_total":   a.budget.waits.Load(),

		"packets_sent_total":     c.link.Sent.Load(),
		"packets_received_total": c.received.Load(),
		"send_errors_total":      c.link.SendErrors.Load(),
		"send_stalls_total":      c.rc.SendStall.Load(),
		"segmentation_off_total": c.rc.SegmentationOff.Load(),

		"xdp_packets_sent_total":     c.link.BypassSent.Load(),
		"xdp_packets_received_total": c.link.BypassReceived.Load(),
		"xdp_zero_copy":              zeroCopy,

		"retransmits_total":     c.rc.Resent.Load(),
		"ack_timeouts_total":    c.rc.Timeouts.Load(),
		"naks_sent_total":       c.rc.NAKsSent.Load(),
		"naks_received_total":   c.rc.NAKsReceived.Load(),
		"rnrs_sent_total":       c.rc.RNRsSent.Load(),
		"rnrs_received_total":   c.rc.RNRsReceived.Load(),
		"cnps_sent_total":       c.rc.CNPsSent.Load(),
		"cnps_received_total":   c.rc.CNPsReceived.Load(),
		"duplicates_total":      c.rc.Duplicates.Load(),
		"out_of_sequence_total": c.rc.OutOfSequence.Load(),

		"dropped_overflow_total":   dropped,
		"dropped_icrc_total":       c.badICRC.Load(),
		"dropped_malformed_total":  c.malformed.Load(),
		"dropped_unknown_qp_total": c.unknownQP.Load(),
		"dropped_source_total":     c.badSource.Load(),
		"dropped_unexpected_total": c.rc.Unexpected.Load() + cm.Ignored,
		"refused_key_total":        c.rc.BadKeys.Load(),
		"refused_opcode_total":     c.rc.BadRequests.Load(),

		"cm_retransmits_total":      cm.Resent,
		"cm_answers_withheld_total": cm.Withheld,
		"refused_half_open_total":   cm.Refused,
	}
}
