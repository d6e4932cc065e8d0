package roce

import (
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
)

const nidA, nidB = "10.0.0.1@o2ib", "10.0.0.2@o2ib"

// A site is two hosts without RDMA devices, on one switch.
type site struct {
	lab          *nstest.Lab
	sw           *nstest.Switch
	a, b         *nstest.Host
	portA, portB *nstest.Port
}

func newSite(t *testing.T, mtu int) *site {
	s := &site{lab: nstest.New(t)}
	s.sw, s.a, s.b = s.lab.Switch(t), s.lab.Host(t, "a"), s.lab.Host(t, "b")
	s.portA, s.portB = s.a.Plug(t, s.sw, "10.0.0.1/24"), s.b.Plug(t, s.sw, "10.0.0.2/24")
	s.portA.SetMTU(t, mtu)
	s.portB.SetMTU(t, mtu)
	return s
}

func (s *site) users(verbs string) (a, b cmdtest.User) {
	return cmdtest.As(s.a.Launcher, nidA).With("--verbs", verbs), cmdtest.As(s.b.Launcher, nidB).With("--verbs", verbs)
}

// load runs lnet bench, which fails if any message does, and checks the verbs of its results.
func load(t *testing.T, u cmdtest.User, verbs string, words ...string) {
	t.Helper()
	out := u.Start(t, append([]string{"bench", "--json", "--timeout", cmdtest.Timeout}, words...)...).Succeed(t)
	wantVerbs(t, out, verbs)
}

func wantVerbs(t *testing.T, out, verbs string) {
	t.Helper()
	for _, r := range cmdtest.Results[struct{ Verbs string }](t, out) {
		if r.Verbs != verbs {
			t.Errorf("a result has the verbs %q, want %q", r.Verbs, verbs)
		}
	}
}
