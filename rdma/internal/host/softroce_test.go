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

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/host"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/selfcheck"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

func onKernel(t *testing.T, k kernel.Kernel) rig {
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
	return newRig(t, open(), open())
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
	open := func(t *testing.T) rig { return onKernel(t, kernel.Linux{}) }
	runSuite(t, open)
	t.Run("WrappedOnly", func(t *testing.T) { testSelfCheck(onKernel(t, olderKernel{wraps: true})) })
	t.Run("WriteOnly", func(t *testing.T) { testSelfCheck(onKernel(t, olderKernel{})) })
	t.Run("Unprivileged", func(t *testing.T) {
		cmd := exec.Command("/proc/self/exe", "-test.run=^TestOnSoftRoCE$")
		cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
	})
	t.Run("NoAnswer", func(t *testing.T) {
		r := open(t)
		_, err := r.client.Resolve(r.ctx, verbs.Route{
			Local: netip.AddrPortFrom(clientAddr, 0), Remote: netip.MustParseAddrPort("10.0.0.99:987"), Timeout: 50 * time.Millisecond,
		})
		r.want(err, verbs.ErrAddr)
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

func checkUnprivileged(r rig) {
	_, err := r.server.Listen(netip.AddrPortFrom(serverAddr, 987))
	r.wantText(err, verbs.ErrPrivilege, "987", "CAP_NET_BIND_SERVICE")
	_, err = r.client.Resolve(r.ctx, verbs.Route{Remote: netip.AddrPortFrom(serverAddr, 987), Privileged: true})
	r.want(err, verbs.ErrPrivilege)
	testPorts(r)
	for _, limit := range []uint64{1 << 20, 0} {
		r.ok(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}))
		_, err = selfcheck.NewEnd(r.client, clientAddr)
		r.wantText(err, verbs.ErrMemlock, fmt.Sprint(limit>>10, " KiB"), "ulimit -l")
	}
}

func testHugePages(r rig) {
	const dir = "/sys/kernel/mm/hugepages/hugepages-2048kB"
	r.ok(os.WriteFile(dir+"/nr_hugepages", []byte("1"), 0))
	client, server := r.pair() // one gets the page, and the other does without
	if free := kernel.Attribute(dir, "free_hugepages"); free != "0" || kernel.Attribute(dir, "nr_hugepages") != "1" {
		r.Errorf("%s huge pages are free", free)
	}
	if status := r.write(server, r.grant(client, client.Memory[12345:20000]), 5000); status != verbs.Success || client.Memory[17344] != 0xee {
		r.Errorf("a write to a huge page gave %v", status)
	}
}

func testNUMA(r rig) {
	for node, policy := range map[int]string{0: "prefer:0", verbs.AnyNode: "default"} {
		memory, err := r.client.Alloc(1<<16, node)
		r.ok(err)
		// The mapping may have merged with a neighbour that starts lower.
		var found string
		for line := range strings.Lines(kernel.Attribute("/proc/self", "numa_maps")) {
			fields := strings.Fields(line)
			if start, _ := strconv.ParseUint(fields[0], 16, 64); start <= abi.Addr(memory.Bytes()) {
				found = fields[1]
			}
		}
		if r.ok(memory.Close()); found != policy {
			r.Errorf("memory for node %d has the policy %q, want %q", node, found, policy)
		}
	}
}

const rpingSize = 3000

func (r rig) startRping(args ...string) *testproc.Process {
	cmd := exec.Command("stdbuf", append([]string{"-oL", "rping", "-d", "-a", serverAddr.String(), "-S", strconv.Itoa(rpingSize)}, args...)...)
	p := testproc.NewProcess("rping", func(sig syscall.Signal) { _ = cmd.Process.Signal(sig) })
	cmd.Stdout, cmd.Stderr = p.Writers()
	r.ok(cmd.Start())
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
func testServeRping(r rig) {
	const pings = 20
	l, e := r.listen(), r.end(r.server, serverAddr)
	rping := r.startRping("-c", "-V", "-C", strconv.Itoa(pings), "-p", fmt.Sprint(l.Addr().Port()))
	c, _, err := l.Next()
	r.ok(err)
	r.ok(e.Adopt(c))
	offer, text := e.Memory[:16], e.Memory[4096:][:rpingSize]
	recv := []verbs.Recv{{ID: 1, Key: e.Region.Key(), Data: offer}}
	r.ok(e.QP.PostRecv(recv))
	r.ok(c.Accept(r.ctx, selfcheck.Params))
	for i := range 2 * pings {
		_, err := e.Expect(r.ctx, selfcheck.EventDriven, 1)
		r.ok(err)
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
		r.ok(e.QP.PostRecv(recv))
		// Soft-RoCE frees an entry without a completion, which would mix with the receives.
		r.ok(e.QP.PostSend(append(batch, verbs.Send{Data: make([]byte, 16), Inline: true})))
	}
	if out := rping.Succeed(r) + rping.Output(); strings.Contains(out, "mismatch") {
		r.Error("rping got other bytes than it offered")
	}
	r.ended(c, verbs.ErrDisconnected)
}

// rping's server takes our offer of a source. It gets no further, as we allow no reads.
func testDialRping(r rig) {
	rping := r.startRping("-s", "-p", "7174")
	rping.WaitFor(r, "^rdma_listen")
	var e *selfcheck.End
	testproc.Eventually(r, func() error { // it prints that just before it listens
		var result <-chan error
		if e != nil {
			r.ok(e.Close())
		}
		e, result = r.dial(r.ctx, netip.AddrPortFrom(serverAddr, 7174), "")
		return <-result
	})
	rping.WaitFor(r, "^ESTABLISHED")
	source := r.grant(e, e.Memory[:rpingSize])
	offer := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, source.Addr), source.Key), rpingSize)
	if status := r.do(e, verbs.Send{Data: offer, Inline: true}); status != verbs.Success {
		r.Fatal(status)
	}
	rping.WaitFor(r, fmt.Sprintf("^Received rkey %x addr %x len %d", source.Key, source.Addr, rpingSize))
}
