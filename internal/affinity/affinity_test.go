package affinity

import (
	"slices"
	"testing"
)

func TestParseCPUs(t *testing.T) {
	if got, err := ParseCPUs("8, 0-2,1\n"); err != nil || !slices.Equal(got, []int{0, 1, 2, 8}) {
		t.Errorf("got %v, %v", got, err)
	}
	for _, list := range []string{"", "3-1", "-1", "0-99999999", "a", "1,"} {
		if got, err := ParseCPUs(list); err == nil {
			t.Errorf("%q gave %v", list, got)
		}
	}
}

func FuzzParseCPUs(f *testing.F) {
	f.Add("8, 0-2,1\n")
	f.Fuzz(func(t *testing.T, list string) {
		if cpus, err := ParseCPUs(list); err == nil && (len(cpus) == 0 || !slices.IsSorted(cpus) || cpus[0] < 0 || cpus[len(cpus)-1] >= maxCPUs) {
			t.Errorf("%q gave %v", list, cpus)
		}
	})
}
