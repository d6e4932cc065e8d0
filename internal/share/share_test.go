package share

import (
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/list"
)

func newPool(r Rules) *Pool {
	p := new(Pool)
	p.Init(r)
	return p
}

// fill takes single units until the pool refuses.
func fill(p *Pool, a *Account) (taken int64) {
	for p.Take(nil, Claim{From: a, Units: 1}, 0) {
		taken++
	}
	return taken
}

func TestShares(t *testing.T) {
	large := func() *Account {
		a := new(Account)
		a.Enlarge()
		return a
	}
	for name, test := range map[string]struct {
		rules    Rules
		accounts []*Account
		want     []int64
	}{
		"a quarter of what is left": {Rules{Limit: 128}, []*Account{{}, {}, {}}, []int64{32, 24, 18}},
		"a router has half":         {Rules{Limit: 128}, []*Account{large(), {}}, []int64{64, 16}},
		"floor":                     {Rules{Limit: 20, Floor: 8}, []*Account{{}, {}, {}}, []int64{8, 8, 4}},
		"fixed":                     {Rules{Limit: 128, Fixed: 100}, []*Account{{}, {}}, []int64{100, 28}},
		"the last units":            {Rules{Limit: 2}, []*Account{{}, {}, {}}, []int64{1, 1, 0}},
		"no account":                {Rules{Limit: 128}, []*Account{nil}, []int64{128}},
	} {
		p := newPool(test.rules)
		var got []int64
		for _, a := range test.accounts {
			got = append(got, fill(p, a))
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%s: the holders got %v, want %v", name, got, test.want)
		}
	}
}

func owners(woken Woken) (all []any) {
	for woken.Any() {
		all = append(all, woken.Next().Owner)
	}
	return all
}

func TestWaitersAreServedInOrderAndNotOvertaken(t *testing.T) {
	p := newPool(Rules{Limit: 4})
	fill(p, nil)
	waiters := []*Waiter{{Claim: Claim{Units: 2}, Owner: "a"}, {Claim: Claim{Units: 3}, Owner: "b"}, {Claim: Claim{Units: 1}, Owner: "c"}}
	for _, w := range waiters {
		p.Wait(w, 0)
	}
	give := func(units int64) []any { return owners(p.Give(nil, Claim{Units: units}, 0, true)) }
	if woken := give(1); woken != nil || p.Take(nil, Claim{Units: 1}, 0) {
		t.Errorf("one free unit woke %v, or went to a newcomer", woken)
	}
	if woken := give(2); !slices.Equal(woken, []any{"a"}) {
		t.Errorf("three free units woke %v", woken)
	}
	if canceled, woken := p.Cancel(waiters[1], 0); !canceled || !slices.Equal(owners(woken), []any{"c"}) {
		t.Error("Cancel did not serve the waiter behind")
	}
	if canceled, _ := p.Cancel(waiters[0], 0); canceled || p.Waiting() != 0 {
		t.Error("a waiter was cancelled after it was woken")
	}
}

func TestStalledHolderForfeitsOnlyWhileOthersWait(t *testing.T) {
	p := newPool(Rules{Limit: 16, Patience: 5 * time.Second})
	var hop, bystander Account
	claim := Claim{To: &hop, Units: 1}
	for p.Take(nil, claim, 0) {
	}
	if p.Forfeits(&hop, time.Hour) {
		t.Error("it forfeits although nobody waits")
	}
	waiter := &Waiter{Claim: claim}
	p.Wait(waiter, 0)
	if !p.Take(nil, Claim{To: &bystander, Units: 1}, 0) {
		t.Error("a waiter for one account holds up another")
	}
	if p.Forfeits(&hop, 4*time.Second) || !p.Forfeits(&hop, 5*time.Second) {
		t.Error("it does not forfeit after just its patience")
	}

	hop.Suspend()
	if woken := p.Give(nil, claim, 5*time.Second, false); woken.Next() != waiter || waiter.Granted {
		t.Error("the waiter for a suspended account was not refused")
	}
	for hop.Held() > 0 {
		p.Give(nil, claim, 5*time.Second, false)
	}
	if !p.Take(nil, claim, 6*time.Second) || p.Take(nil, claim, 6*time.Second) {
		t.Error("a suspended account does not get exactly one unit")
	}
	if p.Give(nil, claim, 7*time.Second, true); hop.Suspended() {
		t.Error("progress did not end the suspension")
	}
	hop.Suspend()
	if p.Take(nil, claim, time.Minute); hop.Suspended() {
		t.Error("a long rest did not end the suspension")
	}
}

