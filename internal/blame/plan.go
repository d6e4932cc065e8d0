package blame

import (
	"math/rand/v2"
	"slices"

	"github.com/lnetgo/lnetgo/wire"
)

// screenedWith is how many partners each end has before anything is judged.
const screenedWith = 2

func newSurvey(rails []Rail, options Options) *Survey {
	s := &Survey{
		rails: rails, options: options, random: rand.New(rand.NewPCG(options.Seed, 0)),
		dropped: make(map[int]bool), ends: make([]end, 2*len(rails)), netOf: make([]int, len(rails)), place: make([]int, len(rails)),
	}
	order := make([]int, len(rails))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return rails[a].NID.Compare(rails[b].NID) })
	numbers := make(map[wire.Net]int)
	for _, rail := range order {
		net, known := numbers[rails[rail].NID.Net()]
		if !known {
			net, s.nets = len(s.nets), append(s.nets, nil)
			numbers[rails[rail].NID.Net()] = net
		}
		s.netOf[rail], s.place[rail] = net, len(s.nets[net])
		s.nets[net] = append(s.nets[net], rail)
	}
	return s
}

// canTest takes two rails of one network.
func (s *Survey) canTest(a, b int) bool {
	x, y := &s.rails[a], &s.rails[b]
	holds := func(r *Rail) bool { return r.Kind == Member || r.Kind == Console }
	return x.Node != y.Node && !s.dropped[x.Node] && !s.dropped[y.Node] && (holds(x) || holds(y) || x.Kind == Kernel && y.Kind == Kernel)
}

// A plan is a list of different pairs, and how often each end is in it.
type plan struct {
	pairs  []Pair
	listed map[Pair]bool
	uses   map[int]int
}

func newPlan() *plan { return &plan{listed: make(map[Pair]bool), uses: make(map[int]int)} }

func (p *plan) add(pair Pair) {
	if from, to := pair.ends(); !p.listed[pair] {
		p.pairs, p.listed[pair] = append(p.pairs, pair), true
		p.uses[from]++
		p.uses[to]++
	}
}

// screening has each rail send to its neighbour by address, which is likely to be on the
// same switch, and to a rail drawn at random, which is likely not to be.
func (s *Survey) screening() []Pair {
	p := newPlan()
	ring := func(rails []int, step int) {
		for i, from := range rails {
			if to := rails[(i+step)%len(rails)]; s.canTest(from, to) {
				p.add(Pair{from, to})
			}
		}
	}
	for _, net := range s.nets {
		if s.options.AllPairs {
			for step := 1; step < len(net); step++ {
				ring(net, step)
			}
			continue
		}
		for _, alike := range s.cohorts(net) {
			if len(alike) > screenedWith {
				ring(alike, 1)
				ring(s.shuffled(alike), 1)
			}
		}
		for _, rail := range net {
			s.topUp(p, endOf(rail, Out))
			s.topUp(p, endOf(rail, In))
		}
	}
	return p.pairs
}

// cohorts splits a network's rails by kind and speed. A node with several on the network
// has each in another cohort.
func (s *Survey) cohorts(net []int) (cohorts [][]int) {
	type key struct {
		kind  Kind
		speed float64
		nth   int
	}
	places, seen := make(map[key]int), make(map[int]int)
	for _, rail := range net {
		r := &s.rails[rail]
		k := key{r.Kind, r.Speed, seen[r.Node]}
		seen[r.Node]++
		if _, known := places[k]; !known {
			places[k], cohorts = len(cohorts), append(cohorts, nil)
		}
		cohorts[places[k]] = append(cohorts[places[k]], rail)
	}
	return cohorts
}

func (s *Survey) shuffled(rails []int) []int {
	rails = slices.Clone(rails)
	s.random.Shuffle(len(rails), func(i, j int) { rails[i], rails[j] = rails[j], rails[i] })
	return rails
}

