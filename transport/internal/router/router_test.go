package router

import (
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/share"
	"github.com/lnetgo/lnetgo/wire"
)

// heapMemory counts the bytes that are mapped on each NUMA node.
type heapMemory map[int]int

func (m heapMemory) Map(size, numaNode int) ([]byte, func() error, error) {
	m[numaNode] += size
	return make([]byte, size), func() error { m[numaNode] -= size; return nil }, nil
}

const start = time.Second

type rig struct {
	*Router
	cache  Cache
	memory heapMemory
}

func newRig(count int) *rig {
	memory := heapMemory{}
	return &rig{Router: New([Classes]int{count, count, count}, 0, memory), memory: memory}
}

func (r *rig) admit(from, to *Account, now time.Duration) *Transit {
	t := new(Transit)
	t.Owner = t
	admitWoken(r.Admit(t, &r.cache, 100, from, to, now), now)
	return t
}

func admitWoken(woken share.Woken, now time.Duration) {
	for woken.Any() {
		woken.Next().Owner.(*Transit).Admitted(now)
	}
}

// fill admits messages until one has to wait, and returns them all.
func (r *rig) fill(from func() *Account, to *Account) (held []*Transit, waiter *Transit) {
	for {
		t := r.admit(from(), to, start)
		if t.State() == Waiting {
			return held, t
		}
		held = append(held, t)
	}
}

func TestClassOfALength(t *testing.T) {
	for length, want := range map[int]int{0: 0, 1: 1, 4096: 1, 4097: 2, wire.MTU: 2} {
		if got := ClassOf(length); got != want {
			t.Errorf("%d bytes are of class %d, want %d", length, got, want)
		}
	}
}

func TestOneSenderOrNextHopLeavesRoomForOthers(t *testing.T) {
	greedy := new(Account)
	for name, test := range map[string]struct {
		from func() *Account
		most int
	}{
		"one sender":   {func() *Account { return greedy }, 16},
		"one next hop": {func() *Account { return new(Account) }, 32},
	} {
		r := newRig(64)
		held, waiter := r.fill(test.from, new(Account))
		if len(held) > test.most || len(held) < test.most/2 {
			t.Errorf("%s holds %d of 64 buffers, want up to %d", name, len(held), test.most)
		}
		if other := r.admit(new(Account), new(Account), start); other.State() != Receiving {
			t.Errorf("%s: another's message is in state %d", name, other.State())
		}
		for _, transit := range held[:2] {
			admitWoken(r.Release(transit, &r.cache, true, start), start)
		}
		if waiter.State() != Receiving {
			t.Errorf("%s: its waiting message is in state %d after two have left", name, waiter.State())
		}
	}
}

func TestStalledNextHopForfeitsOnlyAfterPatience(t *testing.T) {
	r := newRig(64)
	held, _ := r.fill(func() *Account { return new(Account) }, new(Account))
	held[0].Received(start)
	if r.Forfeits(held[0], start+2*time.Second) {
		t.Error("a pause of two seconds costs a message")
	}
	if !r.Forfeits(held[0], start+Patience) {
		t.Error("a stalled next hop keeps its buffer while a message waits")
	}
}

func TestMemoryIsTakenOnItsNUMANodeAndGivenBack(t *testing.T) {
	r := newRig(64)
	var held []*Transit
	distinct := map[*byte]bool{}
	for _, numaNode := range []int{0, 1, 1} {
		transit := r.admit(new(Account), new(Account), start)
		buffer, ok := r.Buffer(transit, &r.cache, 100, numaNode)
		if !ok && r.Grow(100, numaNode) == nil {
			buffer, _ = r.Buffer(transit, &r.cache, 100, numaNode)
		}
		held, distinct[&buffer[0]] = append(held, transit), true
	}
	if err := r.Trim(); err != nil || len(distinct) != 3 || r.memory[0] != 64*4096 || r.memory[1] != 64*4096 {
		t.Fatalf("%d buffers in use have the memory %v: %v", len(distinct), r.memory, err)
	}
	for _, transit := range held {
		r.Release(transit, &r.cache, true, start)
	}
	r.Flush(&r.cache, start, func(share.Woken) {})
	if out, _ := r.Usage(1); r.Trim() != nil || out+r.memory[0]+r.memory[1] != 0 {
		t.Errorf("%d buffers are out, and the memory is %v", out, r.memory)
	}
}

func TestHalfSentMessageDoesNotKeepASuspendedHopsOneBuffer(t *testing.T) {
	r, hop := newRig(64), new(Account)
	halfSent := r.admit(new(Account), hop, start)
	halfSent.To.Suspend()
	if other := r.admit(new(Account), hop, start); other.State() != Idle {
		t.Fatalf("a second message for a suspended hop is in state %d", other.State())
	}
	if r.Forfeits(halfSent, start+time.Second) || !r.Forfeits(halfSent, start+Patience) {
		t.Error("the buffer is not taken back at the end of the patience")
	}
}
