package parallel

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestEachKeepsToItsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began, ended := time.Now(), make([]time.Duration, 5)
		Each([]time.Duration{3, 1, 1, 2, 2}, 2, func(i int, length time.Duration) {
			time.Sleep(length)
			ended[i] = time.Since(began)
		})
		if want := []time.Duration{3, 1, 2, 4, 5}; !slices.Equal(ended, want) {
			t.Errorf("the calls ended at %v, want %v", ended, want)
		}
	})
}