// topUp gives an end the partners that the rings did not. The console is one only if
// there would otherwise be too few to tell two ends apart, and it is then the last.
func (s *Survey) topUp(p *plan, e int) {
	rail := e / 2
	for s.rails[rail].Kind != Console && p.uses[e] < screenedWith {
		partner, found := s.best(rail, func(partner int) (int, bool) {
			pair := pairWith(e, partner)
			cost := p.uses[pair.other(e)]
			if !s.keepsUp(partner, rail) {
				cost += len(s.ends)
			}
			return cost, !p.listed[pair]
		})
		if !found {
			return
		}
		p.add(pairWith(e, partner))
	}
}

// best returns the partner for a rail that has the lowest cost. It looks at the nearest
// by address first, and takes the first that costs nothing.
func (s *Survey) best(rail int, cost func(partner int) (int, bool)) (best int, found bool) {
	return s.bestFrom(rail, s.place[rail], cost)
}

func (s *Survey) bestFrom(rail, start int, cost func(partner int) (int, bool)) (best int, found bool) {
	net, least := s.nets[s.netOf[rail]], 0
	for i := range net {
		offset := (i + 1) / 2 * (1 - i%2*2) // 0, -1, 1, -2, ...
		partner := net[(start+offset+len(net))%len(net)]
		if !s.canTest(rail, partner) {
			continue
		}
		if c, fit := cost(partner); fit && (!found || c < least) {
			if best, least, found = partner, c, true; c == 0 {
				break
			}
		}
	}
	return best, found
}

// pack puts each pair in the first round in which both its nodes are free.
func (s *Survey) pack(pairs []Pair) (rounds [][]Test) {
	type slot struct{ node, round int }
	taken := make(map[slot]bool)
	firstFree := make(map[int]int)
	for _, pair := range pairs {
		a, b := s.rails[pair.From].Node, s.rails[pair.To].Node
		round := max(firstFree[a], firstFree[b])
		for taken[slot{a, round}] || taken[slot{b, round}] {
			round++
		}
		if round == len(rounds) {
			rounds = append(rounds, nil)
		}
		rounds[round] = append(rounds[round], Test{Pair: pair})
		for _, node := range [...]int{a, b} {
			for taken[slot{node, round}] = true; taken[slot{node, firstFree[node]}]; firstFree[node]++ {
				delete(taken, slot{node, firstFree[node]})
			}
		}
	}
	return rounds
}

// withControls repeats a few good tests in each round of retests. If those are slow too,
// the fault is with the moment and not with the suspects.
func (s *Survey) withControls(rounds [][]Test) [][]Test {
	const controls = 3
	var good []Test
	for _, t := range s.tests {
		if t.Symptom == Good && t.Rate > 0 && !t.control && s.canTest(t.From, t.To) {
			good = append(good, t)
		}
	}
	for i := 0; i < len(rounds); i++ {
		round := rounds[i]
		busy := make(map[int]bool)
		for _, t := range round {
			busy[s.rails[t.From].Node], busy[s.rails[t.To].Node] = true, true
		}
		for _, t := range good {
			if a, b := s.rails[t.From].Node, s.rails[t.To].Node; !busy[a] && !busy[b] && len(rounds[i]) < len(round)+controls {
				busy[a], busy[b] = true, true
				rounds[i] = append(rounds[i], Test{Pair: t.Pair, control: true})
			}
		}
		if half := len(round) / 2; len(rounds[i]) < len(round)+2 && half > 1 && len(good) > controls { // make room for them
			rounds = slices.Replace(rounds, i, i+1, slices.Clone(round[:half]), slices.Clone(round[half:]))
			i--
		}
	}
	return rounds
}

// NeedsConsole reports whether any of one network's rails has too few partners among them.
func NeedsConsole(rails []Rail) bool {
	nodes := map[Kind]map[int]bool{Member: {}, Kernel: {}, Passive: {}}
	for _, r := range rails {
		nodes[r.Kind][r.Node] = true
	}
	members, kernels, passive := len(nodes[Member]), len(nodes[Kernel]), len(nodes[Passive])
	return members > 0 && members+kernels+passive <= screenedWith || kernels > 0 && members+kernels <= screenedWith ||
		passive > 0 && members < screenedWith
}
