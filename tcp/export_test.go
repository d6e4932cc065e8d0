package tcp

import "github.com/lnetgo/lnetgo/lnd"

// ReaderBlocks reports whether one of the NI's readers has left the poller.
func ReaderBlocks(of lnd.NI) (blocks bool) {
	n := of.(*ni)
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, s := range n.sessions {
		s.mu.Lock()
		for _, c := range s.conns {
			blocks = blocks || c.blocking
		}
		s.mu.Unlock()
	}
	return blocks
}
