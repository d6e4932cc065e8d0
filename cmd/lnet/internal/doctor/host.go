package doctor

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/kernel"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/targets"
	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// checkHost looks at this host alone, and opens the local NIs.
func (e *exam) checkHost() {
	e.host = readHost()
	e.checkPrivilege()
	e.checkKernel()
	nis := e.NIs
	usable, rdmaNIDs := e.checkRDMA()
	switch {
	case len(nis) > 0:
	case e.Target.NID.IsValid():
		nis = asNIs(e.sourcesByRouting())
	case len(e.kernel.NIDs) > 0:
		nis = asNIs(e.kernel.NIDs)
	default:
		if nis = asNIs(append(e.tcpNIDs(), rdmaNIDs...)); len(nis) == 0 {
			e.step("interface", Failed, 0, "only the loopback is up and has an address")
			e.find(Failed, Finding{Code: NoInterface, Local: true, Cause: "no network interface is up and has an address", Cure: "see `ip address`"})
		}
	}
	e.checkPort(nis)
	for _, ni := range nis {
		if e.onlyKernelSends(ni.Net) {
			e.checkKernelInterface(ni)
		} else if ni.Net.Type() == wire.TCP || ni.Net.Type() == wire.O2IB && usable {
			e.checkInterface(ni)
		}
	}
	e.checkSourceRouting()
}

func asNIs(nids []wire.NID) (nis []config.NI) {
	for _, nid := range nids {
		if !slices.ContainsFunc(nis, func(ni config.NI) bool { return ni.NID == nid }) {
			nis = append(nis, config.NI{Net: nid.Net(), NID: nid})
		}
	}
	return nis
}

// firstHops returns the target, or the gateways that lead to it.
func (e *exam) firstHops() []wire.NID { return e.hopsTo(e.Target.NID) }

func (e *exam) hopsTo(target wire.NID) (hops []wire.NID) {
	if !target.IsValid() {
		return nil
	}
	if !e.named(target.Net()) {
		for _, r := range e.Routes {
			if r.Net == target.Net() && !slices.Contains(hops, r.Gateway) {
				hops = append(hops, r.Gateway)
			}
		}
	}
	if hops == nil {
		return []wire.NID{target}
	}
	return hops
}

func (e *exam) isRouted(nid wire.NID) bool { return !slices.Contains(e.hopsTo(nid), nid) }

func (e *exam) named(net wire.Net) bool {
	return slices.ContainsFunc(e.NIs, func(ni config.NI) bool { return ni.Net == net })
}

// needs reports whether the way to the target starts on net.
func (e *exam) needs(net wire.Net) bool {
	return slices.ContainsFunc(e.firstHops(), func(hop wire.NID) bool { return hop.Net() == net })
}

// sourcesByRouting leaves a hop without an IP route for the route stage to report.
func (e *exam) sourcesByRouting() (nids []wire.NID) {
	hops := e.firstHops()
	for _, nid := range (&targets.List{Targets: slices.Concat(e.MGS...)}).NIDs() {
		hops = append(hops, e.hopsTo(nid)...)
	}
	for _, hop := range hops {
		if addr, err := rails.SourceAddr(hop.Addr()); err == nil {
			nids = append(nids, wire.NIDFromAddr(hop.Net(), addr))
		}
	}
	return nids
}

// tcpNIDs returns one NID for each interface that has a carrier.
func (e *exam) tcpNIDs() (nids []wire.NID) {
	for _, i := range e.host {
		if at := slices.IndexFunc(i.Addrs, func(a hostnet.Addr) bool { return a.Addr().IsGlobalUnicast() }); i.Up && at >= 0 {
			nids = append(nids, wire.NIDFromAddr(wire.MakeNet(wire.TCP, 0), i.Addrs[at].Addr()))
		}
	}
	return nids
}

// checkPrivilege binds a UDP port, which follows TCP's rule and is in nobody's way.
func (e *exam) checkPrivilege() {
	start := time.Now()
	conn, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: highestPrivilegedPort})
	if err == nil {
		_ = conn.Close()
	}
	if e.privileged = !errors.Is(err, os.ErrPermission); e.privileged {
		e.step("privilege", Passed, time.Since(start), "may use source ports below 1024")
	} else {
		e.step("privilege", Noted, time.Since(start), "no CAP_NET_BIND_SERVICE, which a peer with accept=secure needs")
	}
}

const highestPrivilegedPort = 1023

func (e *exam) driverFor(net wire.Net) lnd.Driver {
	return config.Drivers{TCP: e.tcp, RDMA: e.rdma}.For(net)
}

