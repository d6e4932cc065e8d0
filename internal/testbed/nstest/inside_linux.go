package nstest

import (
	"os"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

const insideVariable = "LNETGO_INSIDE_NAMESPACE"

// Inside moves a test into a network namespace of its own, where every
// goroutine may use any address and port:
//
//	host := nstest.Inside(t)
//	if host == nil {
//		return
//	}
//
// It runs the current test again in a child process, takes the child's
// verdict, and returns nil. In the child it returns the host that the whole
// process is on, which has only its loopback, and belongs to a new lab.
func Inside(t *testing.T) *Host {
	t.Helper()
	if os.Getenv(insideVariable) == t.Name() {
		return New(t).adoptOwnNamespace(t)
	}
	c := testproc.TestCommand(t, testproc.OnlyThis(t))
	c.Env = []string{insideVariable + "=" + t.Name()}
	newHost(t, nil, "inside").RunTests(t, c)
	return nil
}

// Lab returns the lab that the host belongs to.
func (h *Host) Lab() *Lab { return h.lab }

func (lab *Lab) adoptOwnNamespace(t testing.TB) *Host {
	t.Helper()
	return startHost(t, &Host{Name: "inside", lab: lab, inherited: true})
}
