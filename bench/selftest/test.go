package selftest

import (
	"errors"
	"fmt"

	"github.com/lnetgo/lnetgo/bench/selftest/internal/srpc"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// MaxConcurrency is the most RPCs that a member keeps under way to one server.
	MaxConcurrency = 1024

	// A kernel client allocates the bulk of all its RPCs at once, with no limit of
	// its own, and cannot swap it.
	maxClientBytes = 4 << 30
)

// Test is work between two groups of members.
type Test struct {
	Work
	Clients, Servers []wire.NID
	// Each group of Distribute clients uses the next Span servers, as in lst's
	// --distribute D:S. Zero means one.
	Distribute, Span int
	// Concurrency is how many RPCs a client keeps under way to each of its servers.
	Concurrency int
	// Served says that the servers have been through Session.Serve already. They may
	// then be in other sessions.
	Served bool
	// Absent holds members to leave out, as Session.Join returns them. The others keep
	// the partners that they would have had.
	Absent map[wire.NID]error
}

func (t *Test) isAbsent(nid wire.NID) bool { return t.Absent[nid] != nil }

// ServersOf returns the servers of the i-th client.
func (t *Test) ServersOf(i int) []wire.NID {
	span := max(t.Span, 1)
	servers := make([]wire.NID, span)
	for j := range servers {
		servers[j] = t.Servers[(i/max(t.Distribute, 1)*span+j)%len(t.Servers)]
	}
	return servers
}

// Validate refuses a test that cannot be run, or would halt a kernel.
func (t *Test) Validate() error {
	switch {
	case len(t.Clients) == 0 || len(t.Servers) == 0:
		return errors.New("a test needs clients and servers")
	case len(distinct(t.Clients)) != len(t.Clients):
		return errors.New("a client is listed twice")
	case t.Concurrency < 1 || t.Concurrency > MaxConcurrency:
		return fmt.Errorf("selftest keeps 1 to %d RPCs under way, not %d", MaxConcurrency, t.Concurrency)
	case t.Distribute < 0 || t.Span < 0 || t.Span > min(len(t.Servers), srpc.MaxDestinations):
		return fmt.Errorf("cannot distribute %d:%d over %d servers (a client takes at most %d)", t.Distribute, t.Span, len(t.Servers), srpc.MaxDestinations)
	case t.Kind != Ping && int64(max(t.Span, 1)*t.Concurrency)*int64(t.Size) > maxClientBytes:
		return errors.New("each client would hold over 4 GiB of bulk; lower the depth, the size or its number of servers")
	}
	for _, server := range t.Servers {
		if _, err := nid64(server); err != nil {
			return err
		}
	}
	return t.Work.Validate()
}
