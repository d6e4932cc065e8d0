// Package routerpool bounds the memory in which a router holds the messages that
// it forwards. Buffers are made when first needed. Nothing here takes a lock.
package routerpool

import "github.com/lnetgo/lnetgo/wire"

// Classes is the number of buffer sizes: tiny, small and large.
const Classes = 3

// Sizes are the payload bytes that a buffer of each class holds.
var Sizes = [Classes]int{0, 4096, wire.MTU}

// Share counts the buffers that hold one sender's messages.
type Share [Classes]int32

// Pool is the buffers of all classes.
type Pool struct {
	classes [Classes]class
}

type class struct {
	limit, perSender, taken, peak int
	spare                         [][]byte
}

// New returns a pool of counts[c] buffers of class c. One sender may hold
// perSender of each class or, if that is zero, a quarter.
func New(counts [Classes]int, perSender int) *Pool {
	p := new(Pool)
	for c, count := range counts {
		p.classes[c] = class{limit: count, perSender: perSender}
		if perSender == 0 {
			p.classes[c].perSender = max(1, count/4)
		}
	}
	return p
}

func classOf(length int) int {
	c := 0
	for length > Sizes[c] {
		c++
	}
	return c
}

// Take returns a buffer of that length, at most the MTU, unless the pool or the
// sender's share of it is used up.
func (p *Pool) Take(length int, share *Share) ([]byte, bool) {
	index := classOf(length)
	c := &p.classes[index]
	if c.taken >= c.limit || int(share[index]) >= c.perSender {
		return nil, false
	}
	share[index]++
	c.taken++
	c.peak = max(c.peak, c.taken)
	if last := len(c.spare) - 1; last >= 0 {
		buffer := c.spare[last]
		c.spare = c.spare[:last]
		return buffer[:length], true
	}
	return make([]byte, length, Sizes[index]), true
}

// Give takes back what Take returned.
func (p *Pool) Give(buffer []byte, share *Share) {
	index := classOf(len(buffer))
	c := &p.classes[index]
	share[index]--
	c.taken--
	c.spare = append(c.spare, buffer)
}

// Trim gives up the spare buffers.
func (p *Pool) Trim() {
	for c := range p.classes {
		p.classes[c].spare = nil
	}
}

// Usage returns how many buffers of a class are taken, and the most that ever were.
func (p *Pool) Usage(class int) (taken, peak int) {
	return p.classes[class].taken, p.classes[class].peak
}
