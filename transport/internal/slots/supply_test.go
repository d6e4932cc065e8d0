package slots

import (
	"reflect"
	"testing"
)

func TestSuppliesShareNoPage(t *testing.T) {
	type object struct {
		next *object
		_    [192]byte
	}
	var supplies [2]Supply[object]
	made, owners := make(map[*object]bool), make(map[uintptr]int)
	for i := range 200 {
		o := supplies[i%2].New()
		if made[o] || o.next != nil {
			t.Fatalf("object %d is not new", i)
		}
		if made[o], o.next = true, o; i < len(supplies) {
			continue // it is in the Supply itself
		}
		page := reflect.ValueOf(o).Pointer() / PageSize
		if owner, ok := owners[page]; ok && owner != i%2 {
			t.Fatalf("object %d is on a page of the other supply", i)
		}
		owners[page] = i % 2
	}
}
