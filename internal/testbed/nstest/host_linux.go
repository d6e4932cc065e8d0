package nstest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

// A Host is a network namespace with its loopback up. Its programs also have
// their own host name, /sys and /run.
type Host struct {
	testproc.Launcher
	Name string

	lab  *Lab
	ns   netns.NsHandle
	jobs chan func() // run on the thread that made the namespaces
	nics int

	inherited bool // the process already runs in the host's namespaces
}

func newHost(t testing.TB, lab *Lab, name string) *Host {
	t.Helper()
	return startHost(t, &Host{Name: name, lab: lab})
}

func startHost(t testing.TB, h *Host) *Host {
	t.Helper()
	testenv.NeedRoot(t)
	h.jobs = make(chan func())
	h.Launcher = func(c testproc.Command) (*testproc.Process, error) { return h.Spawn(c) }
	ready := make(chan error)
	go h.serve(ready)
	if err := <-ready; errors.Is(err, unix.EPERM) {
		testenv.Missing(t, "the right to make namespaces (%v)", err)
	} else if err != nil {
		t.Fatalf("make host %s: %v", h.Name, err)
	}
	t.Cleanup(func() {
		close(h.jobs)
		_ = h.ns.Close()
	})
	// Addresses must be usable as soon as they are added.
	h.Sysctl(t, "net.ipv6.conf.default.accept_dad", "0")
	h.Configure(t, "lo", netlink.LinkSetUp)
	return h
}

// serve owns the host's thread. Programs are forked from it, so they inherit
// its namespaces and are killed when it ends.
func (h *Host) serve(ready chan<- error) {
	runtime.LockOSThread()
	if unix.Gettid() == unix.Getpid() {
		// /proc/self follows the main thread, which never ends. Hold it, so
		// that the next try gets another.
		defer runtime.UnlockOSThread()
		relay := make(chan error)
		go h.serve(relay)
		ready <- <-relay
		return
	}
	err := h.isolate()
	ready <- err
	if err != nil {
		return
	}
	for job := range h.jobs {
		job()
	}
}

func (h *Host) isolate() (err error) {
	if h.inherited {
		h.ns, err = netns.Get()
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWUTS); err != nil {
		return fmt.Errorf("unshare: %w", err)
	}
	// This comes first, or the mounts below would show on the machine.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	if err := unix.Mount("sysfs", "/sys", "sysfs", 0, ""); err != nil {
		return fmt.Errorf("mount /sys: %w", err)
	}
	if err := unix.Mount("tmpfs", "/run", "tmpfs", 0, "mode=755"); err != nil {
		return fmt.Errorf("mount /run: %w", err)
	}
	if err := unix.Sethostname([]byte(h.Name)); err != nil {
		return fmt.Errorf("set host name: %w", err)
	}
	h.ns, err = netns.Get()
	return err
}

// Spawn starts a command that inherits files as descriptors 3 and up. Nothing
// but the end of the host stops it; most tests want Start.
func (h *Host) Spawn(c testproc.Command, files ...*os.File) (*testproc.Process, error) {
	return testproc.Fork(h.Name, c, h.jobs, files...)
}

func (h *Host) enter(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	if err != nil {
		return err
	}
	defer func() { _ = home.Close() }()
	if err := netns.Set(h.ns); err != nil {
		return fmt.Errorf("enter host %s: %w", h.Name, err)
	}
	defer func() {
		if err := netns.Set(home); err != nil {
			panic("nstest: a thread is stranded in host " + h.Name + ": " + err.Error())
		}
	}()
	return f()
}

// Dial connects from the host to a numeric address. Any goroutine may call it.
func (h *Host) Dial(ctx context.Context, network, address string) (c net.Conn, err error) {
	err = h.enter(func() (err error) {
		c, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return c, err
}

// Listen listens on the host until the test ends.
func (h *Host) Listen(t testing.TB, network, address string) (l net.Listener) {
	t.Helper()
	err := h.enter(func() (err error) {
		l, err = net.Listen(network, address)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// Configure calls change on one of the host's links, inside the host.
func (h *Host) Configure(t testing.TB, name string, change func(netlink.Link) error) {
	t.Helper()
	err := h.enter(func() error {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return err
		}
		return change(link)
	})
	if err != nil {
		t.Fatalf("%s: configure %s: %v", h.Name, name, err)
	}
}

// Sysctl sets a network setting, such as "net.ipv4.ip_forward".
func (h *Host) Sysctl(t testing.TB, name, value string) {
	t.Helper()
	if !strings.HasPrefix(name, "net.") {
		t.Fatalf("sysctl %s would change the whole machine", name)
	}
	err := h.enter(func() error {
		return os.WriteFile("/proc/sys/"+strings.ReplaceAll(name, ".", "/"), []byte(value), 0)
	})
	if err != nil {
		t.Fatalf("%s: %v", h.Name, err)
	}
}

// IP runs ip(8) with the given words, as in "route add default via 10.0.0.9".
func (h *Host) IP(t testing.TB, words string) string {
	t.Helper()
	return h.Run(t, append([]string{testenv.NeedTool(t, "ip")}, strings.Fields(words)...)...)
}

// Nft loads nftables commands.
func (h *Host) Nft(t testing.TB, commands string) {
	t.Helper()
	h.Run(t, testenv.NeedTool(t, "nft"), commands)
}

// Firewall replaces the host's rules for arriving packets, each like
// "tcp dport 988 drop". With no rule everything passes again.
func (h *Host) Firewall(t testing.TB, rules ...string) {
	t.Helper()
	h.Nft(t, "add table inet firewall\nflush table inet firewall\n"+
		"table inet firewall { chain input { type filter hook input priority 0;\n"+
		strings.Join(rules, "\n")+"\n}\n}")
}
