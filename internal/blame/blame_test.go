package blame

import (
	"cmp"
	"flag"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

var seeds = flag.Uint64("seeds", 6, "how many fabrics of 1,000 nodes are simulated; the smaller ones are a multiple of that")

func TestThousandNodes(t *testing.T) {
	var planted, found, uplinks, likelyWrong int
	rounds := map[int]int{}
	for seed := range *seeds {
		for _, nodes := range []int{100, 1000} {
			f := newFabric(nodes, 2, seed)
			f.plant(nodes)
			findings, took := f.survey(t, Options{Seed: seed})
			rounds[nodes] += took
			for _, finding := range findings {
				if f.wronglyBlames(finding) {
					t.Errorf("seed %d, %d nodes: a healthy rail is blamed:%s", seed, nodes, describe([]Finding{finding}))
				}
			}
			if nodes == 100 {
				continue
			}
			for _, fault := range f.faults {
				if planted++; !slices.ContainsFunc(findings, fault.matches) {
					t.Logf("seed %d: missed %+v%s", seed, fault, describe(slices.DeleteFunc(slices.Clone(findings), func(f Finding) bool {
						return !slices.Contains(f.Rails, fault.rails[0])
					})))
				} else if found++; len(fault.rails) > 1 {
					uplinks++
				}
			}
			for _, finding := range findings {
				if finding.Likely = false; f.wronglyBlames(finding) || finding.Place > BetweenGroups {
					likelyWrong++
				}
			}
		}
	}
	t.Logf("found %d of %d faults, and %d of %d uplinks; %d likely findings were wrong; %.1f rounds for 1,000 nodes, %.1f for 100",
		found, planted, uplinks, *seeds, likelyWrong, float64(rounds[1000])/float64(*seeds), float64(rounds[100])/float64(*seeds))
	if 100*found < 99*planted || rounds[1000] > 2*rounds[100] {
		t.Error("that is too few faults, or too many rounds")
	}
}

// Behind a weak uplink are up to a third of these rails, so a sound one may meet no others at first.
func TestUplinkIsNotLaidToARail(t *testing.T) {
	for seed := range 10 * *seeds {
		f := newFabric(100, 2, seed)
		f.plant(100)
		if findings, _ := f.survey(t, Options{Seed: seed}); slices.ContainsFunc(findings, f.wronglyBlames) {
			t.Errorf("seed %d:%s", seed, describe(findings))
		}
	}
}

func TestHealthyFabricHasNoFinding(t *testing.T) {
	for seed := range uint64(40) {
		f := newFabric([]int{3, 5, 24, 200}[seed%4], 2, seed)
		if findings, _ := f.survey(t, Options{Seed: seed}); findings != nil {
			t.Errorf("seed %d:%s", seed, describe(findings))
		}
	}
}

func TestBusyHostsAreNotBlamed(t *testing.T) {
	for name, distort := range map[string]func(*fabric, int, Pair, *Outcome){
		"everything slows down after the first rounds": func(_ *fabric, round int, _ Pair, o *Outcome) {
			if round > 2 {
				o.Rate /= 4
			}
		},
		"one host keeps stalling": func(_ *fabric, _ int, p Pair, o *Outcome) {
			if p.From == 7 || p.To == 7 {
				o.Rate, o.Waiting = o.Rate*0.3, 0.7
			}
		},
		"one test in ten is slow": func(f *fabric, _ int, _ Pair, o *Outcome) {
			if f.random.IntN(10) == 0 {
				o.Rate /= 2
			}
		},
	} {
		for seed := range uint64(20) {
			f := newFabric(24, 2, seed)
			f.distort = func(round int, p Pair, o *Outcome) { distort(f, round, p, o) }
			findings, _ := f.survey(t, Options{Seed: seed})
			if slices.ContainsFunc(findings, func(f Finding) bool { return !f.Likely }) {
				t.Errorf("%s, seed %d:%s", name, seed, describe(findings))
			}
		}
	}
}

// The stalls that a host reports explain its slowness only roughly.
func TestBusyHostIsNamedAsThat(t *testing.T) {
	for seed := range uint64(20) {
		f := newFabric(24, 2, seed)
		f.distort = func(_ int, p Pair, o *Outcome) {
			if p.From%24 == 7 || p.To%24 == 7 {
				o.Rate, o.Latency, o.Waiting = o.Rate*0.3, 3*time.Millisecond, 0.9*f.noise()
			}
		}
		findings, _ := f.survey(t, Options{Seed: seed})
		if len(findings) != 1 || findings[0].Place != BusyHost || !slices.Equal(findings[0].Rails, []int{7, 31}) {
			t.Errorf("seed %d:%s", seed, describe(findings))
		}
	}
}

// A starved process wants a processor less often than its busy neighbours do.
func TestStarvedHostAmongBusyOnes(t *testing.T) {
	for seed := range uint64(20) {
		f := newFabric(24, 2, seed)
		f.faults = []fault{{rails: []int{5}, symptom: Slow, direction: In, severity: 0.3}}
		f.distort = func(_ int, p Pair, o *Outcome) {
			if o.Stalls = (Stalls{3 * f.noise(), 0.2 * f.noise()}); p.From%24 == 7 || p.To%24 == 7 {
				o.Rate, o.Latency, o.Stalls = o.Rate*0.04, 100*time.Millisecond, Stalls{2, 0.9 * f.noise()}
			}
		}
		findings, _ := f.survey(t, Options{Seed: seed})
		if len(findings) != 2 || !f.faults[0].matches(findings[0]) || findings[1].Place != BusyHost || findings[1].Rails[0] != 7 {
			t.Errorf("seed %d:%s", seed, describe(findings))
		}
	}
}

// All hosts share too few processors. Each round has a pace of its own, and tests scatter around it.
func TestOverloadBlamesNoSoundRail(t *testing.T) {
	runs := 10 * *seeds
	var found uint64
	for seed := range runs {
		f, paces := newFabric(24, 2, seed), make(map[int]float64)
		f.faults = []fault{{rails: []int{5}, symptom: Slow, direction: In, severity: 0.05}}
		f.distort = func(round int, _ Pair, o *Outcome) {
			paces[round] = cmp.Or(paces[round], 0.2+0.4*f.random.Float64())
			o.Rate = min(o.Rate, lineRate*paces[round]*math.Exp(0.3*f.random.NormFloat64()))
			o.Waiting, o.Latency = 2.6+0.1*f.random.NormFloat64(), time.Duration(math.Pow(f.random.Float64(), 4)*float64(60*time.Millisecond))
		}
		findings, _ := f.survey(t, Options{Seed: seed})
		if slices.ContainsFunc(findings, f.faults[0].matches) {
			found++
		}
		wrong := func(got Finding) bool { return got.Place != BusyHost && !f.faults[0].matches(got) }
		if slices.ContainsFunc(findings, wrong) || !slices.ContainsFunc(findings, func(got Finding) bool { return slices.Contains(got.Rails, 5) }) {
			t.Errorf("seed %d:%s", seed, describe(findings))
		}
	}
	if found < runs*9/10 {
		t.Fail()
	}
	t.Logf("the slow rail was named as slow in %d runs of %d", found, runs)
}

func TestFaultIsFoundWhenAllHostsAreBusy(t *testing.T) {
	for seed := range uint64(40) {
		f := newFabric(24, 2, seed)
		f.faults = []fault{{rails: [][]int{{5}, {8, 9, 10, 11, 12, 13, 14, 15}}[seed%2], symptom: Slow, direction: In, severity: 0.1}}
		f.distort = func(_ int, _ Pair, o *Outcome) {
			o.Waiting, o.Latency = 2*f.noise(), time.Duration(f.random.ExpFloat64()*1e6)
			if f.random.IntN(5) == 0 {
				o.Rate /= 2
			}
		}
		findings, _ := f.survey(t, Options{Seed: seed})
		if len(findings) != 1 || !f.faults[0].matches(findings[0]) {
			t.Errorf("seed %d:%s", seed, describe(findings))
		}
	}
}

func TestSingleFaults(t *testing.T) {
	half := make([]int, 12)
	for i := range half {
		half[i] = i
	}
	for name, c := range map[string]struct {
		nodes   int
		change  func(node int, r *Rail)
		options Options
		fault   fault
	}{
		"three nodes": {nodes: 3, fault: fault{rails: []int{1}, symptom: Slow, direction: In, severity: 0.2}},
		"latency":     {nodes: 8, fault: fault{rails: []int{1}, symptom: Delayed, direction: Both}},
		"all pairs":   {nodes: 9, options: Options{AllPairs: true}, fault: fault{rails: []int{4}, symptom: Down, direction: Both}},
		"partition":   {nodes: 30, fault: fault{rails: half, symptom: Down, direction: Both}},
		"uplink MTU":  {nodes: 40, fault: fault{rails: half, symptom: LargeLost, direction: Both}},
		"two link speeds": {
			nodes: 20, fault: fault{rails: []int{3}, symptom: Slow, direction: Out, severity: 0.3},
			change: func(node int, r *Rail) { r.Speed /= float64(1 + node/17*9) },
		},
		"two rails on one network": {
			nodes: 20, fault: fault{rails: []int{3}, symptom: Lossy, direction: Out, severity: 0.05},
			change: func(node int, r *Rail) { r.Node /= 2 },
		},
		"kernels with several rails, and a console": {
			nodes: 9, fault: fault{rails: []int{3}, symptom: Down, direction: Both},
			change: func(node int, r *Rail) {
				r.Kind = []Kind{Member, Passive, Passive, Passive, Kernel, Kernel, Kernel, Passive, Console}[node]
			},
		},
	} {
		for seed := range uint64(10) {
			f := newFabric(c.nodes, 1, seed)
			for node := range f.rails {
				if c.change != nil {
					c.change(node, &f.rails[node])
				}
			}
			f.faults, c.options.Seed = []fault{c.fault}, seed
			findings, _ := f.survey(t, c.options)
			if len(findings) != 1 || !c.fault.matches(findings[0]) || findings[0].Likely {
				t.Errorf("%s, seed %d:%s", name, seed, describe(findings))
			}
		}
	}
}

func TestWhatCannotBeToldApart(t *testing.T) {
	f := newFabric(2, 1, 1)
	f.faults = []fault{{rails: []int{0}, symptom: LargeLost, direction: Both}}
	if got, _ := f.survey(t, Options{}); len(got) != 1 || got[0].Place != Undecided || len(got[0].Rails) != 2 {
		t.Errorf("two nodes:%s", describe(got))
	}
	if got, _ := newFabric(10, 1, 1).survey(t, Options{Expect: 2 * lineRate}); len(got) != 1 || got[0].Place != Undecided || len(got[0].Rails) != 10 {
		t.Errorf("all below what is expected:%s", describe(got))
	}
	f = newFabric(12, 1, 1)
	f.distort = func(_ int, p Pair, o *Outcome) {
		if p == (Pair{4, 5}) {
			o.Rate /= 5
		}
	}
	if got, _ := f.survey(t, Options{}); len(got) != 1 || got[0].Place != OnPath || !slices.Equal(got[0].Rails, []int{4, 5}) {
		t.Errorf("one path:%s", describe(got))
	}
}

func TestSlowest(t *testing.T) {
	rails := newFabric(4, 1, 0).rails
	flow := func(a, b int, rate float64) Flow { return Flow{rails[a].NID, rails[b].NID, rate} }
	for name, c := range map[string]struct {
		flows []Flow
		want  wire.NID
	}{
		"an even split":      {flows: []Flow{flow(0, 1, 50), flow(0, 2, 49)}},
		"one slow target":    {[]Flow{flow(0, 1, 50), flow(0, 2, 9), flow(0, 3, 20)}, rails[2].NID},
		"one dead target":    {[]Flow{flow(0, 1, 50), flow(0, 2, 0)}, rails[2].NID},
		"either end":         {flows: []Flow{flow(0, 1, 50), flow(2, 3, 9)}},
		"two slow in a ring": {[]Flow{flow(0, 1, 50), flow(1, 2, 9), flow(2, 3, 9), flow(3, 0, 50)}, rails[2].NID},
		"one slow in a ring": {flows: []Flow{flow(0, 1, 50), flow(1, 2, 9), flow(2, 3, 50), flow(3, 0, 50)}},
	} {
		if got := Slowest(c.flows); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
