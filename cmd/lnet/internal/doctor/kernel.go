package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/kernel"
	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// checkOrigin says whose configuration is judged, and reports whether it can be.
func (e *exam) checkOrigin() bool {
	k := e.Kernel
	switch {
	case k != nil && errors.Is(k.Err, fs.ErrPermission):
		e.step("config", Failed, 0, "%s", e.Origin)
		e.find(Failed, Finding{Code: BadConfig, Local: true, Cause: k.Err.Error(), Cure: "run doctor as root; --no-kernel examines the way without that file"})
		return false
	case k != nil && k.Err != nil:
		e.step("config", Failed, 0, "%s", e.Origin)
		e.find(Failed, certain(BadConfig, "mend it; `lnet config show` checks a file", "%v", k.Err))
		return false
	case k != nil && k.State == kernel.Running && len(e.NIs) == 0:
		e.step("config", Failed, 0, "%s", e.Origin)
		e.find(Failed, certain(NoRoute, "add one with `lnetctl net add`, or run `lnetctl import /etc/lnet.conf`; --no-kernel examines the way without it",
			"kernel LNet has been started with no network, and a mount adds none"))
		return false
	case k != nil && k.Pending != "":
		e.step("config", Warned, 0, "%s", e.Origin)
		cure := "before mounting, run `systemctl start lnet`"
		if k.State != kernel.NotLoaded {
			cure = "before mounting, run `lustre_rmmod` and then, for /etc/lnet.conf, `systemctl start lnet`"
		}
		e.find(Warned, certain(BadConfig, cure, "%s", k.Pending))
	default:
		e.step("config", Passed, 0, "%s", e.Origin)
	}
	if e.Unread != nil {
		e.find(Warned, certain(BadConfig, "if that file concerns LNet, run doctor as root", "a file that modprobe reads was left out: %v", e.Unread))
	}
	if k != nil && k.State == kernel.Unreadable {
		e.untested("what kernel LNet runs with, which takes root, and debugfs or lnetctl")
	}
	return true
}

// kernelRuns reports whether the configuration that is judged is that of a running kernel.
func (e *exam) kernelRuns() bool { return e.Kernel != nil && e.Kernel.State == kernel.Running }

func (e *exam) checkKernel() {
	start := time.Now()
	e.kernel = hostnet.ReadKernelLNet(hostnet.Sysfs)
	text := "not loaded"
	if k := &e.kernel; k.Loaded {
		if text = fmt.Sprintf("loaded, with accept=%s on port %d", k.Accept, k.Port); k.NIDs != nil {
			text += "; it has " + joinNIDs(k.NIDs)
		}
	}
	e.step("kernel LNet", Passed, time.Since(start), "%s", text)
}

// checkKernelView reports what the running kernel thinks of the way to the target. A
// mount goes by that, whatever our own pings find.
func (e *exam) checkKernelView() {
	if !e.kernelRuns() {
		return
	}
	start, target := time.Now(), e.Target.NID
	hops := e.firstHops()
	down := slices.DeleteFunc(slices.Clone(hops), func(hop wire.NID) bool {
		return !slices.ContainsFunc(e.Kernel.DownRoutes, func(r transport.Route) bool { return r.Net == target.Net() && r.Gateway == hop })
	})
	if len(down) > 0 {
		severity := map[bool]Outcome{true: Failed, false: Warned}[len(down) == len(hops)]
		e.step("kernel route", severity, time.Since(start), "to %s is down through %s", target.Net(), joinNIDs(down))
		e.find(severity, certain(RouteDown, "mend the gateway; the kernel uses it again after its next check, by default within a minute",
			"kernel LNet holds its route to %s through %s for down", target.Net(), joinNIDs(down)))
	}
	ctx, cancel := e.share(0.25)
	defer cancel()
	nis, err := kernel.Peer(ctx, target)
	var healths []string
	outcome := Passed
	for _, ni := range nis {
		if healths = append(healths, fmt.Sprintf("%s has health %d", ni.NID, ni.Health)); ni.Health < kernel.MaxHealth {
			outcome = Warned
			e.find(Warned, certain(Unhealthy, "`lnetctl peer show -v 2 --nid "+ni.NID.String()+"` counts the failures; health returns as pings succeed",
				"kernel LNet has lately failed to reach %s: its health is %d of %d", ni.NID, ni.Health, kernel.MaxHealth))
		}
	}
	switch {
	case err != nil:
		e.step("kernel peer", Skipped, time.Since(start), "lnetctl: %v", err)
		e.untested("the health that kernel LNet gives the peer")
	case nis == nil:
		e.step("kernel peer", Passed, time.Since(start), "it has not met %s", target)
	default:
		e.step("kernel peer", outcome, time.Since(start), "%s", joinSome(healths))
	}
}

// routeCure says how to give the configuration that is judged a way to net.
func (e *exam) routeCure(net wire.Net) string {
	if e.Kernel != nil {
		return fmt.Sprintf("check the network number, or run `lnetctl net add --net %s --if INTERFACE` or `lnetctl route add --net %[1]s --gateway GATEWAY`", net)
	}
	return fmt.Sprintf("check the network number, add an NI on %s, or add --route %[1]s=GATEWAY", net)
}

func joinNIDs(nids []wire.NID) string {
	texts := make([]string, len(nids))
	for i, nid := range nids {
		texts[i] = nid.String()
	}
	return joinSome(texts)
}

func joinSome(texts []string) string {
	const most = 8
	if len(texts) > most {
		return strings.Join(texts[:most], ", ") + " and " + strconv.Itoa(len(texts)-most) + " more"
	}
	return strings.Join(texts, ", ")
}
