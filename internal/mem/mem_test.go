package mem

import (
	"math"
	"os"
	"slices"
	"testing"
)

func TestAllocGivesZeroedWholePages(t *testing.T) {
	for _, size := range []int{1, os.Getpagesize(), 2<<20 - 1, 2 << 20, 2<<20 + 1} {
		p, err := Alloc(size, AnyNode)
		if err != nil {
			t.Fatal(err)
		}
		whole := p.WholePages()
		if extra := len(whole) - size; cap(p.Bytes()) != size || len(whole)%os.Getpagesize() != 0 || extra < 0 || extra >= os.Getpagesize() {
			t.Errorf("Alloc(%d) gave %d bytes in pages of %d", size, cap(p.Bytes()), len(whole))
		}
		if slices.Max(whole) != 0 {
			t.Errorf("Alloc(%d) is not zeroed", size)
		}
		whole[len(whole)-1] = 1
		if !p.Contains(whole) || !p.Contains(whole[len(whole)-1:]) || p.Contains(whole[:0]) || p.Contains(make([]byte, 1)) {
			t.Error("Contains is wrong at an edge")
		}
		for range 2 {
			if err := p.Close(); err != nil {
				t.Error(err)
			}
		}
	}
}

func TestAllocRefusesImpossibleSizes(t *testing.T) {
	for _, size := range []int{-1, 0, math.MaxInt, math.MaxInt / 4} {
		if _, err := Alloc(size, AnyNode); err == nil {
			t.Errorf("Alloc(%d) succeeded", size)
		}
	}
}
