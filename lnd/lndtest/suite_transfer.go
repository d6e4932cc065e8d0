package lndtest

import (
	"bytes"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// sizes straddle the points where backends change their method: socklnd's bulk
// connections and zero-copy, and o2iblnd's immediate messages.
var sizes = []int{0, 1, 927, 928, 929, 3975, 3976, 3977, 16<<10 - 1, 16 << 10, 16<<10 + 1, wire.MTU}

// fewSizes has one size for each method.
var fewSizes = []int{100, 2000, 70_001}

func testInfo(l *lab) {
	a, b := l.open(0), l.open(1)
	info := a.ni.Info()
	l.require(info.PeerCredits > 0 && info.Credits >= info.PeerCredits && info.NUMANode >= -1 && !info.Down && !info.Shared,
		"Info describes the interface", "%+v", info)
	var before map[string]uint64
	counting, counts := a.ni.(lnd.Counting)
	if counts {
		before = maps.Clone(counting.Counters())
	}
	b.gets(a.put(b, 1))
	l.require(a.ni.Info() == info, "Info does not change", "%+v became %+v", info, a.ni.Info())
	if !counts {
		return
	}
	after := counting.Counters()
	l.require(slices.Equal(slices.Sorted(maps.Keys(before)), slices.Sorted(maps.Keys(after))),
		"the set of counters is fixed", "%v became %v", before, after)
	for name, value := range after {
		l.require(strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789_") == "", "counters have snake_case names", "%q", name)
		l.require(!strings.HasSuffix(name, "_total") || value >= before[name], "totals only rise", "%s fell", name)
	}
}

func testMessageTypes(l *lab) {
	a, b := l.open(0), l.open(1)
	for _, pair := range [][2]*node{{a, b}, {b, a}} {
		from, to := pair[0], pair[1]
		put, get := from.message(to.id, wire.Put, 64), from.message(to.id, wire.Get, 0)
		ack, reply := from.message(to.id, wire.Ack, 0), from.message(to.id, wire.Reply, 64)
		put.Header.MatchBits, put.Header.HdrData, put.Header.Portal, put.Header.Offset = 1<<63|1, 1<<62|2, 63, 1<<31|3
		get.Header.MatchBits, get.Header.Portal, get.Header.Offset, get.Header.Length = 1<<63|4, 62, 1<<31|5, wire.MTU
		ack.Header.MatchBits, ack.Header.Length = 1<<63|6, 7
		put.Lone = true
		for _, tx := range []*lnd.Tx{put, get, ack, reply} {
			r := to.gets(from.send(tx))
			l.require(r.from == from.id, "From returns the last hop", "got %v, want %v", r.from, from.id)
			l.require(!r.direct, "a GET without a sink is not direct", "it is")
		}
	}
}

func testSizes(l *lab) {
	a, b := l.open(0), l.open(1)
	for _, size := range sizes {
		b.gets(a.put(b, size))
		a.gets(b.send(b.message(a.id, wire.Reply, size)))
	}
}

func testForwarded(l *lab) {
	a, b := l.open(0), l.open(1)
	for _, size := range fewSizes {
		tx := a.message(b.id, wire.Put, size)
		tx.Header.Src, tx.Header.SrcPID = wire.MustParseNID("192.0.2.1@tcp77"), wire.UserFlag|77
		tx.Header.Dst, tx.Header.DstPID = wire.MustParseNID("192.0.2.2@o2ib78"), wire.UserFlag|78
		r := b.gets(a.send(tx))
		l.require(r.from == a.id, "From returns the last hop, not the origin", "got %v, want %v", r.from, a.id)
	}
}

// scattered returns a Buffer of n bytes in separate, uneven pieces, some empty.
func scattered(n, piece int) lnd.Buffer {
	segments := [][]byte{nil}
	for k := 0; n > 0; k++ {
		size := min(n, []int{1, piece, 0, piece/3 + 1}[k%4])
		segments = append(segments, make([]byte, size))
		n -= size
	}
	return lnd.Gather(segments)
}

// use moves a message's payload into other memory.
func use(tx *lnd.Tx, memory lnd.Buffer) *lnd.Tx {
	lnd.Copy(memory, tx.Payload)
	tx.Payload = memory
	return tx
}

func testScatterGather(l *lab) {
	a, b := l.open(0), l.open(1)
	b.setAnswer(func(r *receive) { b.accept(r, scattered(int(r.header.PayloadLength), 333)) })
	// The largest has more pieces than one system call takes.
	for _, size := range append(slices.Clone(fewSizes), 300_000) {
		b.gets(a.send(use(a.message(b.id, wire.Put, size), scattered(size, 500))))
	}
}

func testTruncation(l *lab) {
	a, b := l.open(0), l.open(1)
	const guard = 64
	for _, size := range fewSizes {
		for _, keep := range []int{0, 1, size / 2, size - 1} {
			memory := make([]byte, keep+guard)
			b.setAnswer(func(r *receive) { b.accept(r, lnd.Bytes(memory[:keep])) })
			b.gets(a.put(b, size))
			l.require(bytes.Equal(memory[keep:], make([]byte, guard)), "Accept discards the rest of the payload",
				"bytes past the %d wanted of %d were written", keep, size)
		}
	}
	b.setAnswer(b.acceptAll)
	b.gets(a.put(b, 100), a.put(b, 70_001))
}

func testDrop(l *lab) {
	a, b := l.open(0), l.open(1)
	epoch := a.reaches(b)
	for _, size := range append(slices.Clone(fewSizes), 0) {
		b.setAnswer(b.drop)
		b.gets(a.put(b, size))
		b.setAnswer(b.acceptAll)
		next := a.put(b, size)
		b.gets(next)
		l.require(next.result.Epoch == epoch, "Drop discards the payload and keeps the connection", "epoch %d became %d", epoch, next.result.Epoch)
	}
}

func testLateAnswer(l *lab) {
	a, b, c := l.open(0), l.open(1), l.open(2)
	for _, size := range fewSizes {
		b.setAnswer(nil)
		s := a.put(b, size)
		r := b.arrival(s)
		// One peer's unanswered header does not hold up another's messages.
		b.setAnswer(b.acceptAll)
		b.gets(c.put(b, size))
		behind := a.put(b, size)
		time.Sleep(10 * time.Millisecond)
		l.require(*r.rx.Header() == r.header && r.rx.From() == r.from, "an Rx stays valid until it is answered", "it changed")
		b.release(b.acceptAll)
		b.gets(s, behind)
	}
}

// get sends a GET that offers its sink, and waits for the peer to hold the header.
func (n *node) get(from *node, sink lnd.Buffer) (*send, *receive) {
	n.t.Helper()
	tx := n.message(from.id, wire.Get, 0)
	tx.Sink, tx.Header.Length = sink, uint32(sink.Len())
	from.setAnswer(nil)
	s := n.send(tx)
	return s, from.arrival(s)
}

// reply answers a GET in the way that it asks for.
func (n *node) reply(r *receive, source lnd.Buffer) *send {
	tx := use(n.message(r.from, wire.Reply, source.Len()), source)
	if !r.direct {
		n.drop(r)
		return n.send(tx)
	}
	return n.sendWith(r.rx.Reply, tx)
}

// fetch runs a whole GET, direct if the backend takes the offer.
func (n *node) fetch(from *node, sink, source lnd.Buffer) {
	n.t.Helper()
	get, r := n.get(from, sink)
	var reply *send
	from.release(func(r *receive) { reply = from.reply(r, source) })
	from.setAnswer(from.acceptAll)
	n.succeeds(reply)
	result := n.succeeds(get)
	n.require(result.Replied == r.direct, "Replied is set if, and only if, the GET was direct", "direct %v, %+v", r.direct, result)
	if !r.direct {
		n.gets(reply)
		return
	}
	n.require(result.Length == sink.Len() && bytes.Equal(get.sink, content(reply.key, sink.Len())),
		"a direct GET stores the reply in Tx.Sink", "wrong bytes, or Length %d for %d", result.Length, sink.Len())
	n.gets(from.put(n, 1))
	n.locked(func() {
		if n.receives[reply.key] != nil {
			n.broken("no REPLY message is sent for a direct GET", "one arrived")
		}
	})
}

func testDirectGet(l *lab) {
	a, b := l.open(0), l.open(1)
	for _, size := range sizes[1:] {
		a.fetch(b, lnd.Bytes(make([]byte, size)), lnd.Bytes(make([]byte, size)))
	}
	b.fetch(a, scattered(70_001, 4096), scattered(70_001, 1000))
}

func testNoMatch(l *lab) {
	a, b := l.open(0), l.open(1)
	epoch := a.reaches(b)
	for _, size := range fewSizes {
		s, r := a.get(b, lnd.Bytes(make([]byte, size)))
		b.release(b.acceptAll)
		want := lnd.OK
		if r.direct {
			want = lnd.NoMatch
		}
		result := l.result(s)
		l.require(result.Status == want && !result.Replied, "Drop tells the sender of a direct GET, and no other, that nothing matched",
			"direct %v, %+v", r.direct, result)
	}
	l.require(a.reaches(b) == epoch, "a GET that matches nothing keeps the connection", "the epoch changed")
}

// registered returns memory outside the heap, registered if the NI can do that.
// The NI is closed and audited before it is unmapped.
func (n *node) registered(size int, peerWritable bool) (mem []byte, deregister func()) {
	page := os.Getpagesize()
	mem, err := syscall.Mmap(-1, 0, (size+page-1)/page*page, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		n.t.Fatal(err)
	}
	n.t.Cleanup(func() { _ = syscall.Munmap(mem) })
	registrar, ok := n.ni.(lnd.Registrar)
	if !ok {
		return mem, func() {}
	}
	err = registrar.Register(mem, peerWritable)
	n.require(err == nil, "Register takes whole pages outside the Go heap", "%v", err)
	return mem, func() {
		err := registrar.Deregister(mem)
		n.require(err == nil, "Deregister undoes Register", "%v", err)
	}
}

func testRegisteredMemory(l *lab) {
	a, b := l.open(0), l.open(1)
	for _, peerWritable := range []bool{false, true} {
		source, freeSource := a.registered(128<<10, peerWritable)
		arena, freeArena := b.registered(512<<10, peerWritable)
		var gaps [][]byte
		take := func(size int) []byte { // odd addresses, with untouched bytes between
			gaps = append(gaps, arena[:33])
			piece := arena[33:][:size]
			arena = arena[33+size:]
			return piece
		}
		for _, size := range fewSizes {
			whole := lnd.Bytes(take(size))
			b.setAnswer(func(r *receive) { b.accept(r, whole) })
			b.gets(a.send(use(a.message(b.id, wire.Put, size), lnd.Bytes(source[5:][:size]))))

			mixed := lnd.Gather([][]byte{take(size / 2), make([]byte, 10), take(size - size/2 - 10)})
			b.setAnswer(func(r *receive) { b.accept(r, mixed) })
			b.gets(a.send(use(a.message(b.id, wire.Put, size), lnd.Gather([][]byte{make([]byte, 7), source[:size-7]}))))

			b.setAnswer(b.acceptAll)
			b.fetch(a, lnd.Bytes(take(size)), lnd.Bytes(source[1:][:size]))
		}
		for _, gap := range append(gaps, arena) {
			l.require(bytes.Count(gap, []byte{0}) == len(gap), "a peer writes only to the destination of its transfer", "bytes around one changed")
		}
		freeSource()
		freeArena()
		// Once deregistered, it is ordinary memory.
		b.gets(a.send(use(a.message(b.id, wire.Put, 70_001), lnd.Bytes(source[:70_001]))))
	}
}

// burst has every pair send count messages at once, each pair on its own
// goroutine, and waits for them all.
func (l *lab) burst(count int, pairs ...[2]*node) {
	l.t.Helper()
	sends := make([][]*send, len(pairs))
	start := make(chan struct{})
	var senders sync.WaitGroup
	for k, pair := range pairs {
		senders.Go(func() {
			<-start
			for m := range count {
				sends[k] = append(sends[k], pair[0].put(pair[1], []int{8, 0, 2000, 300, 20_000}[m%5]))
			}
		})
	}
	close(start)
	senders.Wait()
	for k, pair := range pairs {
		pair[1].gets(sends[k]...)
	}
}

func testBothEndsAtOnce(l *lab) {
	for range 4 {
		a, b := l.open(0), l.open(1)
		l.burst(10, [2]*node{a, b}, [2]*node{b, a})
		a.close()
		b.close()
	}
}

func testManySenders(l *lab) {
	server := l.open(0)
	var pairs [][2]*node
	for k := 1; k < len(l.NIDs); k++ {
		n := l.open(k)
		pairs = append(pairs, [2]*node{n, server}, [2]*node{n, server}, [2]*node{n, server})
	}
	// That is more than any backend's credits, which only advise.
	l.burst(100, pairs...)
}

// testCallsFromCallbacks hangs on a backend that holds a lock during a callback.
func testCallsFromCallbacks(l *lab) {
	a, b := l.open(0), l.open(1)
	const each = 30
	var sends [2][]*send
	for k, pair := range [][2]*node{{a, b}, {b, a}} {
		from, to := pair[0], pair[1]
		var count atomic.Int32
		l.locked(func() {
			from.onCallback = func(string) {
				from.ni.Info()
				from.abort(to.id, l.lastID.Add(1))
				from.nudge(to.id)
				from.disconnect(wire.ProcessID{NID: l.NIDs[2], PID: wire.LustrePID})
				if m := count.Add(1); m <= each {
					s := from.put(to, fewSizes[m%3]/4)
					l.locked(func() { sends[k] = append(sends[k], s) })
				}
			}
		})
	}
	b.gets(a.put(b, 1))
	l.await("a handler may call the NI from inside its callbacks", func() bool { return len(sends[0]) == each && len(sends[1]) == each })
	b.gets(sends[0]...)
	a.gets(sends[1]...)
}
