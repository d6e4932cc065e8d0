package rc

import "time"

const (
	// MaxWindow is the most packets that are ever unacknowledged.
	MaxWindow     = 128
	initialWindow = 32
	minWindow     = 4

	// minResendTime is longer than our own responder delays an ACK.
	minResendTime     = 4 * time.Millisecond
	initialResendTime = 20 * time.Millisecond

	// maxStrikes is how many segmented sends may be lost before any has arrived.
	maxStrikes = 3
)

// A window limits the unacknowledged packets. It doubles with each round trip
// until the first sign of congestion, and from then on grows by one.
type window struct {
	size     int
	credit   int   // packets acknowledged since it last grew
	halvedAt int64 // the first packet that was new after the last halving, or 0
}

func newWindow() window { return window{size: initialWindow} }

func (w *window) grow(packets int, upTo int64) {
	switch {
	case w.halvedAt == 0:
		w.size += packets
	case upTo > w.halvedAt:
		if w.credit += packets; w.credit >= w.size {
			w.size, w.credit = w.size+1, 0
		}
	}
	w.size = min(w.size, MaxWindow)
}

func (w *window) halve(firstNew int64) {
	w.size, w.credit, w.halvedAt = max(w.size/2, minWindow), 0, max(firstNew, 1)
}

// A resendTimer derives the time to wait for an ACK from the round trips that it
// measures, one at a time, as TCP does (RFC 6298).
type resendTimer struct {
	smoothed, variation time.Duration
	backOffs            int

	sampling bool
	packet   int64
	sentAt   time.Duration
}

func (t *resendTimer) startSample(now time.Duration, packet int64) {
	if !t.sampling {
		t.sampling, t.packet, t.sentAt = true, packet, now
	}
}

func (t *resendTimer) dropSample() { t.sampling = false }

func (t *resendTimer) acknowledged(now time.Duration, upTo int64) {
	if !t.sampling || upTo <= t.packet {
		return
	}
	sample := max(now-t.sentAt, 1)
	if t.smoothed == 0 {
		t.smoothed, t.variation = sample, sample/2
	}
	t.variation += ((t.smoothed - sample).Abs() - t.variation) / 4
	t.smoothed += (sample - t.smoothed) / 8
	t.sampling, t.backOffs = false, 0
}

func (t *resendTimer) backOff() { t.backOffs = min(t.backOffs+1, 16) }

// timeout is never above the connection's ACK timeout.
func (t *resendTimer) timeout(most time.Duration) time.Duration {
	base := initialResendTime
	if t.smoothed != 0 {
		base = t.smoothed + max(4*t.variation, minResendTime)
	}
	return min(min(base, most)<<t.backOffs, most)
}

// segmentation finds out whether packets arrive that were sent as one and cut up
// later. They have a UDP checksum, which an adapter might refuse, and their ICRC
// is wrong if the card that cuts them does not count the IP id up as Linux does.
type segmentation struct {
	trial   int64 // a packet that joined another and awaits its ACK, or 0
	proven  bool
	strikes int
}

func (s *segmentation) off() bool { return s.strikes >= maxStrikes }

func (s *segmentation) joined(packet int64) {
	if s.trial == 0 && !s.proven {
		s.trial = packet
	}
}

func (s *segmentation) acknowledged(upTo int64) {
	if s.trial != 0 && upTo > s.trial {
		s.trial, s.proven = 0, true
	}
}

// lost notes a resend, and reports whether that has turned segmentation off.
func (s *segmentation) lost() bool {
	if s.trial == 0 {
		return false
	}
	s.trial = 0
	s.strikes++
	return s.off()
}
