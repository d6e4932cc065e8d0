package vmtest

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest/internal/protocol"
)

// Every guest has the same devices, so that one snapshot serves all.
const (
	nicCount  = 4
	memoryMiB = 1536
)

// The watchdogs would take a busy host for a hung guest. The rest saves time.
const kernelOptions = "console=ttyS0 quiet panic=-1 log_buf_len=4M net.ifnames=0 " +
	"nowatchdog no_timer_check tsc=reliable rcupdate.rcu_cpu_stall_suppress=1 " +
	"mitigations=off audit=0 apparmor=0 cryptomgr.notests init_on_alloc=0 " +
	"transparent_hugepage=never rcupdate.rcu_expedited=1"

// debugOptions make the kernel report memory that is misused, which it would
// otherwise survive by luck.
const debugOptions = "slub_debug=FZP page_poison=1"

// A model is a kind of guest. Each has a snapshot of its own.
type model struct {
	cpus    int
	options string // for the kernel, beside kernelOptions
}

// hardware returns the command line of a guest. Descriptor 3 is the agent's port.
func hardware(t testing.TB, cpus int, taps []string) []string {
	t.Helper()
	args := []string{
		testenv.NeedTool(t, "qemu-system-x86_64"), "-nodefaults", "-no-user-config", "-no-reboot",
		"-machine", "pc,vmport=off,smm=off,hpet=off", "-accel", "tcg,tb-size=256",
		"-cpu", "Nehalem,+rdrand", "-smp", fmt.Sprint(cpus), "-m", fmt.Sprint(memoryMiB),
		"-display", "none", "-serial", "stdio",
		"-chardev", "socket,id=agent,fd=3",
		"-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=agent",
		"-fsdev", "local,id=root,path=/,security_model=none,readonly=on,multidevs=remap",
		"-device", "virtio-9p-pci,fsdev=root,mount_tag=" + protocol.RootTag,
	}
	for i, tap := range taps {
		args = append(args,
			"-netdev", fmt.Sprintf("tap,id=net%d,ifname=%s,script=no,downscript=no", i, tap),
			"-device", fmt.Sprintf("virtio-net-pci,netdev=net%d,romfile=,rx_queue_size=1024", i))
	}
	return args
}

func tapNames(lab *nstest.Lab) []string {
	taps := make([]string, nicCount)
	for i := range taps {
		taps[i] = lab.LinkName("tap")
	}
	return taps
}

// startQEMU starts it in the lab's fabric, where its taps appear. It returns the
// other ends of the sockets that QEMU has as descriptors 3 and up.
func startQEMU(t testing.TB, lab *nstest.Lab, args []string, sockets int) (*testproc.Process, []net.Conn) {
	t.Helper()
	var ours []net.Conn
	var theirs []*os.File
	for range sockets {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			t.Fatal(err)
		}
		near, far := os.NewFile(uintptr(fds[0]), "qemu"), os.NewFile(uintptr(fds[1]), "qemu")
		defer func() { _, _ = near.Close(), far.Close() }()
		conn, err := net.FileConn(near)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		ours, theirs = append(ours, conn), append(theirs, far)
	}
	qemu, err := lab.Fabric.Spawn(testproc.Command{Args: args}, theirs...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		qemu.Signal(unix.SIGKILL)
		<-qemu.Done()
	})
	return qemu, ours
}

