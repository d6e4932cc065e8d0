package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A Code names a kind of finding, for scripts. docs/doctor.md lists them.
type Code string

// The codes.
const (
	NoInterface      Code = "no-interface"
	LinkDown         Code = "link-down"
	NIDOwned         Code = "nid-owned"
	SharedSubnet     Code = "shared-subnet"
	WrongInterface   Code = "wrong-interface"
	NoRDMADevice     Code = "no-rdma-device"
	PortDown         Code = "port-down"
	SmallBuffer      Code = "small-buffer"
	NoRoCE           Code = "no-roce"
	LowMemlock       Code = "low-memlock"
	NoRoute          Code = "no-route"
	HostDown         Code = "host-down"
	NothingListening Code = "nothing-listening"
	FirewallDrops    Code = "firewall-drops"
	FirewallRejects  Code = "firewall-rejects"
	OtherPort        Code = "other-port"
	NotLNet          Code = "not-lnet"
	WrongNet         Code = "wrong-net"
	SourcePort       Code = "source-port"
	NAT              Code = "nat"
	QueueDepth       Code = "queue-depth"
	NoAnswer         Code = "no-answer"
	BadNIDList       Code = "bad-nid-list"
	NoDialBack       Code = "no-dial-back"
	DeadRail         Code = "dead-rail"
	MTUMismatch      Code = "mtu-mismatch"
	GatewayDown      Code = "gateway-down"
	NotForwarding    Code = "not-forwarding"
	NoWayBack        Code = "no-way-back"
	AsymmetricRoute  Code = "asymmetric-route"
	BadConfig        Code = "bad-config"
	PortTaken        Code = "port-taken"
	SourcePortFilter Code = "source-port-filter"
	Lossy            Code = "lossy"
	RouteDown        Code = "route-down"
	Unhealthy        Code = "unhealthy"
	Unreachable      Code = "unreachable"
	NoMGS            Code = "no-mgs"
	NoFileSystem     Code = "no-file-system"
	ServerDown       Code = "server-down"
	Unfinished       Code = "unfinished"
	Other            Code = "other"
)

// A Finding is a cause and its cure.
type Finding struct {
	Code     Code
	Severity Outcome
	// Likely marks a guess: the evidence allows other causes too.
	Likely      bool
	Cause, Cure string
	// Local reports that this host lacks a privilege, an interface or a device.
	Local bool
}

// Hedged returns the cause, with "likely" before a guess.
func (f *Finding) Hedged() string {
	if f.Likely {
		return "likely " + f.Cause
	}
	return f.Cause
}

func certain(code Code, cure, format string, args ...any) Finding {
	return Finding{Code: code, Cause: fmt.Sprintf(format, args...), Cure: cure}
}

func likely(code Code, cure, format string, args ...any) Finding {
	f := certain(code, cure, format, args...)
	f.Likely = true
	return f
}

// evidence is what this host knows beside an error. Its zero values mean unknown.
type evidence struct {
	rdma      bool
	port      int
	neighbour neighbourState // of the peer, if it is on a local link
	icmp      bool
	detour    *Finding // our packets leave by another interface than the NID's
}

func (v *evidence) portName() string {
	switch {
	case v.rdma:
		return fmt.Sprintf("rdma_cm port %d", cmp.Or(v.port, rdma.DefaultPort))
	case v.port == 0:
		return "the acceptor port"
	}
	return fmt.Sprintf("TCP port %d", v.port)
}

// split returns an error's stage, what happened, and the backend's own advice.
func split(err error) (stage lnd.Stage, what, cure string) {
	if staged, ok := errors.AsType[*lnd.Error](err); ok {
		return staged.Stage, staged.Err.Error(), staged.Cure
	}
	if failed, ok := errors.AsType[*transport.Error](err); ok {
		return failed.Stage, failed.Err.Error(), ""
	}
	return "", err.Error(), ""
}

func isSilence(err error) bool {
	return errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, transport.ErrTimeout) || errors.Is(err, syscall.ETIMEDOUT)
}

// turnedDown reports a refusal of the kind that a peer gives for a NID it lacks.
func turnedDown(err error) bool {
	if errors.Is(err, lnd.ErrPrivilege) || errors.Is(err, lnd.ErrLimit) {
		return false
	}
	reject, ok := errors.AsType[*rdma.RejectError](err)
	return ok && reject.Reason == "FATAL" || errors.Is(err, tcp.ErrHungUp)
}

// selfEvident lists the errors whose own words are the diagnosis.
var selfEvident = []struct {
	err   error
	code  Code
	local bool
}{
	{lnd.ErrInUse, NIDOwned, true},
	{lnd.ErrMemoryLock, LowMemlock, true},
	{rdma.ErrNoDevice, NoRDMADevice, true},
	{rdma.ErrUnsupportedDriver, NoRDMADevice, true},
	{errors.ErrUnsupported, NoRDMADevice, true},
	{lnd.ErrNoInterface, NoInterface, true},
	{rdma.ErrPortDown, PortDown, true},
	{lnd.ErrPrivilege, SourcePort, true},
	{rails.ErrNoIPRoute, NoRoute, false},
	{syscall.ENETUNREACH, NoRoute, false},
}

