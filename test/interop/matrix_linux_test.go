package interop

import (
	"fmt"
	"maps"
	"strings"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// A tuning is one site's way to set up its kernels.
type tuning struct {
	name    string
	options vmtest.ModuleOptions
	// ports are the options that every node of a network must share.
	ports func(vmtest.Release) vmtest.ModuleOptions
	// secondAddress makes the kernel dial TCP from another address than its NID's.
	secondAddress bool
	// routed adds load through our router, which drop_asym_route judges.
	routed bool
}

var tunings = []tuning{
	{name: "Credits8", secondAddress: true, routed: true, options: vmtest.ModuleOptions{
		"lnet":     "lnet_drop_asym_route=1",
		"ksocklnd": "peer_credits=8 enable_csum=1",
		"ko2iblnd": "peer_credits=8 cksum=1 map_on_demand=0",
	}},
	{name: "Credits32", options: vmtest.ModuleOptions{
		"ksocklnd": "peer_credits=32 conns_per_peer=4",
		"ko2iblnd": "peer_credits=32 peer_credits_hiw=31 concurrent_sends=64 conns_per_peer=4 map_on_demand=32",
	}},
	{name: "Credits64", options: vmtest.ModuleOptions{
		"lnet":     "lnet_peer_discovery_disabled=1",
		"ksocklnd": "peer_credits=64",
		"ko2iblnd": "peer_credits=64 peer_credits_hiw=48 concurrent_sends=32 credits=1024",
	}},
	{name: "Credits100", ports: otherPorts, options: vmtest.ModuleOptions{
		"ksocklnd": "peer_credits=100 credits=1024",
		"ko2iblnd": "peer_credits=100 credits=1024",
	}},
}

func otherPorts(r vmtest.Release) vmtest.ModuleOptions {
	ports := vmtest.ModuleOptions{"lnet": "accept_port=788", "ko2iblnd": "service=787"}
	if r.AtLeast(modern) {
		ports["lnet"] += " accept_port_bulk=789"
	}
	return ports
}

// A selftest session cannot end before its lost RPCs have timed out.
const shortRPCTimeout = "rpc_timeout=15"

// Linux warns of a copy in Lustre's own bulk client, whoever the server is.
const ownCopyWarning = `WARNING: .*brw_client_prep_rpc`

// With cksum=1, o2iblnd sums a message before it attaches the payload, and so
// refuses its own recovery pings. We send no checksum.
const ownBadChecksum = `Bad checksum|unpacking rx from 10.0.0.2@`

// Every release meets us with every tuning, and must come out of it unharmed.
//
//	.1 a member with our defaults, which the kernel dials --+
//	.3 a member with the site's options, which dials -------+--- .2 kernel
//	.4 the console, and other one-shot commands ------------+
func TestMatrix(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, r vmtest.Release) {
		for i, tuning := range tunings {
			t.Run(tuning.name, func(t *testing.T) {
				t.Parallel()
				site := newTunedSite(t, r, tuning)
				ops := []string{"put", "get"} // The tunings vary which one meets which exit.
				for _, site.net = range []string{"o2ib", "tcp"} {
					t.Run(site.net, func(t *testing.T) {
						site.kernel.AddNet(t, site.net, "eth0")
						t.Run("OneShot", site.testOneShot)
						t.Run("CleanExit", func(t *testing.T) { site.testExit(t, syscall.SIGTERM, ops[i%2]) })
						if site.net == "o2ib" && !t.Failed() {
							site.kernel.RenewO2IB(t, "eth0")
						}
						t.Run("Killed", func(t *testing.T) { site.testExit(t, syscall.SIGKILL, ops[1-i%2]) })
					})
				}
				if tuning.routed {
					t.Run("Routed", site.testRouted)
				}
				switch {
				case t.Failed(): // A kernel that has crashed never finishes unloading.
				case r == "2.15.8" && !site.kernel.AwaitNoQueuePairs(t):
					t.Log("the kernel cannot unload: it has kept a connection whose peer was killed during a send")
					site.kernel.CheckSlabs(t, ownCopyWarning)
				default:
					site.kernel.Unload(t, ownCopyWarning)
				}
			})
		}
	})
}

type tunedSite struct {
	kernel *vmtest.Kernel
	// plain shares only the ports with the kernel, and tuned all its options.
	plain, tuned cmdtest.User
	net          string
}

