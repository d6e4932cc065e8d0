// Package doctor finds out why an LNet peer cannot be reached. [Run] checks this
// host, walks the stages of reaching the peer, and names causes and cures.
// [Explain] gives the same diagnosis of one error, and sends nothing.
//
// It talks to the backends directly, with no transport.Node, since a node would
// push its NIDs to the peer, resend, and go on probing what has failed. So a peer
// learns nothing that could make it dial back, and sees each attempt once.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Options say what to examine.
type Options struct {
	// Target is the peer. If it is zero, only this host is checked.
	Target wire.ProcessID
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
}

// Failure returns the first finding that is a fault, if there is one.
func (r *Report) Failure() (Finding, bool) {
	if len(r.Findings) == 0 || r.Findings[0].Severity != Failed {
		return Finding{}, false
	}
	return r.Findings[0], true
}

// exam is one run.
type exam struct {
	Options
	report   Report
	ctx      context.Context
	deadline time.Time // of the work; the rest of the time is for closing

	tcp  *tcp.Driver
	rdma *rdma.Driver
	pid  wire.PID

	host       config.Host
	kernel     kernelLNet
	privileged bool
	probes     []*probe // the local NIs that work
	closing    sync.WaitGroup
}

const (
	// closeAllowance is the most of the timeout that is kept for saying goodbye.
	closeAllowance = 300 * time.Millisecond
	// leastWait is the shortest silence that means anything.
	leastWait = 50 * time.Millisecond
)

// Run examines this host and the target.
func Run(ctx context.Context, o Options) *Report {
	ctx, cancel := context.WithTimeout(ctx, o.Timeout)
	defer cancel()
	r := o.Drivers.RDMA
	e := &exam{
		Options: o, ctx: ctx, deadline: time.Now().Add(o.Timeout - min(o.Timeout/10, closeAllowance)),
		rdma: &rdma.Driver{Port: cmp.Or(r.Port, rdma.DefaultPort), QueueDepth: r.QueueDepth, TOS: r.TOS},
		pid:  transport.NewUserPID(),
	}
	e.tcp = e.tcpDriver(cmp.Or(o.Drivers.TCP.Port, tcp.DefaultPort))
	e.checkHost()
	if o.Target.NID.IsValid() {
		e.walk()
	}
	if e.interrupted() {
		e.report.Findings = append(e.report.Findings, Finding{Code: Unfinished, Severity: Failed, Cause: "the run was interrupted"})
	}
	e.closeProbes()
	slices.SortStableFunc(e.report.Findings, func(a, b Finding) int { return cmp.Compare(b.Severity, a.Severity) })
	return &e.report
}

func (e *exam) tcpDriver(port int) *tcp.Driver {
	return &tcp.Driver{Port: port, TOS: e.Drivers.TCP.TOS, Checksum: e.Drivers.TCP.Checksum, ConnsPerPeer: 1}
}

func (e *exam) interrupted() bool { return e.ctx.Err() == context.Canceled }

// step records a check. What an interruption cut short proves nothing.
func (e *exam) step(stage string, outcome Outcome, took time.Duration, format string, args ...any) {
	if e.interrupted() {
		return
	}
	s := Step{stage, outcome, took, fmt.Sprintf(format, args...)}
	e.report.Steps = append(e.report.Steps, s)
	if e.OnStep != nil {
		e.OnStep(s)
	}
}

// find records a finding once, at the gravest that it was found.
func (e *exam) find(severity Outcome, f Finding) {
	f.Severity = severity
	all := &e.report.Findings
	same := func(old Finding) bool { return old.Cause == f.Cause || old.Code == LowMemlock && f.Code == LowMemlock }
	switch i := slices.IndexFunc(*all, same); {
	case e.interrupted():
	case i < 0:
		*all = append(*all, f)
	case (*all)[i].Severity < severity:
		(*all)[i] = f
	}
}

// share returns a context with a part of the time that is left, so that one
// silence leaves time for the checks behind it.
func (e *exam) share(part float64) (context.Context, context.CancelFunc) {
	return context.WithTimeout(e.ctx, time.Duration(part*float64(time.Until(e.deadline))))
}

// hasTime reports whether a stage can still be judged, and otherwise says so.
func (e *exam) hasTime(stage string) bool {
	if time.Until(e.deadline) > 2*leastWait {
		return !e.interrupted()
	}
	e.step(stage, Skipped, 0, "no time is left")
	e.find(Failed, Finding{Code: Unfinished, Cause: fmt.Sprintf("%v was too short for every stage", e.Timeout), Cure: "raise --timeout"})
	return false
}

// closeProbes closes the local NIs, waiting for as long as the timeout allows.
func (e *exam) closeProbes() {
	for _, p := range e.probes {
		e.retire(p)
	}
	e.probes = nil
	closed := make(chan struct{})
	go func() {
		e.closing.Wait()
		close(closed)
	}()
	limit, _ := e.ctx.Deadline()
	if e.interrupted() {
		limit = time.Now().Add(closeAllowance)
	}
	select {
	case <-closed:
	case <-time.After(time.Until(limit)):
	}
}

func (e *exam) retire(p *probe) { e.closing.Go(func() { _ = p.ni.Close() }) }

// inParallel calls do for each item at once, so that they share one wait.
func inParallel[T, R any](items []T, do func(T) R) []R {
	results := make([]R, len(items))
	var wg sync.WaitGroup
	for i, item := range items {
		wg.Go(func() { results[i] = do(item) })
	}
	wg.Wait()
	return results
}
