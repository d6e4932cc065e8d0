//go:build linux && (amd64 || arm64)

package rdma

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/mlx5/mlx5test"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// onAdapters returns a rig of model mlx5 adapters, and the host of nidA.
func onAdapters(t *testing.T, o mlx5test.Options) (*rig, *mlx5test.Host) {
	hosts := newModelAdapters(t, o)
	return &rig{TB: t, openStack: hosts.open, modelled: true}, hosts[nidA.Addr()]
}

func TestEachDialHasAnotherSourcePort(t *testing.T) {
	r, _ := onAdapters(t, mlx5test.Options{})
	const count = 8
	a, b, ports := r.openWith(&Driver{ConnsPerPeer: count}, nidA), r.script(nidB), map[uint16]bool{}
	a.put(nidB, nil)
	for range count {
		port := b.next().accept(nil).id.RemoteAddr().Port()
		equal(r, "the port is privileged", port >= 512 && port < firstOpenPort, true)
		ports[port] = true
	}
	equal(r, "the number of ports", len(ports), count)
}

func TestFirmwareThatRefusesBinds(t *testing.T) {
	for name, test := range map[string]struct {
		options mlx5test.Options
		windows int
	}{
		"None":          {mlx5test.Options{}, 1},
		"WithAtomicBit": {mlx5test.Options{RefusesAtomicMask: true}, 1},
		"All":           {mlx5test.Options{RefusesBinds: true}, 0},
		"OnInfiniBand":  {mlx5test.Options{RefusesBinds: true, InfiniBand: true, Generation: mlx5test.WriteOnly}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			r, host := onAdapters(t, test.options)
			a := r.open(nidA)
			r.open(nidB).reaches(a, bulk)
			equal(r, "the number of windows", host.Live().Windows, test.windows)
		})
	}
}

func TestRouteErrorsOnInfiniBand(t *testing.T) {
	for errno, advice := range map[syscall.Errno]string{syscall.ETIMEDOUT: "subnet manager runs", syscall.EINVAL: "partition"} {
		r, host := onAdapters(t, mlx5test.Options{InfiniBand: true})
		host.FailRoutes(errno)
		a := r.open(nidA)
		a.put(nidB, nil)
		r.fails(a.sent(), lnd.Unreachable, errno, advice)
	}
}

func TestFirmwareErrors(t *testing.T) {
	r, host := onAdapters(t, mlx5test.Options{Memlock: 8 << 20})
	a := r.open(nidA)
	memory := a.registered(1<<20, true)

	host.FailCommand(abi.CmdDeregMR, syscall.EIO)
	err := a.ni.Deregister(memory)
	r.explains(err, syscall.EIO, "dmesg")
	equal(r, "the device is gone", errors.Is(err, ErrDeviceGone), false)
	host.FailCommand(abi.CmdDeregMR, nil)

	host.FailCommand(abi.CmdRegMR, syscall.ENOMEM)
	err = a.ni.Register(memory, false)
	r.explains(err, syscall.ENOMEM, "dmesg")
	equal(r, "memlock is blamed", errors.Is(err, lnd.ErrMemoryLock), false)
	host.FailCommand(abi.CmdRegMR, nil)

	large, err := a.ni.stack.Alloc(7<<20, verbs.AnyNode)
	r.must(err)
	defer large.Close()
	r.explains(a.ni.Register(large.Bytes(), false), lnd.ErrMemoryLock, "ulimit -l", "--propagate=NONE")

	host.FailCommand(abi.CmdRegMR, syscall.EIO)
	host.FailCommand(abi.CmdQueryDevice, syscall.EIO)
	r.explains(a.ni.Register(memory, false), ErrDeviceGone)
}

func TestLowPortNamesTheCapability(t *testing.T) {
	r, _ := onAdapters(t, mlx5test.Options{Unprivileged: true})
	_, err := r.tryOpen(new(Driver), lnd.Config{NID: nidA, Listen: true})
	r.explains(err, lnd.ErrPrivilege, "CAP_NET_BIND_SERVICE", "rootless container")
}

func TestRegisteredBytesAreWhatIsPinned(t *testing.T) {
	t.Run("Rings", func(t *testing.T) {
		r, host := onAdapters(t, mlx5test.Options{})
		a := r.open(nidA)
		a.reaches(r.open(nidB), 1)
		equal(r, "registered_bytes", a.counter("registered_bytes"), int(host.Live().Pinned))
	})
	subtest(t, "LargePages", func(r *rig) {
		r.host(nidA).SetPageSize(64 << 10)
		a := r.open(nidA)
		a.reaches(r.open(nidB), 1)
		equal(r, "registered_bytes", a.counter("registered_bytes"), interfaceCost+192<<10)
	})
}

func TestCheckRefusesAnotherAdaptersAddress(t *testing.T) {
	_, host := onAdapters(t, mlx5test.Options{})
	for name, fails := range map[string]bool{"mlx5_0": false, "mlx5_1": true} {
		result := CheckResult{Device: Device{Name: name}, Port: 1, Addr: netip.MustParseAddr("10.0.0.1")}
		if err := result.checkAddress(host.Stack()); (err != nil) != fails {
			t.Errorf("checking %s gave %v", name, err)
		}
	}
}
