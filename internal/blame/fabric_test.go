package blame

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

const lineRate = 1e9

// A fault is planted at one rail or, with several, at their uplink.
type fault struct {
	rails     []int
	symptom   Symptom
	direction Direction
	severity  float64 // the share of the rate that is left, or of the packets that are lost
	shared    bool    // the uplink's rate is divided among the tests that cross it
}

func (f *fault) hits(p Pair) bool {
	from, to := slices.Contains(f.rails, p.From), slices.Contains(f.rails, p.To)
	return from && !to && f.direction&Out != 0 || to && !from && f.direction&In != 0
}

// A fabric simulates the tests. Every figure has noise with a standard deviation of 10%.
type fabric struct {
	rails  []Rail
	faults []fault
	random *rand.Rand
	// distort may change an outcome, as a busy machine would.
	distort func(round int, p Pair, o *Outcome)
}

func newFabric(nodes, nets int, seed uint64) *fabric {
	f := &fabric{random: rand.New(rand.NewPCG(seed, 1))}
	for net := range nets {
		for node := range nodes {
			addr := netip.AddrFrom4([4]byte{10, byte(net), byte(node >> 8), byte(node)})
			f.rails = append(f.rails, Rail{NID: wire.NIDFromAddr(wire.MakeNet(wire.TCP, uint16(net)), addr), Node: node, Speed: lineRate})
		}
	}
	return f
}

func (f *fabric) noise() float64 { return max(0.1, 1+0.1*f.random.NormFloat64()) }

func (f *fabric) measure(p Pair, crossing []float64) Outcome {
	o := Outcome{Rate: min(f.rails[p.From].Speed, f.rails[p.To].Speed), Packets: 1000, Latency: time.Duration(50e3 * f.noise())}
	for i := range f.faults {
		switch fault := &f.faults[i]; {
		case !fault.hits(p):
		case fault.symptom >= LargeLost:
			o.Failure = max(o.Failure, fault.symptom)
		case fault.symptom == Lossy:
			for range o.Packets {
				if f.random.Float64() < fault.severity {
					o.Lost++
				}
			}
			o.Rate *= 1 - min(0.9, 10*fault.severity)
		case fault.symptom == Delayed:
			o.Latency += 5 * time.Millisecond
		case fault.shared:
			o.Rate = min(o.Rate, lineRate*fault.severity/crossing[i])
		default:
			o.Rate = min(o.Rate, lineRate*fault.severity)
		}
	}
	if o.Rate *= f.noise(); o.Failure != 0 {
		return Outcome{Failure: o.Failure}
	}
	return o
}

func (f *fabric) survey(t *testing.T, options Options) (findings []Finding, rounds int) {
	t.Helper()
	s := New(f.rails, options)
	for pairs := s.Next(); pairs != nil; pairs = s.Next() {
		busy, crossing := make(map[int]bool), make([]float64, len(f.faults))
		for _, p := range pairs {
			from, to := f.rails[p.From], f.rails[p.To]
			if busy[from.Node] || busy[to.Node] || from.NID.Net() != to.NID.Net() || !s.canTest(p.From, p.To) {
				t.Fatalf("round %d cannot have %s to %s", rounds, from.NID, to.NID)
			}
			busy[from.Node], busy[to.Node] = true, true
			for i := range f.faults {
				if f.faults[i].shared && f.faults[i].hits(p) {
					crossing[i] += 0.5 // each way has its own capacity
				}
			}
		}
		outcomes := make([]Outcome, len(pairs))
		for i, p := range pairs {
			if outcomes[i] = f.measure(p, crossing); f.distort != nil {
				f.distort(rounds, p, &outcomes[i])
			}
		}
		s.Record(outcomes)
		rounds++
	}
	return s.Findings(), rounds
}

// plant gives about one rail in forty a fault of its own, and one switch of the first
// network a weak uplink. That switch's rails have adjacent addresses, or any.
func (f *fabric) plant(nodes int) {
	r := f.random
	direction := func() Direction { return []Direction{Both, Both, Out, In}[r.IntN(4)] }
	for _, rail := range r.Perm(len(f.rails))[:len(f.rails)/40] {
		planted := fault{rails: []int{rail}, symptom: Slow + Symptom(r.IntN(4)), direction: direction(), severity: 0.5}
		if planted.symptom == Lossy {
			planted.severity = 0.01 + max(0, 0.2*r.Float64()-0.1)
		} else if r.IntN(2) == 0 {
			planted.severity = 0.05 + 0.45*r.Float64()
		}
		f.faults = append(f.faults, planted)
	}
	uplink := fault{symptom: Slow, direction: direction(), severity: 0.1 + 0.4*r.Float64(), shared: r.IntN(3) == 0}
	size := 8 << r.IntN(3)
	if uplink.rails = r.Perm(nodes)[:size]; r.IntN(3) > 0 {
		first := r.IntN(nodes - size)
		for i := range uplink.rails {
			uplink.rails[i] = first + i
		}
	}
	f.faults = append(f.faults, uplink)
}

// matches reports whether a finding names a fault: a rail's with its symptom and direction,
// and an uplink's with most of its rails and few others.
func (f *fault) matches(finding Finding) bool {
	if len(f.rails) == 1 {
		return finding.Place == AtRail && finding.Rails[0] == f.rails[0] && finding.Evidence.Symptom == f.symptom && finding.Direction == f.direction
	}
	common := 0
	for _, rail := range finding.Rails {
		if slices.Contains(f.rails, rail) {
			common++
		}
	}
	return finding.Place == BetweenGroups && finding.Direction == f.direction && 4*common >= 3*max(len(f.rails), len(finding.Rails))
}

// wronglyBlames reports whether a finding is sure of a rail that has no fault of its own.
func (f *fabric) wronglyBlames(finding Finding) bool {
	return finding.Place == AtRail && !finding.Likely &&
		!slices.ContainsFunc(f.faults, func(planted fault) bool { return slices.Equal(planted.rails, finding.Rails) })
}

func describe(findings []Finding) (text string) {
	for _, f := range findings {
		text += fmt.Sprintf("\n  place %d, rails %v, symptom %d, %s, likely %v", f.Place, f.Rails, f.Evidence.Symptom, f.Direction, f.Likely)
	}
	return text
}
