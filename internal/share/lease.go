package share

import "time"

// maxLease bounds a Lease, and so what an idle holder can keep until the next EndLease.
const maxLease = 255

// Lease is a cache of single units that stay charged to one account, which spares a busy
// holder all accounting. It is not safe for concurrent use. Leases keep units only while
// fifteen sixteenths of the pool are free.
type Lease struct {
	units    uint8
	progress bool
}

// TakeLeased takes a unit from the lease, if it has one.
func (p *Pool) TakeLeased(l *Lease) bool {
	if l.units == 0 {
		return false
	}
	l.units--
	return true
}

// Keep takes a unit that has done its work into the lease, in place of Give. If it returns
// true, the caller must soon call EndLease.
func (p *Pool) Keep(l *Lease) bool {
	if l.units == maxLease || 2*p.out.Load() > p.stockBelow || p.waiting.Load() > 0 {
		return false
	}
	l.units++
	l.progress = true
	return true
}

// EndLease gives back the units of a lease, and credits the account with their progress.
func (p *Pool) EndLease(l *Lease, from *Account, now time.Duration) Woken {
	if !l.progress {
		return Woken{}
	}
	units := int64(l.units)
	*l = Lease{}
	return p.Give(nil, Claim{From: from, Units: units}, now, true)
}
