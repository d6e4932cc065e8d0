package tcp

import (
	"sync/atomic"

	"github.com/lnetgo/lnetgo/internal/backend"
)

// counters are an NI's own.
type counters struct {
	backend.Counters
	races, restarts, silences, zcAcks atomic.Uint64
}

// Counters implements lnd.Counting. Refusals at a limit, and what happens before
// a dialer has named a NID, count for every NI that listens at the address.
func (n *ni) Counters() map[string]uint64 {
	c := &n.counters
	values := map[string]uint64{
		"connection_races_total": c.races.Load(), "peer_restarts_total": c.restarts.Load(),
		"silences_total": c.silences.Load(), "zc_acks_total": c.zcAcks.Load(),
	}
	var acceptFailures, unknownNIDs uint64
	if l := n.listener; l != nil {
		acceptFailures, unknownNIDs = l.acceptFailures.Load(), l.unknownNIDs.Load()
	}
	values["accept_failures_total"], values["refused_unknown_nid_total"] = acceptFailures, unknownNIDs
	c.AddTo(values)
	n.admission.Counters.AddTo(values)
	return values
}
