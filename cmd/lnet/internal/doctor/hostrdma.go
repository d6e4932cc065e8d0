package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/wire"
)

// ampleMemlock leaves room for some dozens of large transfers at once.
const ampleMemlock = 64 << 20

// checkRDMA reports on the devices unless only TCP or the kernel will send. It returns
// whether an o2ib NI is worth trying, and the NIDs of the active ports.
func (e *exam) checkRDMA() (usable bool, nids []wire.NID) {
	wanted := slices.ContainsFunc(e.firstHops(), isRDMA) ||
		slices.ContainsFunc(e.NIs, func(ni config.NI) bool { return ni.Net.Type() == wire.O2IB })
	if e.kernelRuns() || !wanted && (e.Target.NID.IsValid() || len(e.NIs) > 0) {
		return false, nil
	}
	start := time.Now()
	devices, err := rdma.Devices()
	took := time.Since(start)
	if wanted && err == nil && e.needsNoDevice(devices) {
		return true, nil
	}
	trouble := Finding{
		Code: NoRDMADevice, Local: true, Cause: "this host has no RDMA device",
		Cure: "load the adapter's driver (mlx5_ib), make a Soft-RoCE device with `rdma link add rxe0 type rxe netdev INTERFACE`, or use a tcp NID",
	}
	if len(devices) == 0 {
		outcome := Skipped
		if wanted {
			outcome = Failed
			e.find(Failed, trouble)
		}
		e.step("RDMA", outcome, took, "%v", cmp.Or[any](err, "no device"))
		return false, nil
	}
	for _, d := range devices {
		if d.Unsupported != nil {
			e.step("RDMA", Noted, took, "%v", d.Unsupported)
			trouble.Cause, trouble.Cure = fmt.Sprintf("%s has the driver %s, which lnet cannot use", d.Name, d.Driver), "use an mlx5 or rxe device, or a tcp NID"
			continue
		}
		for _, p := range d.Ports {
			name := fmt.Sprintf("%s port %d", d.Name, p.Number)
			if !p.Active() {
				e.step("RDMA", Noted, took, "%s is %s", name, p.State) // a spare port is no fault
				trouble = portDown(name, p.State)
				continue
			}
			usable = true
			e.step("RDMA", Passed, took, "%s is active, %s, MTU %d", name, p.LinkLayer, p.MTU)
			if len(p.Addrs) > 0 {
				nids = append(nids, wire.NIDFromAddr(wire.MakeNet(wire.O2IB, 0), p.Addrs[0]))
			}
		}
	}
	switch {
	case usable:
		e.checkMemlock()
	case wanted:
		e.step("RDMA", Failed, 0, "no port is usable")
		e.find(Failed, trouble)
	default:
		e.find(Warned, trouble)
	}
	return usable, nids
}

// mayAssume reports whether this host can be taken to have an NI that nobody has named.
// A kernel has no RoCE in software, so that counts only if the target is on o2ib.
func (e *exam) mayAssume(nid wire.NID) bool {
	if !isRDMA(nid) || slices.ContainsFunc(e.firstHops(), isRDMA) {
		return true
	}
	devices, _ := rdma.Devices() // A failure is as good as none.
	for _, d := range devices {
		for _, p := range d.Ports {
			if slices.Contains(p.Addrs, nid.Addr()) {
				return true
			}
		}
	}
	return false
}

func portDown(port, state string) Finding {
	f := Finding{Code: PortDown, Local: true, Cause: port + " is " + state, Cure: "check its cable, its switch port and `ip link`"}
	if state != "down" {
		f.Cause, f.Cure = port+" has a link, but no subnet manager has made it active", "start a subnet manager (opensm) on the fabric"
	}
	return f
}

func (e *exam) checkMemlock() {
	start := time.Now()
	limit, limited := rdma.MemlockLimit()
	switch size := units.Bytes(int64(limit)); {
	case !limited:
		e.step("memlock", Passed, time.Since(start), "unlimited")
	case limit >= ampleMemlock:
		e.step("memlock", Passed, time.Since(start), "%s", size)
	default:
		e.step("memlock", Warned, time.Since(start), "%s", size)
		e.find(Warned, certain(LowMemlock, "raise it with `ulimit -l unlimited`, memlock in /etc/security/limits.conf, LimitMEMLOCK=infinity or, under Slurm, srun --propagate=NONE",
			"only %s of memory may be locked, which leaves RDMA room for few connections and transfers", size))
	}
}
