package capture

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/gopacket"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
)

const maxQueues = 1 << 13

type queueID struct {
	from, to netip.Addr
	qp       uint32
}

// cmID names one end of a connection to the connection manager.
type cmID struct {
	host netip.Addr
	id   uint32
}

// sendQueue puts together the SENDs to one queue pair. RDMA writes need no
// attention: the messages around them say what they moved.
type sendQueue struct {
	flow flow
	// begun holds recent PSNs that began a message, plus one, so that a
	// retransmission can be told from a packet that was lost the first time.
	begun  [512]uint32
	latest uint32

	message []byte // so far
	nextPSN uint32
	when    stamp
	cut     bool
}

func (d *decoder) handleRoCE(f flow, r *RoCE, cut bool) {
	if r.Opcode == OpDatagram && r.NextLayerType() == LayerTypeCM {
		d.handleCM(f, r.Payload, cut)
		return
	}
	begins := (r.Opcode == OpSendFirst || r.Opcode == OpSendOnly) && startsWith(r.Payload, o2ibwire.Magic)
	if !begins && r.Opcode != OpSendMiddle && r.Opcode != OpSendLast {
		return
	}
	id := queueID{f.from.Addr(), f.to.Addr(), r.DestQP}
	q, known := d.queues.get(id)
	if begins && !known {
		q = &sendQueue{latest: r.PSN}
		d.queues.put(id, q)
	}
	switch {
	case begins && q.isNew(r.PSN):
		d.finishSend(q, true)
		q.flow, q.cut = f, false
	case begins || !known || q.message == nil || r.PSN != q.nextPSN:
		return
	}
	if r.Opcode == OpSendOnly {
		d.emitO2IB(d.now, f, r.Payload, cut)
		return
	}
	if !q.cut {
		q.message = append(q.message, r.Payload[:min(len(r.Payload), o2ibwire.MaxMsgSize-len(q.message))]...)
	}
	if q.cut, q.nextPSN, q.when = q.cut || cut, (r.PSN+1)&mask24, d.now; r.Opcode == OpSendLast {
		d.finishSend(q, q.cut)
	}
}

func (q *sendQueue) isNew(psn uint32) bool {
	slot := &q.begun[psn%uint32(len(q.begun))]
	if isLater := (q.latest-psn)&mask24 > mask24/2; isLater {
		q.latest = psn
	} else if *slot == psn+1 {
		return false
	}
	*slot = psn + 1
	return true
}

func (d *decoder) finishSend(q *sendQueue, cut bool) {
	if q.message != nil {
		d.emitO2IB(q.when, q.flow, q.message, cut)
		q.message = nil
	}
}

func (d *decoder) closeQueues(queues []*sendQueue) {
	slices.SortFunc(queues, func(a, b *sendQueue) int { return a.when.packet - b.when.packet })
	for _, q := range queues {
		d.finishSend(q, true)
	}
}

// emitO2IB emits the message in data, whose end the capture lacks if cut is set.
func (d *decoder) emitO2IB(when stamp, f flow, data []byte, cut bool) {
	m, salvaged := &d.o2ib, false
	err := m.DecodeFromBytes(data, gopacket.NilDecodeFeedback)
	if err != nil && cut {
		err, salvaged = salvageO2IB(m, data), true
	}
	switch {
	case err != nil && cut:
		d.gaps++
		d.emitNote(when, f, "GAP", "the capture holds only %d bytes of this message", len(data))
	case err != nil:
		d.emitNote(when, f, "MALFORMED", "%v", err)
	case o2ibwire.Type(m.Type).HasHeader():
		e := d.begin(when, f, "", m)
		if e.Cut = salvaged; salvaged {
			d.cuts++
		}
		d.emitMessage(e, &m.Header, m.Payload)
	default:
		d.emit(d.begin(when, f, m.Type.String(), m))
	}
}

// salvageO2IB decodes a message whose LNet header got as far as its payload length.
func salvageO2IB(m *O2IB, data []byte) error {
	const known, typeOffset, fragmentCountOffset = o2ibwire.HeaderSize + 32, 6, 132
	if len(data) < known || !o2ibwire.Type(data[typeOffset]).HasHeader() {
		return o2ibwire.ErrMalformed
	}
	padded := make([]byte, o2ibwire.MaxMsgSize)
	copy(padded, data[:known])
	padded[fragmentCountOffset] = 1 // a GET_REQ needs a fragment
	return m.DecodeFromBytes(padded, gopacket.NilDecodeFeedback)
}

func (d *decoder) handleCM(f flow, data []byte, cut bool) {
	var cm CM
	if cm.DecodeFromBytes(data, gopacket.NilDecodeFeedback) != nil {
		return
	}
	_, isLNet := d.cmIDs.get(cmID{f.to.Addr(), cm.RemoteID})
	var reject O2IBReject
	switch next := cm.NextLayerType(); {
	case next == LayerTypeO2IB:
		d.cmIDs.put(cmID{f.from.Addr(), cm.LocalID}, struct{}{})
		d.emitO2IB(d.now, f, cm.Payload, cut)
	case next == LayerTypeO2IBReject && reject.DecodeFromBytes(cm.Payload, gopacket.NilDecodeFeedback) == nil:
		e := d.begin(d.now, f, "REJECT", &reject)
		e.Note = reject.Explain()
		d.emit(e)
	case isLNet && cm.Kind == CMReject:
		e := d.begin(d.now, f, "REJECT", &cm)
		e.Note = explainCMReason(cm.Reason)
		d.emit(e)
	case isLNet && cm.Kind == CMDisconnectRequest:
		d.emit(d.begin(d.now, f, "DISCONNECT", &cm))
	}
}

func explainCMReason(reason uint16) string {
	switch reason {
	case 4:
		return "the connection manager timed out"
	case 8:
		return "nothing listens on that port"
	case 10:
		return "the connection manager holds a stale connection"
	}
	return fmt.Sprintf("the connection manager gave reason %d", reason)
}
