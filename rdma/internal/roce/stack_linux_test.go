package roce_test

import (
	"runtime"
	"testing"

	"go.uber.org/goleak"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/rdma/internal/roce"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/udp"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	suite "github.com/lnetgo/lnetgo/rdma/internal/verbssuite"
)

// inside moves the test to a host that has the suite's addresses, or returns nil.
func inside(t *testing.T) *nstest.Host {
	host := nstest.Inside(t)
	if host != nil {
		host.Plug(t, host.Lab().Switch(t), "10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24")
	}
	return host
}

func newStack(t *testing.T) verbs.Stack {
	s := roce.New(roce.Options{Driver: "udp", Open: udp.Open})
	t.Cleanup(func() {
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

func newRig(t *testing.T) suite.Rig {
	before := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, before) })
	r := suite.NewRig(t, newStack(t), newStack(t))
	r.Loopback = true
	return r
}

func TestSuite(t *testing.T) {
	if inside(t) != nil {
		suite.Run(t, newRig)
	}
}

// With one processor nothing spins, and the reader sleeps in another way.
func TestSuiteOnOneProcessor(t *testing.T) {
	if inside(t) != nil {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
		suite.Run(t, newRig)
	}
}
