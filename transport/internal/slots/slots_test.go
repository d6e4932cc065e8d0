package slots

import (
	"slices"
	"testing"
)

func TestStaleIDsFindNothing(t *testing.T) {
	var serial Serial
	var table Table[int]
	first, stale := table.New(&serial)
	table.Free(stale)
	second, id := table.New(&serial)
	if second != first || id == stale {
		t.Fatal("the object is not reused, or has its old id")
	}
	if table.Find(id) != second {
		t.Error("the object is not found")
	}
	for _, wrong := range []uint64{0, stale, serial.Next(), id + 1, ^uint64(0)} {
		if table.Find(wrong) != nil {
			t.Errorf("%#x finds something", wrong)
		}
	}
}

func TestGenerationsWrap(t *testing.T) {
	serial := Serial{Shard: 200, Generation: 1<<32 - 3}
	var table Table[int]
	seen := map[uint64]bool{}
	for range 6 {
		object, id := table.New(&serial)
		if seen[id] || table.Find(id) != object || ShardOf(id) != 200 {
			t.Fatalf("id %#x is not new, not found, or of another shard", id)
		}
		seen[id] = true
		if table.Free(id); table.Find(id) != nil {
			t.Fatalf("id %#x is found after Free", id)
		}
	}
}

func TestFreeWhileVisitingThenTrim(t *testing.T) {
	var serial Serial
	var table Table[uint64]
	var ids, visited []uint64
	for range 2 * keptWhenIdle {
		object, id := table.New(&serial)
		*object, ids = id, append(ids, id)
	}
	table.Trim()
	for object := range table.All() {
		visited = append(visited, *object)
		table.Free(*object)
	}
	if table.Trim(); !slices.Equal(visited, ids) || table.Len() != 0 || table.slots != nil {
		t.Errorf("visited %d of %d; %d are left in %d slots", len(visited), len(ids), table.Len(), len(table.slots))
	}
	if table.New(&serial); table.Find(ids[0]) != nil {
		t.Error("an id from before Trim finds something")
	}
}
