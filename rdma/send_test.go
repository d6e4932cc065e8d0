package rdma

import (
	"testing"
	"testing/synctest"
)

// A message on an established connection must not need the lock that all of an
// interface's connections share.
func TestMessagesTakeNoLockOfTheInterface(t *testing.T) {
	onModel(t, func(r *rig) {
		a, b := r.open(nidA), r.open(nidB)
		a.reaches(b, 1)
		synctest.Wait()
		for _, n := range []*node{a, b} {
			n.ni.mu.Lock()
			defer n.ni.mu.Unlock()
		}
		for _, size := range []int{1, bulk} {
			a.reaches(b, size)
			b.reaches(a, size)
		}
		a.ni.Nudge(process(nidB))
	})
}
