package tcp

import (
	"slices"

	"github.com/lnetgo/lnetgo/lnd"
)

// ReaderBlocks reports whether one of the NI's readers has left the poller.
func ReaderBlocks(of lnd.NI) bool { return anyConn(of, func(c *conn) bool { return c.blocking }) }

// HasWriter reports whether one of the NI's connections has a writer goroutine.
func HasWriter(of lnd.NI) bool { return anyConn(of, func(c *conn) bool { return c.wakeWriter != nil }) }

func anyConn(of lnd.NI, is func(*conn) bool) (found bool) {
	n := of.(*ni)
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, s := range n.sessions {
		s.mu.Lock()
		found = found || slices.ContainsFunc(s.conns, is)
		s.mu.Unlock()
	}
	return found
}
