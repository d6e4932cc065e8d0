package portal

import (
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

const index = 10

func newTable() *Table { return New(Config{Stripes: 4, LazyMessages: 16, LazyBytes: 1 << 20}) }

func put(from *Account, bits uint64, length uint32) *Message {
	return &Message{Header: &wire.Header{Type: wire.Put, Portal: index, MatchBits: bits, PayloadLength: length}, Account: from}
}

// attach adds a buffer of 100 bytes with a handler.
func attach(table *Table, tag string, bits, ignore uint64, threshold int, before bool) (uint64, []Resolved) {
	return table.Attach(&Spec{
		Portal: index, MatchBits: bits, IgnoreBits: ignore, Data: lnd.Bytes(make([]byte, 100)),
		Threshold: threshold, Put: true, Handler: "a handler", Tag: tag,
	}, before, 0)
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s = %v, want %v", what, got, want)
	}
}

func TestOrderOfBuffers(t *testing.T) {
	table, from := newTable(), new(Account)
	attach(table, "third", 7, 0, 1, false)
	attach(table, "other bits", 8, 0, 1, false)
	attach(table, "second", 7, 0, 1, true)
	attach(table, "first", 0, 7, 1, false)
	equal(t, "a PUT that is too long", table.Match(put(from, 7, 101), 0), TooLong)
	for _, want := range []string{"first", "second", "third"} {
		m := put(from, 7, 10)
		equal(t, "outcome", table.Match(m, 0), Matched)
		equal(t, "buffer", m.Buffer.Tag, any(want))
		equal(t, "state", table.Finish(m), Delivering)
		equal(t, "its last event", m.Last, true)
		table.Delivered(m)
	}
	equal(t, "a fourth PUT", table.Match(put(from, 7, 10), 0), NoMatch)
	equal(t, "buffers left", table.Len(), 1)
}

func TestAddressesTakeTurnsAtAHandlerAndAFullQueuePushesBack(t *testing.T) {
	table, greedy, modest := newTable(), new(Account), new(Account)
	id, _ := attach(table, "", 7, 0, -1, false)
	running := put(greedy, 7, 0)
	table.Match(running, 0)
	table.Finish(running)
	for range MaxQueuedEvents {
		m := put(greedy, 7, 0)
		equal(t, "outcome", table.Match(m, 0), Matched)
		equal(t, "state", table.Finish(m), Queued)
	}
	deferred, latecomer := put(greedy, 7, 0), put(modest, 7, 0)
	equal(t, "one more from that address", table.Match(deferred, 0), Deferred)
	equal(t, "one from another", table.Match(latecomer, 0), Matched)
	table.Finish(latecomer)
	table.Unlink(id, new(Message))

	events := 1
	for ; !running.Last; events++ {
		next, resumed := table.Delivered(running)
		if resumed[0] != nil {
			equal(t, "resumed", resumed[0], deferred)
			table.Finish(deferred)
		}
		if running = next; running == latecomer && events > 2 {
			t.Errorf("the other address waited for %d events", events)
		}
	}
	equal(t, "events", events, MaxQueuedEvents+3)
	table.Delivered(running)
	equal(t, "buffers left", table.Len(), 0)
}

func TestLazyPortal(t *testing.T) {
	const timeout = 10 * time.Second
	table, greedy := newTable(), new(Account)
	table.SetLazy(index, &Filter{MatchBits: 7})
	equal(t, "a PUT that can never match", table.Match(put(greedy, 8, 1), 0), NoMatch)
	var waiting []*Message
	for m := put(greedy, 7, 1); table.Match(m, 0) == Waiting; m = put(greedy, 7, 1) {
		waiting = append(waiting, m)
	}
	equal(t, "one address's part of 16 places", len(waiting), 4)
	equal(t, "another's PUT", table.Match(put(new(Account), 7, 1), 0), Waiting)

	_, resolved := attach(table, "", 7, 0, 1, false)
	equal(t, "PUTs that a buffer for one takes", len(resolved), 1)
	equal(t, "the one", resolved[0], Resolved{waiting[0], Matched})
	_, expired := table.Deadline(waiting[1], timeout, timeout-1)
	equal(t, "expired early", expired, false)
	_, expired = table.Deadline(waiting[1], timeout, timeout)
	equal(t, "expired in time", expired, true)

	_, dropped := table.Close()
	equal(t, "PUTs that Close drops", len(dropped), 3)
	equal(t, "places and bytes still taken", table.lazy[0].Out()+table.lazy[1].Out(), 0)
}

func TestPutThatWasBeingCopiedDoesNotOvertakeOlderOnes(t *testing.T) {
	table, from := newTable(), new(Account)
	table.SetLazy(index, &Filter{MatchBits: 7})
	older, newer := put(from, 7, 1), put(from, 7, 1)
	table.Match(older, 0)
	table.StartCopy(older)
	table.EndCopy(older, true, 0)
	table.Match(newer, 0)
	equal(t, "the copy starts", table.StartCopy(newer), true)
	attach(table, "", 7, 0, -1, false)
	equal(t, "the newer, while the older is being stored", table.EndCopy(newer, true, 0), Deferred)
	table.Finish(older)
	_, resumed := table.Delivered(older)
	equal(t, "resumed", resumed[0], newer)
	equal(t, "its state", table.Finish(newer), Delivering)
}

func TestPayloadIsStoredAsItIsMatched(t *testing.T) {
	table, from, data := newTable(), new(Account), make([]byte, 6)
	spec := &Spec{Portal: index, MatchBits: 7, Data: lnd.Gather([][]byte{data[:1], data[1:]}), Threshold: 3, Put: true, Truncate: true, Handler: "a handler"}
	table.Attach(spec, false, 0)
	match := func(payload string, want Outcome) *Message {
		m := put(from, 7, uint32(len(payload)))
		m.Payload = []byte(payload)
		equal(t, "outcome", table.Match(m, 0), want)
		return m
	}
	first, second, third := match("ab", Notify), match("cd", Postponed), match("efg", Postponed)
	equal(t, "data", string(data), "abcdef")
	for _, pair := range [][2]*Message{{first, second}, {second, third}, {third, nil}} {
		equal(t, "its last event", pair[0].Last, pair[1] == nil)
		next, _ := table.Delivered(pair[0])
		equal(t, "next event", next, pair[1])
	}

	spec.Handler, spec.Threshold = nil, 1
	table.Attach(spec, false, 0)
	equal(t, "length", match("1234567", Stored).Length, 6)
	equal(t, "data", string(data), "123456")
	equal(t, "buffers left", table.Len(), 0)
}
