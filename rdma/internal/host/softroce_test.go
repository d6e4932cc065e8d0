//go:build linux && (amd64 || arm64)

package host_test

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/host"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/selfcheck"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	suite "github.com/lnetgo/lnetgo/rdma/internal/verbssuite"
)

func onKernel(t *testing.T, k kernel.Kernel) suite.Rig {
	open := func() verbs.Stack {
		s, err := host.OpenOn(k)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() {
			if err := s.Close(); err != nil {
				t.Error(err)
			}
		})
		return s
	}
	return suite.NewRig(t, open(), open())
}

// An olderKernel is the real one, less the ioctls that older ones lack.
type olderKernel struct {
	kernel.Linux
	wraps bool // commands in an ioctl
}

type olderFile struct {
	kernel.File
	wraps bool
}

func (k olderKernel) Open(d kernel.Device) (kernel.File, error) {
	f, err := k.Linux.Open(d)
	return olderFile{f, k.wraps}, err
}

// Devices has no answer from netlink.
func (olderKernel) Devices() ([]kernel.Device, error) { return kernel.ReadSysfs("/sys") }

func (f olderFile) Ioctl(call []byte) error {
	switch h := abi.At[abi.IoctlHeader](call); {
	case !f.wraps:
		return syscall.ENOTTY
	case h.ObjectID != abi.ObjectDevice || h.MethodID != abi.MethodInvokeWrite:
		return syscall.EPROTONOSUPPORT
	}
	return f.File.Ioctl(call)
}

func TestOnSoftRoCE(t *testing.T) {
	if vmtest.Name() != "" && os.Getuid() != 0 {
		checkUnprivileged(onKernel(t, kernel.Linux{}))
		return
	}
	testenv.NeedTool(t, "rping")
	if !vmtest.Inside(t) {
		return
	}
	open := func(t *testing.T) suite.Rig { return onKernel(t, kernel.Linux{}) }
	suite.Run(t, open)
	t.Run("WrappedOnly", func(t *testing.T) { suite.SelfCheck(onKernel(t, olderKernel{wraps: true})) })
	t.Run("WriteOnly", func(t *testing.T) { suite.SelfCheck(onKernel(t, olderKernel{})) })
	t.Run("Unprivileged", func(t *testing.T) {
		cmd := exec.Command("/proc/self/exe", "-test.run=^TestOnSoftRoCE$")
		cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
	})
	t.Run("NoAnswer", func(t *testing.T) {
		r := open(t)
		_, err := r.Client.Resolve(r.Ctx, verbs.Route{
			Local: netip.AddrPortFrom(suite.ClientAddr, 0), Remote: netip.MustParseAddrPort("10.0.0.99:987"), Timeout: 50 * time.Millisecond,
		})
		r.Want(err, verbs.ErrAddr)
	})
	t.Run("HugePages", func(t *testing.T) { testHugePages(open(t)) })
	t.Run("NUMA", func(t *testing.T) { testNUMA(open(t)) })
	t.Run("ServeRping", func(t *testing.T) { testServeRping(open(t)) })
	t.Run("DialRping", func(t *testing.T) { testDialRping(open(t)) })
	t.Run("Removal", func(t *testing.T) { // last, as it takes the device away
		checkRemoval(open(t), func() {
			if out, err := exec.Command("rdma", "link", "delete", "rxe0").CombinedOutput(); err != nil {
				t.Errorf("%v: %s", err, out)
			}
		})
	})
}

func checkUnprivileged(r suite.Rig) {
	_, err := r.Server.Listen(netip.AddrPortFrom(suite.ServerAddr, 987))
	r.WantText(err, verbs.ErrPrivilege, "987", "CAP_NET_BIND_SERVICE")
	_, err = r.Client.Resolve(r.Ctx, verbs.Route{Remote: netip.AddrPortFrom(suite.ServerAddr, 987), Privileged: true})
	r.Want(err, verbs.ErrPrivilege)
	suite.Ports(r)
	for _, limit := range []uint64{1 << 20, 0} {
		r.OK(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}))
		_, err = selfcheck.NewEnd(r.Client, suite.ClientAddr)
		r.WantText(err, verbs.ErrMemlock, fmt.Sprint(limit>>10, " KiB"), "ulimit -l")
	}
}

func testHugePages(r suite.Rig) {
	const dir = "/sys/kernel/mm/hugepages/hugepages-2048kB"
	r.OK(os.WriteFile(dir+"/nr_hugepages", []byte("1"), 0))
	client, server := r.Pair() // one gets the page, and the other does without
	if free := hostnet.Attribute(dir, "free_hugepages"); free != "0" || hostnet.Attribute(dir, "nr_hugepages") != "1" {
		r.Errorf("%s huge pages are free", free)
	}
	if status := r.Write(server, r.Grant(client, client.Memory[12345:20000]), 5000); status != verbs.Success || client.Memory[17344] != 0xee {
		r.Errorf("a write to a huge page gave %v", status)
	}
}

