package list

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

type element struct{ link Link[element] }

func TestActsAsASlice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var q List[element]
		var plain []*element
		for range 40 {
			switch e, step := new(element), rapid.IntRange(0, 3).Draw(t, "step"); {
			case step == 0:
				q.PushFront(&e.link, e)
				plain = slices.Insert(plain, 0, e)
			case step == 1 || len(plain) == 0:
				q.PushBack(&e.link, e)
				plain = append(plain, e)
			case step == 2:
				if q.Pop() != plain[0] {
					t.Fatal("Pop took another")
				}
				plain = plain[1:]
			default:
				i := rapid.IntRange(0, len(plain)-1).Draw(t, "index")
				q.Remove(&plain[i].link)
				plain = slices.Delete(plain, i, i+1)
			}
			var got []*element
			for link := q.Front(); link != nil; link = link.Next() {
				got = append(got, link.Owner())
			}
			if !slices.Equal(got, plain) || q.Len() != len(plain) || len(plain) == 0 && q.Pop() != nil {
				t.Fatalf("the list has %d and says %d, want %d", len(got), q.Len(), len(plain))
			}
		}
	})
}
