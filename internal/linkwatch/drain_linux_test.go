package linkwatch

import (
	"fmt"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
)

func TestWaitingEventsShareOneListing(t *testing.T) {
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	events, err := subscribe()
	if err != nil {
		t.Fatal(err)
	}
	defer events.Close()
	for i := range 5 {
		host.IP(t, fmt.Sprintf("addr add 192.0.2.%d/32 dev lo", i+1))
	}
	if !awaitEvents(events) {
		t.Fatal("no event came")
	}
	if err := events.SetReadDeadline(time.Now().Add(50 * time.Millisecond)); err != nil || awaitEvents(events) {
		t.Errorf("events were left for a second listing: %v", err)
	}
}
