package vmtest

import (
	"os"
	"sync"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

// Name returns the name of the guest that this process runs in, or "" on the host.
func Name() string { return os.Getenv(guestVariable) }

// Pair boots guests "a" and "b" on one switch. Each has rxe0 on eth0; a has
// 10.0.0.1/24 and fd00::1/64, and b has 10.0.0.2/24 and fd00::2/64.
func Pair(t testing.TB) (a, b *Guest) {
	t.Helper()
	lab := nstest.New(t)
	sw := lab.Switch(t)
	a, b = Boot(t, lab, "a"), Boot(t, lab, "b")
	a.Plug(t, sw, "10.0.0.1/24", "fd00::1/64")
	b.Plug(t, sw, "10.0.0.2/24", "fd00::2/64")
	a.SoftRoCE(t, "eth0")
	b.SoftRoCE(t, "eth0")
	return a, b
}

// Single boots a guest whose eth0 has rxe0 and the addresses 10.0.0.1 to
// 10.0.0.4, which reach each other by RDMA.
func Single(t testing.TB) *Guest {
	t.Helper()
	lab := nstest.New(t)
	g := Boot(t, lab, "single")
	g.Plug(t, lab.Switch(t), "10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24", "10.0.0.4/24")
	g.SoftRoCE(t, "eth0")
	return g
}

// Shared returns a function that calls build once, and then gives every test
// the same result. What build makes lasts until the process ends, goroutines
// included.
func Shared[T any](build func(testing.TB) T) func(testing.TB) T {
	var (
		mu    sync.Mutex
		built bool
		value T
	)
	return func(t testing.TB) T {
		t.Helper()
		mu.Lock()
		defer mu.Unlock()
		if !built {
			value = build(testenv.Forever(t))
			built = true
		}
		return value
	}
}

// Inside moves a test into a guest made by Single. On the host it runs the test
// again in there, takes its verdict, and returns false. In a guest it returns true.
func Inside(t *testing.T) bool {
	t.Helper()
	if Name() != "" {
		return true
	}
	Single(t).Test(t, testproc.OnlyThis(t))
	return false
}

// Test runs this binary's tests that match pattern in the guest, and takes their
// verdict. Flags such as "-test.bench=." may follow.
func (g *Guest) Test(t testing.TB, pattern string, flags ...string) {
	t.Helper()
	g.RunTests(t, testproc.TestCommand(t, pattern, flags...))
}

// StartThisTest runs the current test in the background in the guest, where it
// can tell its role from Name.
func (g *Guest) StartThisTest(t *testing.T) *testproc.Process {
	t.Helper()
	return g.Launch(t, testproc.TestCommand(t, testproc.OnlyThis(t)))
}
