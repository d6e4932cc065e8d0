package offheap

import (
	"os"
	"testing"
)

func TestMapAndHolds(t *testing.T) {
	for _, size := range []int{1, 2 << 20} {
		mem, err := Map(size)
		if err != nil || len(mem) < size || len(mem)%os.Getpagesize() != 0 {
			t.Fatalf("Map(%d) gave %d bytes, %v", size, len(mem), err)
		}
		mem[len(mem)-1] = 1
		if middle := mem[1:3]; !Holds(middle, mem[2:]) || Holds(middle, mem[3:]) || Holds(middle, mem) || Holds(middle, nil) {
			t.Error("Holds is wrong at an edge")
		}
		if err := Unmap(mem); err != nil {
			t.Error(err)
		}
	}
}