// checkInterface opens an NI, and keeps it if it works.
func (e *exam) checkInterface(ni config.NI) {
	start := time.Now()
	p, trouble := e.openInterface(ni)
	if trouble != nil {
		if trouble.Code == SourcePort && ni.Net.Type() == wire.O2IB {
			trouble.Code = Other // the privilege that is missing is that of AF_XDP
		}
		severity := Warned
		switch {
		case e.needs(ni.Net) && !e.hasSpareFor(ni):
			severity = Failed
		case trouble.Code == NIDOwned:
			severity = Noted
		case len(e.NIs) > 0 && !e.kernelRuns(): // it could not start
			severity = Failed
		}
		if trouble.Code == NIDOwned && severity == Noted {
			trouble.Cure = ""
		} else if trouble.Code == NIDOwned && e.Kernel != nil && e.Kernel.State == kernel.Unreadable {
			trouble.Cure = "run doctor as root, so that the kernel pings for it, or " + trouble.Cure
		}
		e.step("interface", severity, time.Since(start), "%s", trouble.Cause)
		e.find(severity, *trouble)
		return
	}
	text := fmt.Sprintf("%s on %s, MTU %d", ni.NID, p.device, e.mtuOf(p.device))
	if p.inSoftware() {
		defer e.checkSoftware(p)
	}
	if !p.ni.Info().Shared || e.portTaken {
		e.step("interface", Passed, time.Since(start), "%s", text)
		return
	}
	owner := "another LNet on this host"
	if e.kernel.Port == e.tcp.Port {
		owner = "kernel LNet"
	}
	e.step("interface", Noted, time.Since(start), "%s; %s owns it, so we use the PID %s", text, owner, e.pid)
	e.find(Noted, certain(NIDOwned, "",
		"%s already owns %s; ping, doctor and bench work beside it", owner, ni.NID))
}

// openInterface adds a probe, or says why it cannot.
func (e *exam) openInterface(ni config.NI) (*probe, *Finding) {
	if !ni.NID.IsValid() {
		return nil, e.whyNoAddress(ni)
	}
	p, err := e.openProbe(e.driverFor(ni.Net), ni.NID)
	if err != nil {
		f := diagnose(err, evidence{})
		return nil, &f
	}
	if p.ni.Info().Down {
		e.retire(p)
		f := linkDown(p.device, ni.NID)
		if isRDMA(ni.NID) {
			f = portDown(fmt.Sprintf("the RDMA port of %s (%s)", ni.NID, p.device), "down")
		}
		return nil, &f
	}
	e.probes = append(e.probes, p)
	return p, nil
}

func linkDown(device string, nid wire.NID) Finding {
	f := certain(LinkDown, fmt.Sprintf("check its cable and switch port, and `ip link show %s`", device), "%s, the link of %s, is down", device, nid)
	f.Local = true
	return f
}

// linkOf returns the interface that has the NID's address.
func (e *exam) linkOf(nid wire.NID) (link hostnet.Interface, found bool) {
	for _, link := range e.host {
		if slices.ContainsFunc(link.Addrs, func(a hostnet.Addr) bool { return a.Addr() == nid.Addr() }) {
			return link, true
		}
	}
	return link, false
}

// hasSpareFor reports whether a running kernel has another NI with a link on that network.
func (e *exam) hasSpareFor(ni config.NI) bool {
	return e.kernelRuns() && slices.ContainsFunc(e.NIs, func(other config.NI) bool {
		link, _ := e.linkOf(other.NID)
		return other.Net == ni.Net && other.NID != ni.NID && link.Up
	})
}

func (e *exam) whyNoAddress(ni config.NI) *Finding {
	device, _, _ := strings.Cut(ni.Interface, ":")
	state, cure := "is up but has no address", "start LNet after the interface is configured; see `ip address show "+device+"`"
	switch link, exists := e.host.Named(device); {
	case !exists:
		state, cure = "does not exist", "check its name and its driver; `lnet devices` lists this host's interfaces"
	case !link.Enabled:
		state, cure = "is down", "run `ip link set "+device+" up`, before LNet starts"
	case device == ni.Interface && slices.ContainsFunc(link.Addrs, func(a hostnet.Addr) bool { return a.Addr().IsGlobalUnicast() }):
		state = "is up but has no address that " + ni.Net.String() + " can use"
	}
	return &Finding{Code: NoInterface, Local: true, Cure: cure, Cause: fmt.Sprintf("%s(%s): %[2]s %s", ni.Net, ni.Interface, state)}
}

func (e *exam) mtuOf(device string) int {
	link, _ := e.host.Named(device)
	return link.MTU
}

// checkSourceRouting looks at interfaces that share a subnet. Where the user has
// named none, any of them may be an NI.
func (e *exam) checkSourceRouting() {
	seen := map[netip.Addr]bool{}
	for _, p := range e.probes {
		own, mates := subnetMates(e.host, p.id.NID.Addr())
		stranger, ok := strangerIn(e.host, own)
		if len(mates) == 0 || !ok {
			continue
		}
		suspects := []attachment{own}
		if len(e.NIs) == 0 {
			suspects = append(suspects, mates...)
		}
		for _, a := range suspects {
			if seen[a.Addr()] {
				continue
			}
			seen[a.Addr()] = true
			start := time.Now()
			if f := findDetour(e.host, wire.NIDFromAddr(p.id.NID.Net(), a.Addr()), stranger); f != nil && f.Code == SharedSubnet {
				e.step("subnet", Warned, time.Since(start), "%s shares %s, and %s does not send by it", a.device, a.Masked(), a.Addr())
				e.find(Warned, *f)
			} else if f == nil {
				e.step("subnet", Passed, time.Since(start), "%s shares %s, and %s sends by it", a.device, a.Masked(), a.Addr())
			}
		}
	}
}
