package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/kernel"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/targets"
	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/internal/parallel"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// mountShare is the part of the time that Lustre gets. The walk has the rest.
	mountShare = 0.55
	// pingsAtOnce bounds the servers that are being pinged.
	pingsAtOnce = 1024
	// kernelPingsAtOnce takes its place where each ping is a process.
	kernelPingsAtOnce = 256
	// nativePatience bounds the wait for an MGS on an lnetgo node, which seldom has one.
	nativePatience = 5 * time.Second
)

var errNoWay = errors.New("no local NI or route leads there")

// A server is one node, and what came of pinging its NIDs.
type server struct {
	name     string
	nids     []wire.NID
	answered []wire.NID
	native   bool
	err      error // why none answered
	took     time.Duration
	asked    bool             // for its MGS, which only our own node can do
	mgs      ptlrpc.MGSReport // of a failover node
}

func (s *server) answeredOnlyKernel() bool { return s.answered != nil && !s.asked }

func (s *server) ignoredRPC() bool {
	return errors.Is(s.mgs.Err, context.DeadlineExceeded) && !s.mgs.NID.IsValid()
}

// A mountExam asks the failover nodes for their MGS, and pings the servers that it lists.
type mountExam struct {
	*exam
	node     *transport.Node // nil if only the kernel can send
	failover []*server
	routes   []transport.Route // those that the node may add
	adding   sync.Mutex

	active  *server // the failover node whose MGS knows the file system
	servers []*server
}

// examineMount asks Lustre first, so that the walk can then go to the node that matters.
func (e *exam) examineMount() {
	m := &mountExam{exam: e, routes: slices.DeleteFunc(slices.Clone(e.Routes), func(r transport.Route) bool { return e.named(r.Net) })}
	var nets []wire.Net
	for _, node := range e.MGS {
		s := &server{name: node[0].String(), nids: (&targets.List{Targets: node}).NIDs()}
		for _, nid := range s.nids {
			nets = append(nets, nid.Net())
		}
		m.failover = append(m.failover, s)
	}
	var working []config.NI
	for _, p := range e.probes {
		working = append(working, config.NI{Net: p.id.NID.Net(), NID: p.id.NID})
	}
	ctx, cancel := e.share(mountShare)
	defer cancel()
	if len(working) > 0 {
		var err error
		if m.node, err = e.startNode(ctx, nets); err != nil {
			e.find(Failed, diagnose(err, evidence{}))
			return
		}
	}
	if m.ask(ctx); m.node != nil {
		_ = m.node.Close()
	}
	for _, ni := range working {
		_, _ = e.openInterface(ni) // the walk reports one that is missing
	}
	e.Target = lustreAt(m.walkTo())
	e.spared, e.mgsAnswered = m.mayMount(), m.active != nil
	e.walk()
	e.spared = false
	m.report()
}

// mayMount reports whether an MGS knows the file system, or one that could not be asked may.
func (m *mountExam) mayMount() bool {
	return m.active != nil || slices.ContainsFunc(m.failover, (*server).answeredOnlyKernel)
}

// ask lets no silent node hold up another's MGS, nor the pings of the servers.
func (m *mountExam) ask(ctx context.Context) {
	var once sync.Once
	inParallel(m.failover, func(s *server) bool {
		m.ping(ctx, s, func(nid wire.NID, native bool) {
			rpcs := ctx
			if native {
				var cancel context.CancelFunc
				rpcs, cancel = context.WithTimeout(ctx, nativePatience)
				defer cancel()
			}
			s.mgs = ptlrpc.QueryMGS(rpcs, m.node, ptlrpc.MountSource{Nodes: [][]wire.NID{{nid}}, FileSystem: m.FileSystem})[0]
			if s.mgs.Err == nil {
				once.Do(func() { m.active = s; m.pingServers(ctx, s) })
			}
		})
		return true
	})
}

// ping tries every NID of s at once, and calls then for the first that answers our node.
func (m *mountExam) ping(ctx context.Context, s *server, then func(nid wire.NID, native bool)) {
	var mu sync.Mutex
	start := time.Now()
	errs := inParallel(s.nids, func(nid wire.NID) error {
		var answer transport.PingResult
		err, byKernel := errNoWay, m.needsKernel(nid)
		if byKernel {
			_, err = kernel.Ping(ctx, nid)
		} else if m.node != nil && m.findWay(ctx, nid) {
			answer, err = m.node.PingWith(ctx, transport.PingRequest{Target: lustreAt(nid), NoResend: true})
		}
		if err != nil {
			return err
		}
		mu.Lock()
		if s.answered = append(s.answered, nid); len(s.answered) == 1 {
			s.took = time.Since(start)
		}
		ask := then != nil && !byKernel && !s.asked
		if ask {
			s.asked, s.native = true, answer.Native
		}
		mu.Unlock()
		if ask {
			then(nid, answer.Native)
		}
		return nil
	})
	for _, err := range errs {
		if s.answered == nil && (s.err == nil || s.err == errNoWay) {
			s.err, s.took = err, time.Since(start)
		}
	}
}