func newTunedSite(t *testing.T, r vmtest.Release, tuning tuning) *tunedSite {
	ports, options := vmtest.ModuleOptions{}, maps.Clone(tuning.options)
	if tuning.ports != nil {
		ports = tuning.ports(r)
	}
	for module, words := range ports {
		options[module] += " " + words
	}
	options["lnet_selftest"] = shortRPCTimeout
	lab := nstest.New(t)
	sw, us, k := lab.Switch(t), vmtest.Boot(t, lab, "us"), bootKernel(t, lab, "kernel", r, options)
	us.Plug(t, sw, "10.0.0.1/24", "10.0.0.3/24", "10.0.0.4/24", "10.0.1.1/24", "10.0.1.4/24")
	us.SoftRoCE(t, "eth0")
	k.Plug(t, sw, "10.0.0.2/24")
	if tuning.secondAddress {
		k.Run(t, "ip", "address", "add", "10.0.0.22/24", "dev", "eth0")
	}
	k.SoftRoCE(t, "eth0")
	k.Load(t, "lnet_selftest")

	user := func(path string, options vmtest.ModuleOptions) cmdtest.User {
		text := "options lnet accept=secure\n"
		for module, words := range options {
			text += fmt.Sprintf("options %s %s\n", module, words)
		}
		us.WriteFile(t, path, []byte(text))
		return cmdtest.User{On: us.Launcher}.With("--config", path)
	}
	return &tunedSite{kernel: k, plain: user("/run/plain.conf", ports), tuned: user("/run/tuned.conf", options)}
}

func (s *tunedSite) nid(host int) string { return fmt.Sprintf("10.0.0.%d@%s", host, s.net) }

func startLoad(t *testing.T, u cmdtest.User, words string) *testproc.Process {
	t.Helper()
	return u.Start(t, strings.Fields("bench --verify --json --warmup 0 --timeout "+cmdtest.Timeout+" "+words)...)
}

// verifiedLoad runs a benchmark in which every byte must be right.
func verifiedLoad(t *testing.T, u cmdtest.User, words string) {
	t.Helper()
	for _, r := range cmdtest.Results[struct {
		Messages, Errors int
		Partial          bool
	}](t, startLoad(t, u, words).Succeed(t)) {
		if r.Messages == 0 || r.Errors != 0 || r.Partial {
			t.Errorf("bench %s: %+v", words, r)
		}
	}
}

// testOneShot goes deeper than any queue, so that credits must come back.
func (s *tunedSite) testOneShot(t *testing.T) {
	target := s.nid(2) + " --selftest --op put,get "
	verifiedLoad(t, s.plain.With("--nid", s.nid(4)), target+"--size 1M --depth 2 --count 2")
	verifiedLoad(t, s.tuned.With("--nid", s.nid(4)), target+"--size 4104 --depth 128 --count 256")
	s.kernel.CheckLog(t, ownCopyWarning, ownBadChecksum)
}

// testExit loads connections that each side has dialled, in both directions, and
// ends our members in the middle of more load.
func (s *tunedSite) testExit(t *testing.T, signal syscall.Signal, op string) {
	members := []*testproc.Process{
		s.plain.Listen(t, "serve", "--selftest", "--nid", s.nid(1)),
		s.tuned.Listen(t, "serve", "--selftest", "--nid", s.nid(3)),
	}
	sameNIDs(t, "lnetctl ping", ask(t, s.kernel, s.kernel.PingVerb(timeout)+s.nid(1)).nids(), s.nid(1))

	console, ours := s.plain.With("--nid", s.nid(4)), "10.0.0.[1,3]@"+s.net
	verifiedLoad(t, console, "--from "+ours+" --to "+s.nid(2)+" --op put,get --size 32K --depth 8 --time 1s")
	fromKernel := "--from " + s.nid(2) + " --to " + ours + " --distribute 1:2 --size 32K --depth 8"
	verifiedLoad(t, console, fromKernel+" --op put,get --time 1s")

	running := startLoad(t, console, fromKernel+" --time 10m --op "+op)
	running.WaitFor(t, `[1-9][\d.]* [KM]iB/s`)
	for _, member := range members {
		member.Signal(signal)
	}
	for _, member := range members {
		if r := member.Wait(t); signal == syscall.SIGTERM && r.Status != 0 {
			t.Errorf("a member ended with status %d: %s", r.Status, r.Output())
		}
	}
	running.Signal(syscall.SIGKILL) // It would wait for the members that are gone.
	running.Wait(t)
	console.Start(t, "bench", "end-session", s.nid(2), "--timeout", cmdtest.Timeout).Succeed(t)
	s.kernel.CheckUnharmed(t, ownCopyWarning)
}

// testRouted loads the kernel from behind our router, which is then killed.
func (s *tunedSite) testRouted(t *testing.T) {
	const gateway = "10.0.0.1@tcp"
	router := s.plain.Listen(t, "serve", "--forward", "--nid", gateway, "--nid", "10.0.1.1@tcp1")
	s.kernel.Lnetctl(t, "route add --net tcp1 --gateway "+gateway)
	ask(t, s.kernel, "discover --force "+gateway)
	client := s.plain.With("--nid", "10.0.1.4@tcp1", "--route", "tcp=10.0.1.1@tcp1")
	verifiedLoad(t, client, "10.0.0.2@tcp --selftest --op put,get --size 64K --count 16")
	router.Signal(syscall.SIGKILL)
	router.Wait(t)
	s.kernel.CheckUnharmed(t, ownCopyWarning)
}
