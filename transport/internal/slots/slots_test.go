package slots

import (
	"slices"
	"testing"
)

func TestIDsAreNeverReused(t *testing.T) {
	var serial Serial
	var table Table[int]
	first, stale := table.New(&serial)
	*first = 7
	table.Free(stale)
	second, id := table.New(&serial)
	if second != first || *second != 0 || id == stale {
		t.Fatalf("the object is not reused, not zero (%d), or has its old id", *second)
	}
	alias := serial.Alias(id)
	if table.Find(id) != second || table.At(alias) != second {
		t.Error("the object is not found")
	}
	for _, wrong := range []uint64{0, stale, alias, id + 1, ^uint64(0)} {
		if table.Find(wrong) != nil {
			t.Errorf("%#x finds something", wrong)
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
