package bench

import (
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

// meters are running totals that the nodes, the ports and the system keep anyway.
type meters struct {
	at      time.Time
	resends uint64
	rails   []Rail
	ports   []Port
}

func (r *run) readMeters() meters {
	m := meters{at: time.Now()}
	places := make(map[wire.NID]int)
	for _, node := range r.nodes {
		m.resends += node.Stats().Resends
		for _, ni := range node.Interfaces() {
			if _, listed := places[ni.NID]; !listed {
				places[ni.NID] = len(m.rails)
				m.rails = append(m.rails, Rail{NID: ni.NID, Node: r.nodes[0].ID().NID})
			}
			m.rails[places[ni.NID]].Messages += int64(ni.Sent.Put + ni.Sent.Get)
		}
	}
	if r.spec.Ports != nil {
		m.ports = r.spec.Ports()
	}
	return m
}

// cpuTime is apart from the meters, since reading those costs some.
func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only for bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// charge enters in a result how far the meters have moved since before.
func (before meters) charge(result *Result, after meters) {
	result.Resends = int64(growth(before.resends, after.resends))
	for _, rail := range after.rails {
		for _, earlier := range before.rails {
			if earlier.NID == rail.NID {
				rail.Messages -= earlier.Messages
			}
		}
		result.Rails = append(result.Rails, rail)
	}
	for _, port := range after.ports {
		for _, earlier := range before.ports {
			if earlier.Name == port.Name {
				result.Ports = append(result.Ports, port.since(earlier, after.at.Sub(before.at).Seconds()))
			}
		}
	}
}

// growth takes a counter that has fallen to have been reset.
func growth(before, after uint64) uint64 {
	if after < before {
		return after
	}
	return after - before
}

func (p Port) since(earlier Port, seconds float64) Port {
	p.SentBytes, p.ReceivedBytes = growth(earlier.SentBytes, p.SentBytes), growth(earlier.ReceivedBytes, p.ReceivedBytes)
	moved := make(map[string]uint64)
	for name, value := range p.Counters {
		if grown := growth(earlier.Counters[name], value); grown > 0 {
			moved[name] = grown
		}
	}
	p.Counters = moved
	if p.LineRate > 0 {
		p.LineShare = perSecond(int64(max(p.SentBytes, p.ReceivedBytes)), seconds) / p.LineRate
	}
	return p
}
