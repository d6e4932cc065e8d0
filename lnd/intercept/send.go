package intercept

import (
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// A substitute goes to the backend in place of the node's Tx, or beside it.
type substitute struct {
	lnd.Tx
	ni       *ni
	original *lnd.Tx    // nil if the node is to hear nothing of it
	failure  lnd.Result // replaces success
}

func (i *ni) Send(tx *lnd.Tx) {
	if i.chain.links.Load() == nil {
		i.NI.Send(tx)
	} else {
		i.send(tx, nil)
	}
}

// send applies the chain to a message, which answers get unless that is nil.
func (i *ni) send(tx *lnd.Tx, get lnd.Rx) {
	a := i.chain.judge(Message{From: i.id, To: tx.Peer, Header: tx.Header, Payload: tx.Payload})
	indirect := tx.Sink.Len() > 0 && i.chain.reads(&wire.Header{Type: wire.Reply})
	if a.passes() && !indirect {
		i.transmit(tx, get)
		return
	}
	w, wait := &waiting{tx: tx, rx: get, tag: a.Tag}, max(a.Hold, 0)+max(a.Delay, 0)
	switch {
	case a.Drop || a.fails() && !a.Fail.MayHaveArrived:
		w.ends, w.result, wait = true, a.Fail, a.Hold
	case a.Delay > 0 && get == nil && !i.full():
		// The node hears at once that it has left, and a copy follows.
		for range 1 + max(a.Duplicates, 0) {
			i.sendAfter(&waiting{tx: i.copyOf(tx, &a), tag: a.Tag, reported: true}, wait)
		}
		w.ends, w.result, wait = true, a.Fail, a.Hold
	default:
		for k := 0; k < a.Duplicates && get == nil; k++ {
			i.sendAfter(&waiting{tx: i.copyOf(tx, &a), tag: a.Tag}, wait)
		}
		if a.alters() || a.fails() || indirect {
			s := &substitute{ni: i, original: tx, failure: a.Fail}
			s.ID, s.Peer, s.Probe, s.Lone, s.Owner = tx.ID, tx.Peer, tx.Probe, tx.Lone, s
			s.Header, s.Payload = a.apply(tx.Header, tx.Payload)
			w.tx = &s.Tx
		}
	}
	i.sendAfter(w, wait)
}

// copyOf returns a message that can outlast tx.
func (i *ni) copyOf(tx *lnd.Tx, a *Action) *lnd.Tx {
	s := &substitute{ni: i}
	s.ID, s.Peer, s.Probe, s.Owner = newID(), tx.Peer, tx.Probe, s
	if s.Header, s.Payload = a.apply(tx.Header, tx.Payload); a.Payload == nil {
		s.Payload = lnd.Bytes(copyOf(tx.Payload))
	}
	i.charge(1, s.Payload.Len())
	return &s.Tx
}

// sendAfter leaves every result to the timer's goroutine, since Send may not call back.
func (i *ni) sendAfter(w *waiting, d time.Duration) {
	if !w.ends && d <= 0 || !i.wait(w, d) {
		i.transmit(w.tx, w.rx)
	}
}

func (i *ni) transmit(tx *lnd.Tx, get lnd.Rx) {
	if get != nil {
		get.Reply(tx)
	} else {
		i.NI.Send(tx)
	}
}

func (h handler) Sent(tx *lnd.Tx, r lnd.Result) { h.ni.sent(tx, r) }

func (i *ni) sent(tx *lnd.Tx, r lnd.Result) {
	if s, ok := tx.Owner.(*substitute); ok && s.ni == i {
		if s.original == nil {
			i.charge(-1, tx.Payload.Len())
			return
		}
		if tx = s.original; r.Status == lnd.OK && s.failure.Status != lnd.OK {
			r = s.failure
		}
	}
	i.handler.Sent(tx, r)
}