// snapshot returns the file from which guests resume, and makes it if no test
// has yet. Its name covers all that went into it.
func snapshot(t testing.TB, m model) string {
	t.Helper()
	if testenv.Race {
		t.Skip("guests run only without the race detector")
	}
	if runtime.GOARCH != "amd64" {
		testenv.Missing(t, "an amd64 machine, whose programs a guest can run")
	}
	testenv.NeedRoot(t)
	args := hardware(t, m.cpus, make([]string, nicCount))
	k := findKernel(t)

	sum := sha256.New()
	// The boot ID stands for the processor, whose clock rate the guest keeps.
	_, _ = fmt.Fprintln(sum, args, kernelOptions, m.options, bootModules, string(readFile(t, "/proc/sys/kernel/random/boot_id")))
	agentSource, _ := filepath.Glob(filepath.Join(testenv.Root(t), "internal/testbed/vmtest/internal/*/*.go"))
	for _, path := range agentSource {
		sum.Write(readFile(t, path))
	}
	for _, path := range []string{args[0], k.image()} {
		info, err := os.Stat(path)
		if err != nil {
			t.Fatal(err)
		}
		_, _ = fmt.Fprintln(sum, path, info.ModTime().Unix())
	}
	path := filepath.Join(testenv.CacheDir(t), fmt.Sprintf("guest-%x.snapshot", sum.Sum(nil)[:8]))

	defer testenv.Lock(t, path)()
	if err := os.Chtimes(path, time.Now(), time.Now()); err != nil {
		removeUnusedSnapshots(filepath.Dir(path))
		bootAndSave(t, k, m, path)
	}
	return path
}

func removeUnusedSnapshots(dir string) {
	paths, _ := filepath.Glob(filepath.Join(dir, "guest-*.snapshot"))
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil && time.Since(info.ModTime()) > 24*time.Hour {
			_ = os.Remove(path)
		}
	}
}

func bootAndSave(t testing.TB, k kernel, m model, path string) {
	t.Helper()
	agent := readFile(t, testenv.Build(t, "./internal/testbed/vmtest/internal/agent"))
	dir := t.TempDir()
	image, initramfs := filepath.Join(dir, "kernel"), filepath.Join(dir, "initramfs")
	for name, data := range map[string][]byte{image: k.bootImage(t), initramfs: k.initramfs(t, agent)} {
		if err := os.WriteFile(name, data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	lab := nstest.New(t)
	qemu, sockets := startQEMU(t, lab, append(hardware(t, m.cpus, tapNames(lab)),
		"-kernel", image, "-initrd", initramfs,
		"-append", fmt.Sprint(kernelOptions, " ", m.options, " tsc_early_khz=", cycleKHz()),
		"-chardev", "socket,id=monitor,fd=4", "-mon", "monitor,mode=control"), 2)
	for _, socket := range sockets {
		_ = socket.SetDeadline(time.Now().Add(testproc.Patience))
	}

	err := json.NewDecoder(sockets[0]).Decode(new(protocol.Event))
	if err == nil {
		err = save(sockets[1], path+".part")
	}
	if err != nil {
		t.Fatalf("boot %s: %v\n%s", k.image(), err, testproc.Tail(qemu.Output(), 60))
	}
	qemu.Stop(t)
	if err := os.Rename(path+".part", path); err != nil {
		t.Fatal(err)
	}
}

// save has QEMU migrate its guest into a file.
func save(monitor io.ReadWriter, path string) error {
	uri, _ := json.Marshal("exec:cat >" + shellQuote(path))
	_, err := fmt.Fprintf(monitor, `{"execute": "qmp_capabilities"}
{"execute": "migrate-set-capabilities", "arguments": {"capabilities": [{"capability": "events", "state": true}]}}
{"execute": "migrate-set-parameters", "arguments": {"max-bandwidth": 10000000000, "downtime-limit": 100000}}
{"execute": "migrate", "arguments": {"uri": %s}}
`, uri)
	for replies := json.NewDecoder(monitor); err == nil; {
		var reply struct {
			Error *struct{ Desc string }
			Data  struct{ Status string }
		}
		err = replies.Decode(&reply)
		switch {
		case reply.Error != nil:
			return fmt.Errorf("save the guest: %s", reply.Error.Desc)
		case reply.Data.Status == "failed":
			return fmt.Errorf("cannot save the guest in %s", path)
		case reply.Data.Status == "completed":
			return nil
		}
	}
	return err
}

func shellQuote(word string) string {
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
