package transport_test

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
)

// A duo is a server and a client that has discovered it, in a synctest bubble.
type duo struct {
	*transporttest.Network
	t              *testing.T
	server, client *transport.Node

	mu     sync.Mutex
	events []transport.Event
}

// onDuos runs a test on tcp, on o2ib, and with one node as both ends.
func onDuos(t *testing.T, test func(*testing.T, *duo)) {
	for _, net := range []string{"tcp", "o2ib", "lo"} {
		t.Run(net, func(t *testing.T) { onDuo(t, net, transport.Config{}, test) })
	}
}

// onDuo gives both nodes the configuration.
func onDuo(t *testing.T, net string, c transport.Config, test func(*testing.T, *duo)) {
	synctest.Test(t, func(t *testing.T) {
		d := &duo{Network: transporttest.NewNetwork(), t: t}
		defer d.Close()
		if net == "lo" {
			d.client = d.Start(c)
			d.server = d.client
		} else {
			d.client = d.Start(c, net)
			c.Listen = true
			d.server = d.Start(c, net)
		}
		if _, err := d.client.Discover(t.Context(), d.server.ID().NID); err != nil {
			t.Fatal(err)
		}
		test(t, d)
	})
}

func (d *duo) record(e *transport.Event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.events = append(d.events, *e)
}

// attach posts a buffer at the server, by default for PUTs and with its events recorded.
func (d *duo) attach(b transport.Buffer) transport.BufferID {
	d.t.Helper()
	if b.Portal = testPortal; b.Handler == nil {
		b.Handler = d.record
	}
	if b.Options&transport.OpGet == 0 {
		b.Options |= transport.OpPut
	}
	id, err := d.server.Attach(b)
	if err != nil {
		d.t.Fatal(err)
	}
	return id
}

func (d *duo) request(data []byte) transport.Request {
	return transport.Request{Target: d.server.ID(), Portal: testPortal, Data: data, Ack: true}
}

// A flight is an operation that counts its completions.
type flight struct {
	transport.Op
	ended chan struct{}
}

func launch(t *testing.T, start func(*transport.Op) error, r transport.Request) *flight {
	t.Helper()
	f := &flight{ended: make(chan struct{})}
	f.Request, f.Done = r, func(*transport.Op) { close(f.ended) } // a second call panics
	if err := start(&f.Op); err != nil {
		t.Fatal(err)
	}
	return f
}

func (d *duo) put(text string) *flight {
	d.t.Helper()
	return launch(d.t, d.client.StartPut, d.request([]byte(text)))
}

// over reports whether the operation ends without any time passing.
func (f *flight) over() bool {
	synctest.Wait()
	select {
	case <-f.ended:
		return true
	default:
		return false
	}
}

func (f *flight) expect(t *testing.T, length int, err error) {
	t.Helper()
	if !f.over() {
		t.Fatal("the operation has not ended")
	}
	if f.Length != length || !errors.Is(f.Err, err) {
		t.Fatalf("the operation ended with %d, %v; want %d, %v", f.Length, f.Err, length, err)
	}
}

func (f *flight) expectWaiting(t *testing.T) {
	t.Helper()
	if f.over() {
		t.Fatalf("the operation ended with %d, %v", f.Length, f.Err)
	}
}

func (d *duo) takeEvents() []transport.Event {
	synctest.Wait()
	d.mu.Lock()
	defer d.mu.Unlock()
	events := d.events
	d.events = nil
	return events
}

// describeEvent gives, for example, "PUT 3/5 at 8 unlinked".
func describeEvent(e transport.Event) string {
	text := fmt.Sprintf("%v %d/%d at %d", e.Kind, e.Length, e.Requested, e.Offset)
	if e.Kind == transport.EventUnlink {
		text = "UNLINK"
	}
	if e.Tag != nil {
		text = fmt.Sprint(e.Tag, ": ", text)
	}
	if e.Err != nil {
		text += " failed"
	}
	if e.Unlinked {
		text += " unlinked"
	}
	return text
}

func (d *duo) expectEvents(want ...string) {
	d.t.Helper()
	var got []string
	for _, e := range d.takeEvents() {
		got = append(got, describeEvent(e))
	}
	if !slices.Equal(got, want) {
		d.t.Fatalf("the events are %q, want %q", got, want)
	}
}

func expectError(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s gave %v, want %v", what, got, want)
	}
}
