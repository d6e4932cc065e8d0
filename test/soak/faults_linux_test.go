package soak

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

// A fault harms a machine, and returns how to undo that; or nil if it does not apply.
type fault struct {
	name  string
	begin func(s *site, m *machine, port int) (undo func())
}

var faults = []fault{
	{"silent cut", func(s *site, m *machine, port int) func() {
		m.ports[port].Detach(s.t)
		return func() { m.ports[port].Attach(s.t) }
	}},
	{"pulled cable", func(s *site, m *machine, port int) func() {
		m.ports[port].Outer.Down(s.t)
		return func() { m.ports[port].Outer.Up(s.t) }
	}},
	{"packet loss", func(s *site, m *machine, port int) func() {
		m.ports[port].Outer.Lose(s.t, 10)
		return func() { m.ports[port].Outer.Lose(s.t, 0) }
	}},
	{"reset", func(s *site, m *machine, port int) func() {
		if m.Try(s.t, testenv.NeedTool(s.t, "ss"), "-HKt", "src", m.NIDs[port].Addr().String()).Stdout == "" {
			return nil
		}
		return func() {}
	}},
	{"stop", func(s *site, m *machine, _ int) func() {
		if m.process == nil {
			return nil
		}
		return stop(m)
	}},
	{"kill", func(s *site, m *machine, _ int) func() {
		return s.restart(m, func() { s.kill(m) })
	}},
	{"restart", func(s *site, m *machine, _ int) func() {
		return s.restart(m, func() { s.end(m) })
	}},
}

func (s *site) restart(m *machine, end func()) (undo func()) {
	if m.process == nil || m == s.machines[0] {
		return nil
	}
	end()
	m.process = nil
	return func() { s.start(m) }
}

func (s *site) end(m *machine) {
	s.order(m, orderEnd, "ended")
	m.process.Succeed(s.t)
}

// An injury is a fault in force. A machine has one at a time.
type injury struct {
	machine *machine
	until   time.Time
	undo    func()
}

const mostInjuries = 3

// storm deals out faults until the deadline, undoes them all, and adds them to the tally.
func (s *site) storm(random *rand.Rand, deadline time.Time, tally map[string]int) {
	var injuries []injury
	heal := func(now time.Time) {
		injuries = slices.DeleteFunc(injuries, func(i injury) bool {
			if i.until.After(now) {
				return false
			}
			s.note("%s is restored", i.machine.name)
			i.undo()
			return true
		})
	}
	for ; time.Now().Before(deadline); time.Sleep(time.Duration(random.Int64N(int64(s.timeout / 4)))) {
		heal(time.Now())
		m, f := s.machines[random.IntN(len(s.machines))], faults[random.IntN(len(faults))]
		port := random.IntN(len(m.ports))
		// From a blink to twice the timeout.
		length := time.Duration(random.Int64N(int64(2*s.timeout) >> random.IntN(4)))
		if len(injuries) == mostInjuries || slices.ContainsFunc(injuries, func(i injury) bool { return i.machine == m }) {
			continue
		}
		if undo := f.begin(s, m, port); undo != nil {
			s.note("%s of %s (%s)", f.name, m.name, m.NIDs[port])
			injuries = append(injuries, injury{m, time.Now().Add(length), undo})
			tally[f.name]++
		}
	}
	heal(time.Now().Add(2 * s.timeout))
}

// note keeps the story of the latest storm, for a failure's report.
func (s *site) note(format string, args ...any) {
	s.story = append(s.story, time.Now().Format("15:04:05.000 ")+fmt.Sprintf(format, args...))
}
