package survey

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/probe"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/report"
	"github.com/lnetgo/lnetgo/internal/parallel"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A member is a node in the survey. Each has a session of its own, so that one which fails
// takes no other with it. It is in one test at a time, which alone may change it.
type member struct {
	Target
	native   bool
	rails    []probe.Rail
	session  *selftest.Session
	hasAgent bool
	agent    probe.Remote
	routes   []probe.Route

	lost bool
	// testsRun counts the tests that a kernel has run in this session.
	testsRun int
}

func (m *member) name() string { return cmp.Or(m.Name, m.NID.String()) }

// enlist claims each node once, however many of its NIDs were named. Any that cannot be
// claimed is a finding.
func (c *console) enlist(ctx context.Context, targets []Target) {
	c.Progress(Progress{Stage: "finding members"})
	found := make([]*member, len(targets))
	parallel.Each(targets, atOnce, func(i int, target Target) { found[i] = c.find(ctx, target) })
	owners := make(map[wire.NID]*member)
	var answered []*member
	for _, m := range found {
		if m.Err == nil && owners[m.NID] == nil {
			answered, owners[m.NID] = append(answered, m), m
			for _, rail := range m.rails {
				owners[rail.NID] = cmp.Or(owners[rail.NID], m)
			}
		}
	}
	parallel.Each(answered, atOnce, func(_ int, m *member) { m.Err = c.claim(ctx, m) })
	for _, m := range found {
		switch owner := owners[m.NID]; {
		case owner != nil && owner != m: // if this NID is dead, the tests of its rail will say so
		case m.Err == nil:
			c.members = append(c.members, m)
		case ctx.Err() == nil:
			c.leaveOut(m, m.Err)
			c.report.Rails = append(c.report.Rails, report.Rail{NID: m.NID, Node: m.NID, Name: m.Name})
		}
	}
}

func (c *console) find(ctx context.Context, target Target) *member {
	m := &member{Target: target}
	if m.Err != nil {
		return m
	}
	ctx, cancel := context.WithTimeout(ctx, c.patience())
	defer cancel()
	var info transport.PingResult
	info, m.Err = c.node.Ping(ctx, m.NID)
	m.native = info.Native
	for _, ni := range info.NIs {
		if !slices.ContainsFunc(m.rails, func(r probe.Rail) bool { return r.NID == ni.NID }) {
			m.rails = append(m.rails, probe.Rail{NID: ni.NID})
		}
	}
	return m
}

// claim opens a session, and prepares both services before there is any load.
func (c *console) claim(ctx context.Context, m *member) (err error) {
	self := []wire.NID{m.NID}
	if m.session, err = selftest.Open(ctx, c.node, self, c.patience()); err != nil {
		return err
	}
	for _, work := range []selftest.Work{{}, {Kind: selftest.Write, Size: wire.MTU}} {
		if err := m.session.Serve(ctx, self, work, probe.LoadDepth); err != nil {
			return errors.Join(err, m.session.Close())
		}
	}
	if !m.native { // a kernel is sent nothing but selftest
		return nil
	}
	m.agent = probe.Remote{Node: c.node, NID: m.NID, Token: m.session.Token(), Timeout: c.patience()}
	d, err := m.agent.Describe(ctx)
	if m.hasAgent = err == nil; !m.hasAgent {
		c.note(m.name(), "Tested like kernels, because they run an lnet that cannot measure for a survey")
		return nil
	}
	m.Name = cmp.Or(m.Name, d.Host)
	for i, rail := range m.rails {
		if j := slices.IndexFunc(d.Rails, func(r probe.Rail) bool { return r.NID == rail.NID }); j >= 0 {
			m.rails[i] = d.Rails[j]
		}
	}
	if m.routes, err = m.agent.Routes(ctx); err != nil {
		c.note(m.name(), "The routes of these could not be read")
	}
	return nil
}

// clock returns the zero Clock for a member that does not tell.
func (m *member) clock(ctx context.Context) (clock probe.Clock) {
	if m.hasAgent {
		clock, _ = m.agent.Clock(ctx)
	}
	return clock
}

// stillThere reports whether a member is still in its session, and makes it a finding if not.
func (c *console) stillThere(ctx context.Context, m *member) bool {
	if m == nil {
		return true
	}
	var err error
	for range 2 {
		if _, err = m.session.Counters(ctx, []wire.NID{m.NID}); err == nil || ctx.Err() != nil {
			return true
		}
	}
	c.lose(m, err)
	return false
}

func (c *console) lose(m *member, err error) {
	m.lost = true
	c.leaveOut(m, fmt.Errorf("it was lost during the survey: %w", err))
}

// release ends every session.
func (c *console) release() {
	c.Progress(Progress{Stage: "ending the sessions"})
	parallel.Each(c.members, atOnce, func(_ int, m *member) {
		if m.session != nil && m.session.Close() != nil && !m.lost {
			c.note(m.name(), "These keep their session until it times out, because they did not answer or have RPCs that are stuck")
		}
	})
}

func (c *console) note(subject, text string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.report.Note(subject, text)
}
