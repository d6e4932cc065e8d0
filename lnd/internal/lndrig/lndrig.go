// Package lndrig drives single NIs by hand, for the tests of packages lndtest and
// fault. It is for use inside a synctest bubble.
package lndrig

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// An End is an NI that accepts every payload, answers direct GETs, and writes
// its callbacks down as text. A message is known by its match bits.
type End struct {
	lnd.NI
	ID wire.ProcessID

	t    *testing.T
	mu   sync.Mutex
	log  []string
	last lnd.Result
}

// Open opens a listening NI with a timeout of 10 s, until the test ends.
func Open(t *testing.T, d lnd.Driver, nid string) *End {
	t.Helper()
	e := &End{t: t, ID: wire.ProcessID{NID: wire.MustParseNID(nid), PID: wire.LustrePID}}
	ni, err := d.Open(t.Context(), lnd.Config{NID: e.ID.NID, PID: e.ID.PID, Listen: true, Timeout: 10 * time.Second}, e)
	if err != nil {
		t.Fatal(err)
	}
	e.NI = ni
	t.Cleanup(func() { _ = ni.Close() })
	return e
}

// Tx returns a PUT of size bytes, or a GET for them.
func (e *End) Tx(to wire.ProcessID, kind wire.MsgType, id uint64, size int) *lnd.Tx {
	tx := &lnd.Tx{ID: id, Peer: to, Header: wire.Header{Type: kind, Src: e.ID.NID, Dst: to.NID, MatchBits: id}}
	if kind == wire.Get {
		tx.Sink, tx.Header.Length = lnd.Bytes(make([]byte, size)), uint32(size)
	} else {
		tx.Payload, tx.Header.PayloadLength = lnd.Bytes(make([]byte, size)), uint32(size)
	}
	return tx
}

// Put sends a small PUT.
func (e *End) Put(to *End, id uint64) { e.Send(e.Tx(to.ID, wire.Put, id, 8)) }

// Take returns and forgets the callbacks so far, once all is still.
func (e *End) Take() []string {
	synctest.Wait()
	e.mu.Lock()
	defer e.mu.Unlock()
	log := e.log
	e.log = nil
	return log
}

// Expect checks what Take returns.
func (e *End) Expect(want ...string) {
	e.t.Helper()
	if got := e.Take(); !slices.Equal(got, want) {
		e.t.Fatalf("%v saw [%s], want [%s]", e.ID.NID, strings.Join(got, "; "), strings.Join(want, "; "))
	}
}

// Last returns the result of the latest send.
func (e *End) Last() lnd.Result {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.last
}

func (e *End) note(format string, args ...any) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.log = append(e.log, fmt.Sprintf(format, args...))
}

// Arrived notes "got ID".
func (e *End) Arrived(rx lnd.Rx) {
	h := *rx.Header()
	e.note("got %d", h.MatchBits)
	if rx.Direct() {
		rx.Reply(e.Tx(rx.From(), wire.Reply, 100+h.MatchBits, int(h.Length)))
	} else {
		rx.Accept(1<<32+h.MatchBits, lnd.Bytes(make([]byte, h.PayloadLength)))
	}
}

// Received notes failures alone.
func (e *End) Received(_ uint64, r lnd.Result) {
	if r.Status != lnd.OK {
		e.note("received %v", r.Status)
	}
}

// Sent notes "ID STATUS", with a question mark if it may have arrived.
func (e *End) Sent(tx *lnd.Tx, r lnd.Result) {
	doubt := ""
	if r.MayHaveArrived {
		doubt = "?"
	}
	e.note("%d %v%s", tx.ID, r.Status, doubt)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.last = r
}

// PathChanged notes "responsive", "silent" or "lost STATUS".
func (e *End) PathChanged(_ wire.ProcessID, state lnd.PathState, r lnd.Result) {
	e.note("%s", [...]string{"responsive", "silent", "lost " + r.Status.String()}[state])
}

// LinkChanged notes "link true" or "link false".
func (e *End) LinkChanged(up bool) { e.note("link %v", up) }
