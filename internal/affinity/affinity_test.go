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