func testNUMA(r suite.Rig) {
	for node, policy := range map[int]string{0: "prefer:0", verbs.AnyNode: "default"} {
		memory, err := r.Client.Alloc(1<<16, node)
		r.OK(err)
		// The mapping may have merged with a neighbour that starts lower.
		var found string
		for line := range strings.Lines(hostnet.Attribute("/proc/self", "numa_maps")) {
			fields := strings.Fields(line)
			if start, _ := strconv.ParseUint(fields[0], 16, 64); start <= abi.Addr(memory.Bytes()) {
				found = fields[1]
			}
		}
		if r.OK(memory.Close()); found != policy {
			r.Errorf("memory for node %d has the policy %q, want %q", node, found, policy)
		}
	}
}

const rpingSize = 3000

func startRping(r suite.Rig, args ...string) *testproc.Process {
	cmd := exec.Command("stdbuf", append([]string{"-oL", "rping", "-d", "-a", suite.ServerAddr.String(), "-S", strconv.Itoa(rpingSize)}, args...)...)
	p := testproc.NewProcess("rping", func(sig syscall.Signal) { _ = cmd.Process.Signal(sig) })
	cmd.Stdout, cmd.Stderr = p.Writers()
	r.OK(cmd.Start())
	go func() {
		_ = cmd.Wait()
		p.Exited(cmd.ProcessState.ExitCode())
	}()
	r.Cleanup(func() {
		p.Signal(syscall.SIGKILL)
		if <-p.Done(); r.Failed() {
			r.Log(testproc.Tail(p.Output(), 20))
		}
	})
	return p
}

// rping's client offers a source, then a sink, and with -V compares the two. Its
// server copies by RDMA READ, which we lack; but the text can be worked out.
func testServeRping(r suite.Rig) {
	const pings = 20
	l, e := r.Listen(), r.End(r.Server, suite.ServerAddr)
	rping := startRping(r, "-c", "-V", "-C", strconv.Itoa(pings), "-p", fmt.Sprint(l.Addr().Port()))
	c, _, err := l.Next()
	r.OK(err)
	r.OK(e.Adopt(c))
	offer, text := e.Memory[:16], e.Memory[4096:][:rpingSize]
	recv := []verbs.Recv{{ID: 1, Key: e.Region.Key(), Data: offer}}
	r.OK(e.QP.PostRecv(recv))
	r.OK(c.Accept(r.Ctx, selfcheck.Params))
	for i := range 2 * pings {
		_, err := e.Expect(r.Ctx, selfcheck.EventDriven, 1)
		r.OK(err)
		var batch []verbs.Send
		if i%2 == 1 {
			n := copy(text, fmt.Sprintf("rdma-ping-%d: ", i/2))
			for j := range text[n:] {
				text[n+j] = byte('A' + (i/2+j)%('z'-'A'+1))
			}
			text[rpingSize-1] = 0
			sink := verbs.Remote{Addr: binary.BigEndian.Uint64(offer), Key: binary.BigEndian.Uint32(offer[8:])}
			batch = append(batch, verbs.Send{Op: verbs.OpWrite, Key: e.Region.Key(), Data: text, Remote: sink})
		}
		r.OK(e.QP.PostRecv(recv))
		// Soft-RoCE frees an entry without a completion, which would mix with the receives.
		r.OK(e.QP.PostSend(append(batch, verbs.Send{Data: make([]byte, 16), Inline: true})))
	}
	if out := rping.Succeed(r) + rping.Output(); strings.Contains(out, "mismatch") {
		r.Error("rping got other bytes than it offered")
	}
	r.Ended(c, verbs.ErrDisconnected)
}

// rping's server takes our offer of a source. It gets no further, as we allow no reads.
func testDialRping(r suite.Rig) {
	rping := startRping(r, "-s", "-p", "7174")
	rping.WaitFor(r, "^rdma_listen")
	var e *selfcheck.End
	testproc.Eventually(r, func() error { // it prints that just before it listens
		var result <-chan error
		if e != nil {
			r.OK(e.Close())
		}
		e, result = r.Dial(r.Ctx, netip.AddrPortFrom(suite.ServerAddr, 7174), "")
		return <-result
	})
	rping.WaitFor(r, "^ESTABLISHED")
	source := r.Grant(e, e.Memory[:rpingSize])
	offer := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, source.Addr), source.Key), rpingSize)
	if status := r.Do(e, verbs.Send{Data: offer, Inline: true}); status != verbs.Success {
		r.Fatal(status)
	}
	rping.WaitFor(r, fmt.Sprintf("^Received rkey %x addr %x len %d", source.Key, source.Addr, rpingSize))
}
