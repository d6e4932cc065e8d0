// Package survey tests every rail of a set of selftest members, and reports what is wrong
// with which. Package blame chooses the tests and judges them, and package probe runs them.
package survey

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/probe"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/report"
	"github.com/lnetgo/lnetgo/internal/blame"
	"github.com/lnetgo/lnetgo/internal/parallel"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Target is a node as the user named it.
type Target struct {
	NID  wire.NID
	Name string
	// Err, if set, says why the node is already known to be down. Its NID may then be zero.
	Err error
}

// Options are a survey's choices.
type Options struct {
	// Load is the length of each bandwidth test, or zero for none.
	Load time.Duration
	// Timeout is how long a test waits for an answer. The console is three times as patient.
	Timeout time.Duration
	// Expect, if not zero, is the least bandwidth that passes, in bytes a second.
	Expect   float64
	AllPairs bool

	// AddRail gives the console an NI on the network of a rail that needs it as a partner.
	AddRail func(ctx context.Context, remote wire.NID) error
	// Planned is told the plan before any test, and Progress of each round.
	Planned  func(Plan)
	Progress func(Progress)
}

// Plan is what a survey is about to do, if it finds nothing to retest.
type Plan struct {
	Nodes, Rails, Gateways, Rounds int
	Time                           time.Duration
}

// Progress says how far a survey is. More rounds may be planned later.
type Progress struct {
	Stage       string
	Done, Total int
	Left        time.Duration
}

// atOnce is how many nodes are claimed or released at a time.
const atOnce = 256

type console struct {
	Options
	node   *transport.Node
	report *report.Report

	members []*member
	// rails has those of all members, and then the console's. A rail's Node indexes members,
	// and is past their end for the console.
	rails    []blame.Rail
	gateways []*gateway
	analysis *blame.Survey

	mu sync.Mutex // guards report while members are worked on
}

// Run surveys the targets from node. If ctx ends it stops all load, and reports what it has
// as partial. It leaves no member in a session, unless the report says so.
func Run(ctx context.Context, node *transport.Node, targets []Target, options Options) *report.Report {
	began := time.Now()
	c := &console{Options: options, node: node, report: report.New()}
	c.enlist(ctx, targets)
	c.listRails(ctx)
	c.listGateways()
	c.analysis = blame.New(c.rails, blame.Options{Expect: c.Expect, AllPairs: c.AllPairs, Seed: rand.Uint64()})
	if ctx.Err() == nil && len(c.members) > 0 {
		_, rounds, _ := c.analysis.Progress()
		rounds += min(len(c.gateways), 2)
		c.Planned(Plan{len(c.members), c.memberRails(), len(c.gateways), rounds, time.Duration(rounds) * c.roundTime()})
	}
	c.testRails(ctx)
	c.report.Partial = ctx.Err() != nil
	c.judgeRails()
	c.testGateways(ctx)
	c.release()
	c.report.Load, c.report.Expect = c.Load > 0, c.Expect
	c.report.Finish(time.Since(began))
	return c.report
}

func (c *console) roundTime() time.Duration { return probe.Overhead + c.Load }

func (c *console) patience() time.Duration { return 3 * c.Timeout }

func (c *console) testRails(ctx context.Context) {
	for ctx.Err() == nil {
		pairs := c.analysis.Next()
		done, planned, retesting := c.analysis.Progress()
		stage := "testing rails"
		if retesting {
			stage = "retesting suspects"
		}
		if pairs == nil {
			return
		}
		c.Progress(Progress{stage, done, done + planned, time.Duration(planned) * c.roundTime()})
		c.renewKernels(ctx)
		outcomes := make([]blame.Outcome, len(pairs))
		parallel.Each(pairs, len(pairs), func(i int, p blame.Pair) { outcomes[i] = c.test(ctx, c.rails[p.From], c.rails[p.To], wire.NID{}) })
		c.analysis.Record(outcomes)
		c.report.Rounds++
		for node, m := range c.members {
			if m.lost {
				c.analysis.Drop(node)
			}
		}
	}
}

// memberAt returns nil for a rail of the console.
func (c *console) memberAt(rail blame.Rail) *member {
	if rail.Kind == blame.Console {
		return nil
	}
	return c.members[rail.Node]
}

var errLost = errors.New("a member has left the survey")

// test sends data from one rail to another. The sender runs the test if it can, since only
// it knows what was lost.
func (c *console) test(ctx context.Context, from, to blame.Rail, gateway wire.NID) blame.Outcome {
	job := probe.Job{Local: from.NID, Remote: to.NID, Gateway: gateway, Load: c.Load, Timeout: c.Timeout}
	driver, server := c.memberAt(from), c.memberAt(to)
	if server == nil || driver != nil && !driver.hasAgent && server.hasAgent {
		driver, server = server, driver
		job.Local, job.Remote, job.Pull = to.NID, from.NID, true
	}
	if server.lost || driver != nil && driver.lost {
		return probe.Skipped(errLost).Outcome
	}
	before := server.clock(ctx)
	var result probe.Result
	var err error
	switch {
	case driver == nil:
		result = probe.Run(ctx, c.node, job)
	case driver.hasAgent:
		result, err = driver.agent.Run(ctx, job)
	default:
		result, err = driver.runOnKernel(ctx, job)
	}
	if result.Abandoned || err != nil {
		server.session.Abandon(server.NID)
	}
	result.Add(server.clock(ctx).StallsSince(before))
	// A node that has died, or lost its session, must not pass for a bad rail.
	if err != nil && !c.stillThere(ctx, driver) || (result.Failure != 0 || result.Skipped) && !c.stillThere(ctx, server) {
		err = errLost
	}
	if err = cmp.Or(ctx.Err(), err); err != nil {
		return probe.Skipped(err).Outcome
	}
	return result.Outcome
}
