package paths

import (
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// Counts counts messages by type, and their payload bytes.
type Counts struct {
	Put, Get, Ack, Reply uint64
	Bytes                uint64
}

// Count adds one message.
func (c *Counts) Count(kind wire.MsgType, length int) {
	c.Bytes += uint64(length)
	switch kind {
	case wire.Put:
		c.Put++
	case wire.Get:
		c.Get++
	case wire.Ack:
		c.Ack++
	case wire.Reply:
		c.Reply++
	}
}

// Add adds other's counts.
func (c *Counts) Add(other Counts) {
	*c = Counts{c.Put + other.Put, c.Get + other.Get, c.Ack + other.Ack, c.Reply + other.Reply, c.Bytes + other.Bytes}
}

// Failures counts failed attempts by status.
type Failures [lnd.Unexpected + 1]uint64

// Counters are the traffic of a shard, of its part of a rail, or of a hop.
type Counters struct {
	Sent, Received Counts
	trouble        *trouble // nil until something fails
}

type trouble struct {
	dropped  Counts
	failures Failures
}

func (c *Counters) troubled() *trouble {
	if c.trouble == nil {
		c.trouble = new(trouble)
	}
	return c.trouble
}

// Trouble returns the counts of dropped messages and of failed attempts.
func (c *Counters) Trouble() (dropped Counts, failures Failures) {
	if c.trouble == nil {
		return dropped, failures
	}
	return c.trouble.dropped, c.trouble.failures
}

// Add adds other's counters.
func (c *Counters) Add(other *Counters) {
	c.Sent.Add(other.Sent)
	c.Received.Add(other.Received)
	if other.trouble != nil {
		t := c.troubled()
		t.dropped.Add(other.trouble.dropped)
		for status, count := range other.trouble.failures {
			t.failures[status] += count
		}
	}
}

// CountDropped counts a message that was not taken, or could not be sent.
func (c *Counters) CountDropped(kind wire.MsgType, length int) {
	c.troubled().dropped.Count(kind, length)
}

func (p *Path) counters() [3]*Counters {
	return [...]*Counters{&p.shard.Counters, &p.use.counters, &p.Hop.Counters}
}

// CountSent counts a message that has left by the path.
func (p *Path) CountSent(kind wire.MsgType, length int) {
	p.shard.Sent.Count(kind, length)
	p.use.counters.Sent.Count(kind, length)
	p.Hop.Sent.Count(kind, length)
}

// CountReceived counts a message that has come by the path.
func (p *Path) CountReceived(kind wire.MsgType, length int) {
	p.shard.Received.Count(kind, length)
	p.use.counters.Received.Count(kind, length)
	p.Hop.Received.Count(kind, length)
}

// CountDropped counts a message of the path that was not taken, or could not be sent.
func (p *Path) CountDropped(kind wire.MsgType, length int) {
	for _, c := range p.counters() {
		c.CountDropped(kind, length)
	}
}

// CountFailure counts a failed attempt.
func (p *Path) CountFailure(status lnd.Status) {
	for _, c := range p.counters() {
		c.troubled().failures[min(status, lnd.Unexpected)]++
	}
}