// findWay reports whether the node can send to nid, once it has any route that it needs.
// Where no NIs are named, this host is taken to be on the networks whose subnets it shares.
func (m *mountExam) findWay(ctx context.Context, nid wire.NID) bool {
	m.adding.Lock()
	defer m.adding.Unlock()
	if nid.Addr().IsLoopback() && !m.Target.NID.Addr().IsLoopback() {
		return false
	}
	if len(rails.Sources(m.node, nid)) > 0 {
		return true
	}
	join := func(hop wire.NID) {
		addr, err := rails.SourceAddr(hop.Addr())
		if source := wire.NIDFromAddr(hop.Net(), addr); err == nil && len(m.NIs) == 0 && m.driverFor(hop.Net()) != nil && m.mayAssume(source) {
			_ = m.node.AddInterface(ctx, transport.Interface{NID: source, Driver: m.driverFor(hop.Net())})
		}
	}
	routed := false
	for _, r := range m.routes {
		if r.Net == nid.Net() {
			join(r.Gateway)
			routed = m.node.AddRoute(r) == nil || routed
		}
	}
	if !routed && attachments(m.host, func(a attachment) bool { return a.Contains(nid.Addr()) }) != nil {
		join(nid)
	}
	return len(rails.Sources(m.node, nid)) > 0
}

// pingServers pings the node at which each target has registered. An MGS forgets that when
// it restarts, and then any failover node of the target will do.
func (m *mountExam) pingServers(ctx context.Context, mgs *server) {
	registered := map[string][]wire.NID{}
	for _, t := range mgs.mgs.Targets {
		registered[t.Name()] = t.NIDs
	}
	byNIDs := map[string]*server{}
	for _, t := range mgs.mgs.Configured {
		if t.Inactive {
			continue
		}
		nids, known := registered[t.Name()]
		if !known {
			nids = slices.Concat(t.Nodes...)
		}
		nids = slices.DeleteFunc(slices.Clone(nids), func(nid wire.NID) bool { return nid == wire.LoopbackNID() })
		if len(nids) == 0 { // it runs beside the MGS
			nids = mgs.nids
		}
		if s := byNIDs[fmt.Sprint(nids)]; s != nil {
			s.name += " " + t.Name()
		} else {
			s = &server{name: t.Name(), nids: nids}
			byNIDs[fmt.Sprint(nids)], m.servers = s, append(m.servers, s)
		}
	}
	atOnce := pingsAtOnce
	if slices.ContainsFunc(m.servers, func(s *server) bool { return slices.ContainsFunc(s.nids, m.needsKernel) }) {
		atOnce = kernelPingsAtOnce
	}
	parallel.Each(m.servers, atOnce, func(_ int, s *server) {
		if ctx.Err() == nil {
			m.ping(ctx, s, nil)
		}
	})
}

// walkTo returns the NID that says the most: the MGS's, else one that should have led to it.
func (m *mountExam) walkTo() wire.NID {
	if m.active != nil {
		return m.active.mgs.NID
	}
	if i := slices.IndexFunc(m.failover, (*server).answeredOnlyKernel); i >= 0 {
		return m.failover[i].answered[0]
	}
	for _, s := range m.failover {
		if s.answered == nil && s.err != errNoWay {
			return s.nids[max(0, slices.IndexFunc(s.nids, m.leadsTo))]
		}
	}
	if i := slices.IndexFunc(m.failover, func(s *server) bool { return s.answered != nil }); i >= 0 {
		return m.failover[i].answered[0]
	}
	return m.Target.NID
}

// leadsTo reports whether the configuration has a way to nid's network.
func (e *exam) leadsTo(nid wire.NID) bool {
	return len(e.NIs) == 0 && !isRDMA(nid) || e.named(nid.Net()) || slices.ContainsFunc(e.Routes, func(r transport.Route) bool { return r.Net == nid.Net() })
}

func (m *mountExam) report() {
	for _, s := range m.failover {
		m.reportFailover(s)
	}
	mute := slices.IndexFunc(m.failover, func(s *server) bool { return s.ignoredRPC() && m.isRouted(s.answered[0]) })
	switch {
	case m.active != nil:
		m.reportServers()
	case !slices.ContainsFunc(m.failover, func(s *server) bool { return s.answered != nil }): // the walk has said why
		m.findIfPassed(certain(NoMGS, "run `lnet doctor` for each of its NIDs", "no failover node of the MGS answered"))
	case slices.ContainsFunc(m.failover, func(s *server) bool { return errors.Is(s.mgs.Err, ptlrpc.ErrNoFileSystem) }):
		m.find(Failed, certain(NoFileSystem, "check the name; `lctl get_param mgs.MGS.filesystems` on the MGS lists them. Its targets must have been started",
			"the MGS knows no file system %s", m.FileSystem))
	case slices.ContainsFunc(m.failover, (*server).answeredOnlyKernel):
		m.untested("the MGS, the file system " + m.FileSystem + " and its servers, " + needsOwnNID)
		m.record(func(r *Report) { r.OnlyLNet = true })
	case !slices.ContainsFunc(m.failover, func(s *server) bool { return !s.native || !errors.Is(s.mgs.Err, context.DeadlineExceeded) }):
		m.find(Warned, certain(NoMGS, "", "this is an lnetgo node and no Lustre server, so only the way to it was examined"))
		m.untested("the file system " + m.FileSystem)
		m.record(func(r *Report) { r.OnlyLNet = true })
	case mute >= 0:
		nid := m.failover[mute].answered[0]
		m.find(Failed, likely(NoWayBack, fmt.Sprintf("check that `lnetctl route show` on %s has %s, and that `lctl dl` there lists the MGS", nid, m.hopsTo(nid)[0].Net()),
			"%s has no route back to %s, or runs no Lustre: it answers a ping, which needs no such route, but no RPC", nid, m.hopsTo(nid)[0].Net()))
	default:
		m.find(Failed, certain(NoMGS, "check that the MGS is mounted (`lctl dl` there lists it), and that the mount source has each of its failover nodes",
			"LNet answers, but no MGS does"))
	}
}

