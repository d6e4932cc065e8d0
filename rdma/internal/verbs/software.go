package verbs

// A SoftwareDevice is a Device whose packets pass through this process. Unlike an
// adapter's, the Poll of its completion queues may make system calls.
type SoftwareDevice interface {
	Device
	// Counters returns its counters by name. They cover all users of its address.
	Counters() map[string]uint64
	// Budget returns what bounds the writes that peers are invited to make at one
	// time. Nothing else holds a write back, and past the budget packets are lost.
	Budget() Budget
}

// A Budget lends out bytes, first come, first served. It lends any amount if
// none is out, so that whoever waits is served in the end.
type Budget interface {
	// Take never blocks. If it fails and w is not nil, w is woken when it should
	// ask again, and keeps a place in line until it is served or calls Leave.
	Take(bytes int, w Waiter) bool
	Return(bytes int)
	Leave(w Waiter)
	// Limit returns how much may be out at one time.
	Limit() int
}

// A Waiter is told when to ask again. Wake must not block or call the Budget.
type Waiter interface{ Wake() }
