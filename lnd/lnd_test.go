package lnd_test

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/lnetgo/lnetgo/lnd"
)

// drawWindow returns a window on a random split of some bytes, and the plain
// slice that holds the same memory.
func drawWindow(t *rapid.T) (lnd.Buffer, []byte) {
	memory := rapid.SliceOfN(rapid.Byte(), 0, 40).Draw(t, "bytes")
	var segments [][]byte
	for rest := memory; len(rest) > 0 || len(segments) == 0; {
		n := rapid.IntRange(0, len(rest)).Draw(t, "segment")
		segments, rest = append(segments, rest[:n]), rest[n:]
	}
	b := lnd.Gather(segments)
	for range 2 {
		offset := rapid.IntRange(0, len(memory)).Draw(t, "offset")
		n := len(memory) - offset - rapid.IntRange(0, len(memory)-offset).Draw(t, "cut")
		b, memory = b.Slice(offset, n), memory[offset:][:n]
	}
	return b, memory
}

func TestBufferActsAsASlice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		b, plain := drawWindow(t)
		var visited []byte
		for rest := b; rest.Len() > 0; rest = rest.Skip(len(rest.First())) {
			if len(rest.First()) == 0 {
				t.Fatal("First is empty")
			}
			visited = append(visited, rest.First()...)
		}
		if b.Len() != len(plain) || !bytes.Equal(visited, plain) {
			t.Fatalf("visited %v of length %d, want %v", visited, b.Len(), plain)
		}

		other, otherPlain := drawWindow(t)
		n := min(len(plain), len(otherPlain))
		around := plain[:cap(plain)]
		want := bytes.Clone(around)
		copy(want[:len(plain)], otherPlain)
		copied := []func() int{
			func() int { return b.CopyFrom(otherPlain) },
			func() int { return other.CopyTo(plain) },
			func() int { return lnd.Copy(b, other) },
		}[rapid.IntRange(0, 2).Draw(t, "way")]()
		if copied != n || !bytes.Equal(around, want) {
			t.Fatalf("copied %d to give %v, want %d and %v", copied, around, n, want)
		}
	})
}

func TestBufferSliceOutOfRange(t *testing.T) {
	for _, c := range [][2]int{{-1, 1}, {0, -1}, {0, 5}, {4, 1}, {5, 0}} {
		func() {
			defer func() {
				if recover() == nil {
					t.Errorf("Slice(%d, %d) of 4 bytes did not panic", c[0], c[1])
				}
			}()
			lnd.Bytes(make([]byte, 4, 8)).Slice(c[0], c[1])
		}()
	}
}

func TestBufferAndQueueDoNotAllocate(t *testing.T) {
	segments, flat, tx := [][]byte{make([]byte, 3), make([]byte, 5)}, make([]byte, 8), new(lnd.Tx)
	var q lnd.Queue
	if n := testing.AllocsPerRun(10, func() {
		lnd.Copy(lnd.Gather(segments).Skip(1), lnd.Bytes(flat))
		q.Push(tx)
		q.Pop()
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func TestQueueActsAsASlice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var queues [2]lnd.Queue
		var plain [2][]*lnd.Tx
		for id := range uint64(40) {
			k := rapid.IntRange(0, 1).Draw(t, "queue")
			q, list := &queues[k], &plain[k]
			take := func(at int, got *lnd.Tx) {
				var want *lnd.Tx
				if at >= 0 && at < len(*list) {
					want = (*list)[at]
					*list = slices.Delete(*list, at, at+1)
				}
				if got != want {
					t.Fatalf("took %v, want %v", got, want)
				}
			}
			switch rapid.IntRange(0, 5).Draw(t, "step") {
			case 0:
				take(0, q.Pop())
			case 1:
				wanted := rapid.Uint64Range(0, id).Draw(t, "id")
				take(slices.IndexFunc(*list, func(tx *lnd.Tx) bool { return tx.ID == wanted }), q.Remove(wanted))
			case 2:
				q.Take(&queues[1-k])
				*list, plain[1-k] = append(*list, plain[1-k]...), nil
			default:
				*list = append(*list, &lnd.Tx{ID: id})
				q.Push((*list)[len(*list)-1])
			}
			var got []*lnd.Tx
			for tx := q.Front(); tx != nil; tx = q.After(tx) {
				got = append(got, tx)
			}
			if !slices.Equal(got, *list) || q.Len() != len(got) {
				t.Fatalf("the queue holds %d and says %d, want %d", len(got), q.Len(), len(*list))
			}
		}
	})
}

func TestStatusNames(t *testing.T) {
	for s := lnd.OK; s <= lnd.Unexpected; s++ {
		if got, err := lnd.ParseStatus(strings.ToUpper(s.String())); got != s || err != nil {
			t.Errorf("%v parses as %v, %v", s, got, err)
		}
	}
	for s, want := range map[lnd.Status]string{
		lnd.Rejected: "connection_rejected", lnd.LocalTimeout: "local_timeout", lnd.NetworkTimeout: "network_timeout",
		lnd.Unexpected: "unexpected", 200: "status_200",
	} {
		if s.String() != want {
			t.Errorf("got %v, want %s", s, want)
		}
	}
	if _, err := lnd.ParseStatus("late"); err == nil || !strings.Contains(err.Error(), "remote_timeout") {
		t.Errorf("the error does not list the statuses: %v", err)
	}
}

func TestError(t *testing.T) {
	err := &lnd.Error{Stage: lnd.StageOpen, Err: lnd.ErrInUse, Cure: "use another"}
	if err.Error() != "open: NID is in use; use another" || !errors.Is(err, lnd.ErrInUse) {
		t.Errorf("got %v", err)
	}
}
