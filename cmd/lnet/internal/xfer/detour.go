package xfer

import (
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

const (
	// lostAfter is how much later than usual a routed chunk's ACK may come.
	lostAfter = 500 * time.Millisecond
	// detourTime is how long chunks keep to one router before the others get another try.
	detourTime = 15 * time.Second
)

// A detour takes chunks round a router that loses them. LNet's health covers one
// hop, and a router tells nobody of what it could not pass on.
type detour struct {
	gateway wire.NID      // by which the receiver was last heard; zero if that was direct
	usual   time.Duration // about the longest that an ACK has lately taken
	until   time.Time
}

func (d *detour) acknowledged(took time.Duration) { d.usual = max(took, d.usual-d.usual/8) }

// isLost reports whether to give up on a chunk of that age.
func (d *detour) isLost(age time.Duration) bool {
	return d.gateway.IsValid() && d.usual > 0 && age > lostAfter+4*d.usual
}

// begin also doubles the patience, in case the path has only become slow.
func (d *detour) begin() {
	d.until, d.usual = time.Now().Add(detourTime), 2*d.usual+lostAfter/4
}

// via returns the gateway for a chunk to prefer, if any.
func (d *detour) via() (gateway wire.NID) {
	if time.Now().Before(d.until) {
		gateway = d.gateway
	}
	return gateway
}
