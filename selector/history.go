package selector

// History is what one message has tried. The zero value is a first attempt.
type History struct {
	// The latest attempt that failed. The pointers are nil after a Moved.
	local   *Local
	next    *PeerNI
	failure Failure
	resend  bool

	count    uint8 // entries of attempts in use; when they are full, the oldest is dropped
	attempts [8]attempt
}

type attempt struct {
	next                  uint32 // the peer NI's serial
	local                 uint8  // the local NI's slot
	avoidLocal, avoidNext bool
}

// Failed records that an attempt on p failed, and makes the next Select a resend.
func (h *History) Failed(p Path, f Failure) {
	h.local, h.next, h.failure, h.resend = p.Local, p.Next, f, true
	h.record(p, !f.blamesPeer(), f != LocalFailure)
}

// Moved records that the message left p while it still waited there (S51). The
// next Select avoids p and may change the source, but counts as a resend only if
// the last one did.
func (h *History) Moved(p Path) {
	h.local, h.next = nil, nil
	h.record(p, true, true)
}

func (h *History) record(p Path, avoidLocal, avoidNext bool) {
	if int(h.count) == len(h.attempts) {
		h.count = uint8(copy(h.attempts[:], h.attempts[1:]))
	}
	h.attempts[h.count] = attempt{p.Next.serial, p.Local.slot, avoidLocal, avoidNext}
	h.count++
}

// used reports whether l, ni and the two as a pair are to be avoided (S44).
func (h *History) used(l *Local, ni *PeerNI) (local, next, pair bool) {
	for _, a := range h.attempts[:h.count] {
		sameLocal, sameNext := a.local == l.slot, a.next == ni.serial
		local = local || sameLocal && a.avoidLocal
		next = next || sameNext && a.avoidNext
		pair = pair || sameLocal && sameNext
	}
	return local, next, pair
}

func (h *History) afterPeerFailure() bool  { return h.local != nil && h.failure.blamesPeer() }
func (h *History) afterLocalFailure() bool { return h.local != nil && h.failure == LocalFailure }
