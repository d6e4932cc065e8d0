// Package doctor finds out why an LNet peer cannot be reached. [Run] checks this
// host, walks the stages of reaching the peer, and names causes and cures.
// [Explain] gives the same diagnosis of one error, and sends nothing.
//
// The walk talks to the backends directly, since a transport.Node would push its NIDs
// to the peer, resend, and go on probing what has failed. The stages that need a node
// start one with discovery and resends off. So a peer learns nothing that could make
// it dial back.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/kernel"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/targets"
	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/parallel"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Options say what to examine.
type Options struct {
	// Target is the peer. If it is zero, only this host is checked.
	Target wire.ProcessID
	// MGS and FileSystem are those of a mount source, or empty. Target is then any of its NIDs.
	MGS        [][]targets.Target
	FileSystem string
	// Origin says whose configuration the NIs and routes are. Kernel is set if it is the kernel's.
	Origin string
	Kernel *kernel.LNet
	// Unread says why a file that the kernel would read was left out.
	Unread error
	// NIs are the local interfaces. With none, IP routing chooses.
	NIs    []config.NI
	Routes []transport.Route
	// Drivers supplies the ports and tunables. Neither may be nil.
	Drivers config.Drivers
	// NetNumbers are tried, in order, on a peer that turns its own NID down.
	NetNumbers []uint16
	// Timeout bounds the whole run.
	Timeout time.Duration
	Logger  *slog.Logger
	// OnStep, if set, is told of each step as it ends.
	OnStep func(Step)
}

// Outcome is how a step ended, or how grave a finding is.
type Outcome uint8

// The outcomes, from the mildest.
const (
	Skipped Outcome = iota
	Passed
	Noted  // worth knowing, and no fault
	Warned // traffic passes, but something is amiss
	Failed
)

func (o Outcome) String() string { return [...]string{"skip", "ok", "note", "warn", "fail"}[o] }

// A Step is one check, and what it saw.
type Step struct {
	Stage   string
	Outcome Outcome
	Took    time.Duration
	Detail  string
}

// A Report is the result of a run. Its findings come gravest first.
type Report struct {
	Steps    []Step
	Findings []Finding
	// Untested names what could be amiss although every step passed.
	Untested []string
	// OnlyLNet reports that the file system of a mount source could not be asked for.
	OnlyLNet bool
}

// Failure returns the first finding that is a fault, if there is one.
func (r *Report) Failure() (Finding, bool) {
	if len(r.Findings) == 0 || r.Findings[0].Severity != Failed {
		return Finding{}, false
	}
	return r.Findings[0], true
}

// add keeps a finding once, at the gravest that it was found.
func (r *Report) add(f Finding) {
	same := func(old Finding) bool { return old.Cause == f.Cause || old.Code == LowMemlock && f.Code == LowMemlock }
	if i := slices.IndexFunc(r.Findings, same); i < 0 {
		r.Findings = append(r.Findings, f)
	} else if r.Findings[i].Severity < f.Severity {
		r.Findings[i] = f
	}
}

// exam is one run.
type exam struct {
	Options
	ctx      context.Context
	deadline time.Time // of the work; the rest of the time is for closing

	tcp  *tcp.Driver
	rdma *rdma.Driver
	pid  wire.PID

	host        hostnet.List
	kernel      hostnet.KernelLNet
	privileged  bool
	hostAtFault bool // a local NI that is wanted does not work
	portTaken   bool // by something that is not LNet
	mgsAnswered bool // the target has answered an RPC
	// spared reports that the MGS has answered, so that a mount gets past a dead rail or gateway.
	spared  bool
	probes  []*probe // the local NIs that work
	closing sync.WaitGroup

	mu       sync.Mutex
	report   Report
	finished bool // the report takes nothing more
}

const (
	// closeAllowance is the most of the timeout that is kept for saying goodbye.
	closeAllowance = 300 * time.Millisecond
	// leastWait is the shortest time in which silence means anything.
	leastWait = 100 * time.Millisecond
)