// findIfPassed keeps a run from passing whose walk succeeded only at a second try.
func (e *exam) findIfPassed(f Finding) {
	failed := false
	e.record(func(r *Report) {
		failed = slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Severity == Failed })
	})
	if !failed {
		e.find(Failed, f)
	}
}

func (m *mountExam) reportFailover(s *server) {
	severity := map[bool]Outcome{true: Warned, false: Failed}[m.mayMount()]
	switch err := s.mgs.Err; {
	case s.answered == nil:
		if m.step("MGS", severity, s.took, "%s: %s", s.name, describeFailure(s.err)); m.mayMount() {
			m.find(Warned, certain(ServerDown, fmt.Sprintf("`lnet doctor %s` says why", s.nids[0]),
				"the failover node %s cannot be reached, so a mount may wait for it, and could not fail over", s.name))
		}
	case s.answeredOnlyKernel():
		m.step("MGS", Skipped, s.took, "%s answers the kernel's ping", s.name)
	case err == nil:
		m.step("MGS", Passed, s.mgs.RoundTrip, "%s runs Lustre %s, and lists %d targets of %s", s.name, s.mgs.Version, len(s.mgs.Configured), m.FileSystem)
	case errors.Is(err, ptlrpc.ErrNoFileSystem):
		m.step("MGS", severity, s.mgs.RoundTrip, "%s runs Lustre %s, and knows no file system %s", s.name, s.mgs.Version, m.FileSystem)
	case errors.Is(err, rpcwire.ENODEV):
		m.step("MGS", Noted, s.took, "%s runs Lustre, but no MGS", s.name)
	case s.ignoredRPC():
		m.step("MGS", Noted, s.took, "%s answers LNet's ping, but no Lustre service does", s.name)
	default:
		m.step("MGS", severity, s.took, "%s: %v", s.name, err)
		m.find(severity, certain(Other, "see its kernel log", "the MGS at %s failed a request: %v", s.name, err))
	}
}

func describeFailure(err error) string {
	if errors.Is(err, context.DeadlineExceeded) {
		return "no answer"
	} else if failed, ok := errors.AsType[*transport.Error](err); ok {
		return failed.Reason()
	}
	return err.Error()
}

func (m *mountExam) reportServers() {
	var slowest time.Duration
	var silent, noWay []string
	answered, untried := 0, 0
	for _, s := range m.servers {
		name := fmt.Sprintf("%s (%.40s)", joinNIDs(s.nids), s.name)
		switch {
		case s.answered != nil:
			answered, slowest = answered+1, max(slowest, s.took)
			if !slices.Contains(m.active.nids, s.answered[0]) && !slices.ContainsFunc(s.answered, func(nid wire.NID) bool { return !m.isRouted(nid) }) {
				m.untested("whether the other servers have a route back")
			}
			continue
		case s.err == nil:
			untried++
			continue
		case errors.Is(s.err, kernel.ErrNoPing):
			m.find(Failed, noKernelPing(s.err))
		case s.err == errNoWay:
			noWay = append(noWay, name)
		default:
			silent = append(silent, name)
		}
		m.step("server", Failed, s.took, "%s: %s", name, describeFailure(s.err))
	}
	m.step("servers", map[bool]Outcome{true: Passed, false: Failed}[answered == len(m.servers)], slowest, "%d of %d answer", answered, len(m.servers))
	if silent != nil {
		m.find(Failed, certain(ServerDown, "`lnet doctor NID` says why for each", "%d of the %d servers of %s do not answer: %s", len(silent), len(m.servers), m.FileSystem, joinSome(silent)))
	}
	if noWay != nil {
		m.find(Failed, certain(NoRoute, "add an NI on one of their networks, or a route to it", "this host has no way to %d of the %d servers of %s: %s", len(noWay), len(m.servers), m.FileSystem, joinSome(noWay)))
	}
	if untried > 0 {
		m.find(Failed, *m.outOfTime())
	}
	m.untested("whether the MDTs and OSTs accept this client")
}
