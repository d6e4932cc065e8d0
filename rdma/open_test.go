package rdma

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbstest"
	"github.com/lnetgo/lnetgo/wire"
)

func TestOpenRefuses(t *testing.T) {
	for name, test := range map[string]struct {
		driver *Driver
		nid    string
		causes []any
	}{
		"DepthOfOne": {&Driver{QueueDepth: 1}, "10.0.0.1@o2ib", []any{"QueueDepth is 1", "8 to 255"}},
		"Port":       {&Driver{Port: 65536}, "10.0.0.1@o2ib", []any{"Port"}},
		"TOS":        {&Driver{TOS: -1}, "10.0.0.1@o2ib", []any{"TOS"}},
		"TCP":        {new(Driver), "10.0.0.1@tcp", []any{"not on an o2ib network"}},
		"IPv6":       {new(Driver), "fd00::1@o2ib", []any{"not an IPv4 NID"}},
		"NoDevice":   {new(Driver), "10.0.0.9@o2ib", []any{ErrNoDevice, lnd.ErrNoInterface, "lnet devices"}},
		"Limit":      {&Driver{MaxRegisteredBytes: 1 << 20}, "10.0.0.1@o2ib", []any{lnd.ErrLimit, "MaxRegisteredBytes"}},
	} {
		subtest(t, name, func(r *rig) {
			test.driver.openStack = func(netip.Addr) (verbs.Stack, error) { return r.host(nidA).Open(), nil }
			_, err := r.tryOpen(test.driver, lnd.Config{NID: wire.MustParseNID(test.nid), Listen: true})
			r.explains(err, test.causes...)
		})
	}
}

func TestInfo(t *testing.T) {
	onModel(t, func(r *rig) {
		r.host(nidA).SetPort(false)
		a := r.open(nidA)
		equal(r, "the info", a.ni.Info(), lnd.Info{Device: "model0", Verbs: "kernel", NUMANode: verbstest.Node, Credits: 256, PeerCredits: 32, Down: true})
		a.put(nidB, nil)
		r.fails(a.sent(), lnd.LocalDropped, ErrPortDown)
		r.host(nidA).SetPort(true)
		equal(r, "the link", next(r, "LinkChanged", a.links), true)
		a.reaches(r.open(nidB), wire.MTU)
		for _, node := range r.host(nidA).Stats().Nodes {
			equal(r, "a buffer's NUMA node", node, verbstest.Node)
		}
	})
}

// unlisted is a stack on which nobody can see who uses a port.
type unlisted struct{ verbs.Stack }

func (unlisted) Endpoints(netip.Addr) ([]verbs.Endpoint, error) { return nil, errors.New("no netlink") }

func TestOneOwner(t *testing.T) {
	client := lnd.Config{NID: nidA, PID: wire.UserFlag | 7}
	for _, privilege := range []string{"Root", "User"} {
		run := func(name string, test func(*rig)) {
			subtest(t, privilege+"/"+name, func(r *rig) {
				if privilege == "User" {
					r.host(nidA).DropPrivilege()
				}
				test(r)
				equal(r, "the number of requests sent", r.host(nidA).Stats().Requests, 0)
			})
		}
		run("Kernel", func(r *rig) {
			r.host(nidA).AddKernel("ko2iblnd", DefaultPort)
			_, err := r.tryOpen(new(Driver), client)
			r.explains(err, lnd.ErrInUse, "ko2iblnd", "ip address add ADDRESS/PREFIX dev model0", "ADDRESS@o2ib")
			// The kernel has no peers on another port.
			_, err = r.tryOpen(&Driver{Port: 9987}, client)
			r.must(err)
		})
		run("IdleClient", func(r *rig) {
			first, err := r.tryOpen(new(Driver), client)
			r.must(err)
			_, err = r.tryOpen(new(Driver), client)
			r.explains(err, lnd.ErrInUse)
			_ = first.ni.Close()
			_, err = r.tryOpen(new(Driver), client)
			r.must(err)
		})
		run("OtherClient", func(r *rig) {
			r.host(nidB)
			stack := r.host(nidA).Open()
			defer stack.Close()
			id, err := stack.Resolve(r.Context(), verbs.Route{Local: netip.AddrPortFrom(nidA.Addr(), 0), Remote: netip.AddrPortFrom(nidB.Addr(), DefaultPort)})
			r.must(err)
			defer id.Close()
			_, err = r.tryOpen(new(Driver), client)
			r.explains(err, lnd.ErrInUse, "process ")
		})
		run("CannotList", func(r *rig) {
			r.host(nidA).AddKernel("ko2iblnd", DefaultPort)
			_, err := r.tryOpen(&Driver{openStack: func(netip.Addr) (verbs.Stack, error) { return unlisted{r.host(nidA).Open()}, nil }}, client)
			r.explains(err, map[string]error{"Root": lnd.ErrInUse, "User": lnd.ErrPrivilege}[privilege])
		})
	}
	subtest(t, "PortIsReserved", func(r *rig) {
		_, err := r.tryOpen(new(Driver), client)
		r.must(err)
		stack := r.host(nidA).Open()
		defer stack.Close()
		_, err = stack.Listen(netip.AddrPortFrom(nidA.Addr(), DefaultPort))
		equal(r, "is ErrAddrInUse", errors.Is(err, verbs.ErrAddrInUse), true)
	})
	subtest(t, "KernelComesLater", func(r *rig) {
		r.host(nidA).DropPrivilege()
		a, err := r.tryOpen(new(Driver), client)
		r.must(err)
		r.host(nidA).AddKernel("ko2iblnd", DefaultPort)
		a.put(r.open(nidB).nid, nil)
		r.fails(a.sent(), lnd.LocalError, lnd.ErrInUse)
		equal(r, "the number of requests sent", r.host(nidA).Stats().Requests, 0)
	})
}