// Run examines this host and the target.
func Run(ctx context.Context, o Options) *Report {
	ctx, cancel := context.WithTimeout(ctx, o.Timeout)
	defer cancel()
	r := o.Drivers.RDMA
	e := &exam{
		Options: o, ctx: ctx, deadline: time.Now().Add(o.Timeout - min(o.Timeout/10, closeAllowance)),
		rdma: &rdma.Driver{Verbs: r.Verbs, Port: cmp.Or(r.Port, rdma.DefaultPort), QueueDepth: r.QueueDepth, TOS: r.TOS},
		pid:  transport.NewUserPID(),
	}
	e.tcp = e.tcpDriver(cmp.Or(o.Drivers.TCP.Port, tcp.DefaultPort))
	e.tcp.BulkPort = o.Drivers.TCP.BulkPort
	// A system call on a wedged adapter can outlast any context.
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		e.examine()
		if ctx.Err() == nil {
			e.finish(nil)
		}
		e.closeProbes()
	}()
	select {
	case <-closed:
	case <-ctx.Done():
	}
	if !e.interrupted() {
		return e.finish(e.outOfTime())
	}
	select {
	case <-closed:
	case <-time.After(closeAllowance):
	}
	return e.finish(&Finding{Code: Unfinished, Severity: Failed, Cause: "the run was interrupted"})
}

func (e *exam) examine() {
	if !e.checkOrigin() {
		return
	}
	all := (&targets.List{Targets: slices.Concat(e.MGS...)}).NIDs()
	if i := slices.IndexFunc(all, e.leadsTo); i >= 0 {
		e.Target = lustreAt(all[i])
	}
	switch e.checkHost(); {
	case e.FileSystem != "" && (len(e.probes) > 0 || slices.ContainsFunc(all, e.needsKernel)):
		e.examineMount()
	case e.Target.NID.IsValid():
		e.walk()
	}
}

// finish closes the report, unless it is closed, with any reason why it is incomplete.
func (e *exam) finish(why *Finding) *Report {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.finished {
		if e.finished = true; why != nil {
			e.report.add(*why)
		}
		slices.SortStableFunc(e.report.Findings, func(a, b Finding) int { return cmp.Compare(b.Severity, a.Severity) })
	}
	return &e.report
}

func (e *exam) outOfTime() *Finding {
	return &Finding{Code: Unfinished, Severity: Failed, Cause: fmt.Sprintf("%v was too short for every stage", e.Timeout), Cure: "raise --timeout"}
}

func (e *exam) tcpDriver(port int) *tcp.Driver {
	return &tcp.Driver{Port: port, TOS: e.Drivers.TCP.TOS, Checksum: e.Drivers.TCP.Checksum, ConnsPerPeer: 1}
}

func (e *exam) interrupted() bool { return e.ctx.Err() == context.Canceled }

// record changes the report while it is open. What an interruption cut short
// proves nothing.
func (e *exam) record(change func(*Report)) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.finished && !e.interrupted() {
		change(&e.report)
	}
}

func (e *exam) step(stage string, outcome Outcome, took time.Duration, format string, args ...any) {
	s := Step{stage, outcome, took, escape.Line(fmt.Sprintf(format, args...))}
	e.record(func(r *Report) {
		if r.Steps = append(r.Steps, s); e.OnStep != nil {
			e.OnStep(s)
		}
	})
}

func (e *exam) find(severity Outcome, f Finding) {
	if e.spared && severity == Failed && slices.Contains([]Code{DeadRail, GatewayDown, NotForwarding, BadNIDList}, f.Code) {
		severity = Warned
	}
	f.Severity, f.Cause, f.Cure = severity, escape.Line(f.Cause), escape.Line(f.Cure)
	e.hostAtFault = e.hostAtFault || f.Local && severity == Failed
	e.record(func(r *Report) { r.add(f) })
}

func (e *exam) untested(what string) {
	e.record(func(r *Report) {
		if !slices.Contains(r.Untested, what) {
			r.Untested = append(r.Untested, what)
		}
	})
}

// share returns a context with a part of the time that is left, so that one
// silence leaves time for the checks behind it.
func (e *exam) share(part float64) (context.Context, context.CancelFunc) {
	return context.WithTimeout(e.ctx, time.Duration(part*float64(time.Until(e.deadline))))
}

// hasTime reports whether a stage can still be judged, and otherwise says so.
func (e *exam) hasTime(stage string) bool {
	if time.Until(e.deadline) > leastWait {
		return !e.interrupted()
	}
	e.step(stage, Skipped, 0, "no time is left")
	e.find(Failed, *e.outOfTime())
	return false
}

func (e *exam) closeProbes() {
	for _, p := range e.probes {
		e.retire(p)
	}
	e.probes = nil
	e.closing.Wait()
}

func (e *exam) retire(p *probe) { e.closing.Go(func() { _ = p.ni.Close() }) }

// inParallel calls do for each item at once, so that they share one wait.
func inParallel[T, R any](items []T, do func(T) R) []R {
	results := make([]R, len(items))
	parallel.Each(items, len(items), func(i int, item T) { results[i] = do(item) })
	return results
}