// diagnose names the cause of a failed ping or Open.
func diagnose(err error, v evidence) Finding {
	stage, what, cure := split(err)
	reject, rejected := errors.AsType[*rdma.RejectError](err)
	switch {
	case errors.Is(err, tcp.ErrHungUp) && errors.Is(err, lnd.ErrPrivilege):
		f := likely(SourcePort, cure, "the peer is accept=secure, and our source port is above 1023")
		f.Local = true
		return f
	case turnedDown(err) && rejected && reject.Unprivileged:
		return likely(WrongNet, "compare with `lnetctl net show` there, or grant CAP_NET_BIND_SERVICE",
			"the peer has another network number, or requires a source port below 1024")
	case turnedDown(err):
		return likely(WrongNet, "compare with `lnetctl net show` there", "the peer has no such NID, and is on another network number")
	case errors.Is(err, tcp.ErrWrongSource):
		return certain(NAT, natCure+", or give its `lnet serve` --allow-nat", "the peer sees us at another address than our NID's: NAT is on the path")
	case errors.Is(err, tcp.ErrNotLNet), rejected && reject.Reason == "":
		return certain(NotLNet, notLNetCure, "what listens on %s there is not LNet", v.portName())
	case rejected && reject.Reason == "MSG_QUEUE_SIZE":
		return certain(QueueDepth, cure, "the peer rejects our queue depth")
	case errors.Is(err, rdma.ErrNoListener):
		return certain(NothingListening, "check there that ko2iblnd is loaded, that `lnetctl net show` lists the NID, and its service option",
			"RDMA reaches the host, but nothing listens on %s", v.portName())
	}
	if f, ok := diagnoseSoftware(err); ok {
		return f
	}
	for _, known := range selfEvident {
		if errors.Is(err, known.err) {
			return Finding{Code: known.code, Cause: what, Cure: cure, Local: known.local}
		}
	}
	if f, ok := diagnoseNetwork(err, stage, &v); ok {
		return f
	}
	return Finding{Code: Other, Cause: what, Cure: cure}
}

const (
	natCure     = "route between the hosts without NAT"
	notLNetCure = "check the address and --port; `ss -ltnp` there names the listener"
)

var hostDown = likely(HostDown, "check the address, that the host is up, and its cable and VLAN",
	"the host is down or not on this link: nothing answers for its address")

// diagnoseNetwork is for the errors that IP gives, and for silence.
func diagnoseNetwork(err error, stage lnd.Stage, v *evidence) (Finding, bool) {
	port, silent := v.portName(), isSilence(err)
	open := fmt.Sprintf("allow %s in both directions, on both hosts and between them", port)
	// An IPv6 "administratively prohibited" reads as EACCES.
	unreachable := errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.EHOSTDOWN) || errors.Is(err, syscall.EACCES)
	switch {
	case errors.Is(err, syscall.ECONNREFUSED) && v.icmp, unreachable && v.neighbour == neighbourAnswers:
		return likely(FirewallRejects, open, "a firewall rejects %s: the refusal came by ICMP, and not from TCP", port), true
	case errors.Is(err, syscall.ECONNREFUSED):
		return likely(NothingListening, "check there that `lnetctl net show` lists the NID, its acceptor port (managed services use 6988), and that no firewall rejects it",
			"LNet is not running there: nothing listens on %s", port), true
	case !silent && !unreachable:
		return Finding{}, false
	case stage == lnd.StageHandshake:
		return likely(NotLNet, notLNetCure, "what listens on %s there is not LNet, or its LNet hangs", port), true
	case stage != lnd.StageRoute && stage != lnd.StageConnect:
		return likely(NoAnswer, "see its kernel log and `lnetctl fault drop show`; behind a router, check its route back",
			"the peer is overloaded, or the ping or its answer is dropped"), true
	case v.detour != nil:
		f := *v.detour
		f.Likely = true
		return f, true
	case v.neighbour == neighbourSilent, v.rdma && stage == lnd.StageRoute:
		return hostDown, true
	case unreachable:
		return likely(HostDown, "check that the host is up, and "+open, "the host is down, or a firewall rejects %s", port), true
	case v.rdma:
		return likely(FirewallDrops, "check `rdma link` there and, for RoCE, allow UDP port 4791",
			"the host has no RDMA device on that address, or a firewall drops RoCE"), true
	case v.neighbour == neighbourAnswers:
		return likely(FirewallDrops, open, "a firewall drops %s: the host is there on the link, but does not answer", port), true
	}
	return likely(FirewallDrops, "check that the host is up, and "+open, "a firewall drops %s, or the host is down", port), true
}

// Explain says in one line at which stage a ping failed, why, and what to do. It
// sends nothing. Given the NID that the ping left from, it also asks this host's
// routing and neighbour tables.
func Explain(err error, source wire.NID) string {
	failed, ok := errors.AsType[*transport.Error](err)
	if !ok {
		return err.Error()
	}
	target := failed.Target.NID
	v := evidence{rdma: isRDMA(target)}
	// The tables say nothing of a refusal, and a sweep can have thousands of those.
	if source.Net() == target.Net() && !errors.Is(err, syscall.ECONNREFUSED) {
		v.gather(readHost(), source, target.Addr())
	}
	stage, what, _ := split(err)
	f := diagnose(err, v)
	switch {
	case turnedDown(err):
		return fmt.Sprintf("%s; `lnet doctor %s` looks for the right number", failed.Reason(), target)
	case !f.Likely && f.Code != NAT, f.Code == SourcePort: // the backend has drawn the same conclusion
		return failed.Reason()
	}
	return fmt.Sprintf("%s: %s; %s; %s", stage, what, f.Hedged(), f.Cure)
}
