package vmtest

import (
	"crypto/rand"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest/internal/protocol"
)

// guestVariable holds the guest's name, for the programs that run in it.
const guestVariable = "LNETGO_GUEST"

// A Guest is a running virtual machine. It runs programs as an nstest.Host does.
//
// It reads the host's files when it first needs them and then keeps them, so a
// file that the host changes later must get a new name, or go through WriteFile.
type Guest struct {
	testproc.Launcher
	Name string

	qemu  *testproc.Process
	agent *agentLink
	taps  []string
	nics  int // how many are plugged in
	path  string
	cache string
}

// Boot starts a guest with one processor and no network.
func Boot(t testing.TB, lab *nstest.Lab, name string) *Guest {
	t.Helper()
	return BootSMP(t, lab, name, 1)
}

// BootSMP starts a guest with several processors. Each count has a snapshot of
// its own to make.
func BootSMP(t testing.TB, lab *nstest.Lab, name string, cpus int) *Guest {
	t.Helper()
	return boot(t, lab, name, model{cpus: cpus})
}

// BootDebug starts a slower guest, whose kernel logs any misuse of its memory.
// It suits a test of whether we harm kernel LNet.
func BootDebug(t testing.TB, lab *nstest.Lab, name string) *Guest {
	t.Helper()
	return boot(t, lab, name, model{cpus: 1, options: debugOptions})
}

func boot(t testing.TB, lab *nstest.Lab, name string, m model) *Guest {
	t.Helper()
	saved := snapshot(t, m)
	g := &Guest{
		Name: name, taps: tapNames(lab), cache: testenv.CacheDir(t),
		path: "/usr/sbin:/usr/bin:/sbin:/bin",
	}
	g.Launcher = g.launch
	qemu, sockets := startQEMU(t, lab,
		append(hardware(t, m.cpus, g.taps), "-incoming", "exec:cat "+shellQuote(saved)), 1)
	g.qemu, g.agent = qemu, newAgentLink(sockets[0])
	t.Cleanup(func() {
		if t.Failed() {
			g.ShowLog(t)
		}
	})

	resumed, err := g.agent.call(name+": resume", protocol.Request{
		Resume: &protocol.Resume{Name: name, Now: time.Now(), Entropy: []byte(rand.Text())},
	})
	if err != nil {
		t.Fatal(err)
	}
	resumed.Succeed(t)
	return g
}

func (g *Guest) launch(c testproc.Command) (*testproc.Process, error) {
	dir, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	env := []string{
		"PATH=" + g.path, "HOME=/root", guestVariable + "=" + g.Name,
		testenv.Prebuilt + "=" + g.cache,
		testenv.RequireAll + "=1", // nothing skips in a guest
	}
	return g.agent.call(testproc.Describe(g.Name, c.Args), protocol.Request{
		Start: &protocol.Start{Args: c.Args, Env: append(env, c.Env...), Dir: dir, Stdin: c.Stdin, UID: c.UID},
	})
}

// Plug connects the guest's next interface (eth0 to eth3) to a switch, with
// addresses such as "10.0.0.1/24" and an MTU of 9000, which gives Soft-RoCE its
// largest packets. The port's Outer end can be detached and shaped, but the guest
// does not see it lose its carrier.
func (g *Guest) Plug(t testing.TB, sw *nstest.Switch, addresses ...string) *nstest.Port {
	t.Helper()
	if g.nics == nicCount {
		t.Fatalf("%s has only %d interfaces", g.Name, nicCount)
	}
	testenv.NeedTool(t, "ip")
	port, nic := sw.Adopt(t, g.taps[g.nics]), fmt.Sprint("eth", g.nics)
	g.nics++

	// The snapshot gives every guest the same hardware addresses.
	var mac [5]byte
	_, _ = rand.Read(mac[:])
	commands := fmt.Sprintf("link set lo up\nlink set %s address 02:%s mtu 9000 up\n",
		nic, strings.ReplaceAll(fmt.Sprintf("% x", mac), " ", ":"))
	for _, address := range addresses {
		if strings.Contains(address, ":") {
			address += " nodad"
		}
		commands += fmt.Sprintf("address add dev %s %s\n", nic, address)
	}
	g.Launch(t, testproc.Command{Args: []string{"ip", "-batch", "-"}, Stdin: []byte(commands)}).Succeed(t)
	return port
}

// SoftRoCE adds an RDMA device on an interface: rxe0 on eth0, and so on.
func (g *Guest) SoftRoCE(t testing.TB, nic string) {
	t.Helper()
	testenv.NeedTool(t, "rdma")
	g.Run(t, "rdma", "link", "add", strings.Replace(nic, "eth", "rxe", 1), "type", "rxe", "netdev", nic)
}

// KernelLog returns what the kernel has logged since it booted.
func (g *Guest) KernelLog(t testing.TB) string {
	t.Helper()
	return g.Run(t, "dmesg")
}

// ShowLog adds the end of the kernel's log to the test's, or what the console
// shows if the guest does not answer. A failed test that booted the guest does
// this by itself.
func (g *Guest) ShowLog(t testing.TB) {
	t.Helper()
	log := g.qemu
	if dmesg, err := g.launch(testproc.Command{Args: []string{"dmesg"}}); err == nil {
		select {
		case <-dmesg.Done():
			if g.qemu.Running() {
				log = dmesg
			}
		case <-time.After(30 * time.Second):
		}
	}
	t.Logf("%s: kernel log\n%s", g.Name, testproc.Tail(routine.ReplaceAllString(log.Output(), ""), 60))
}

// routine matches the log of the boot, and lines that every guest has.
var routine = regexp.MustCompile(`(?s:^.*rdma_rxe: loaded\n)|.*(speed is unknown|RPC: Registered).*\n`)