func TestStocksAndLeasesKeepAnEighthAtMost(t *testing.T) {
	const limit = 1024
	p := newPool(Rules{Limit: limit})
	var account Account
	stocks, leases := make([]Stock, 200), make([]Lease, 200)
	for i := range stocks {
		claim := Claim{From: &account, Units: 1}
		if !p.Take(&stocks[i], claim, 0) {
			t.Fatal("an idle pool refused a unit")
		}
		if !p.Keep(&leases[i]) {
			p.Give(&stocks[i], claim, 0, true)
		}
	}
	if out := p.Out(); out == 0 || out > limit/8 || !p.Stocked() {
		t.Errorf("%d units are cached", out)
	}
	for i := range stocks {
		p.Flush(&stocks[i], 0)
		p.EndLease(&leases[i], &account, 0)
	}
	if p.Out() != 0 || account.Held() != 0 {
		t.Errorf("%d units are still out, %d of them the account's", p.Out(), account.Held())
	}
}

// A lost wake-up would hang this test.
func TestConcurrentClaimsAllEndAndNeverExceedTheLimit(t *testing.T) {
	for _, limit := range []int64{3, 256} {
		p := newPool(Rules{Limit: limit})
		var accounts [4]Account
		var held atomic.Int64
		wake := func(woken Woken) {
			for _, owner := range owners(woken) {
				owner.(chan struct{}) <- struct{}{}
			}
		}
		var all sync.WaitGroup
		for seed := range uint64(8) {
			all.Go(func() {
				random, stock, turn := rand.New(rand.NewPCG(seed, 0)), new(Stock), make(chan struct{}, 1)
				for range 2000 {
					claim := Claim{From: &accounts[random.IntN(2)], To: &accounts[2+random.IntN(2)], Units: 1}
					if !p.Take(stock, claim, 0) {
						wake(p.Wait(&Waiter{Claim: claim, Owner: turn}, 0))
						<-turn
					}
					if held.Add(1) > limit {
						t.Error("the limit is exceeded")
					}
					held.Add(-1)
					wake(p.Give(stock, claim, 0, true))
				}
				wake(p.Flush(stock, 0))
			})
		}
		if all.Wait(); p.Out() != 0 || p.Waiting() != 0 {
			t.Errorf("%d units are out and %d claims wait", p.Out(), p.Waiting())
		}
	}
}

func TestQueueServesHoldersInTurn(t *testing.T) {
	type element struct {
		name string
		link list.Link[element]
	}
	var q Queue[byte, element]
	for _, name := range []string{"a1", "a2", "a3", "b1", "c1", "c2"} {
		e := &element{name: name}
		q.Push(name[0], &e.link, e)
	}
	if q.Len() != 6 || q.Holders() != 3 || q.LenOf('a') != 3 || q.First('c').name != "c1" || q.First('d') != nil {
		t.Error("the queue miscounts")
	}
	var order []string
	for e := q.Turn(); e != nil; e = q.Turn() {
		q.Remove(e.name[0], &e.link)
		order = append(order, e.name)
	}
	if want := []string{"a1", "b1", "c1", "a2", "c2", "a3"}; !slices.Equal(order, want) {
		t.Errorf("the order is %v, want %v", order, want)
	}
}
