package lndtest

import (
	"errors"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/wire"
)

// neverLeaves checks a send that can have no connection.
func (l *lab) neverLeaves(s *send, rule string, want ...lnd.Status) lnd.Result {
	l.t.Helper()
	r := l.result(s)
	l.require(slices.Contains(want, r.Status) && !r.MayHaveArrived, rule, "got %v %+v, want %v that cannot have arrived", r.Status, r, want)
	return r
}

// never checks that a state has not been reported for a peer.
func (n *node) never(peer wire.ProcessID, state lnd.PathState, rule string) {
	n.t.Helper()
	var reported bool
	n.locked(func() { reported = n.reported(peer, state, 0) })
	n.require(!reported, rule, "%v reported it of %v", n.id, peer)
}

func (n *node) loses(peer wire.ProcessID, epoch uint64, rule string) {
	n.t.Helper()
	n.await(rule, func() bool { return n.reported(peer, lnd.Lost, epoch) })
}

// backlog sends more than a socket's buffers hold to a node that has stopped
// reading, and waits until the first header is there.
func (n *node) backlog(to *node) (sends []*send) {
	n.t.Helper()
	to.setAnswer(nil)
	sends = append(sends, n.put(to, wire.MTU))
	to.arrival(sends[0])
	for range 11 {
		sends = append(sends, n.put(to, wire.MTU))
	}
	return sends
}

func testClient(l *lab) {
	server, client := l.open(0), l.open(1, asClient(4001))
	const rule = "Send never dials a peer whose PID has the user flag"
	l.neverLeaves(server.put(client, 8), rule, lnd.RemoteDropped)

	r := server.gets(client.put(server, 8))
	l.require(r.from == client.id, "From returns the last hop", "got %v, want %v", r.from, client.id)
	// Whatever their size, answers travel on what the client opened.
	var last *send
	for _, size := range fewSizes {
		last = server.put(client, size)
		client.gets(last)
		server.gets(client.put(server, size))
	}
	server.fetch(client, lnd.Bytes(make([]byte, 70_001)), lnd.Bytes(make([]byte, 70_001)))

	client.close()
	server.loses(client.id, last.result.Epoch, "Lost is reported when the peer closes")
	// Of several connections, each may take one message before its own end is seen.
	const maxConnections = 128
	late := server.put(client, 8)
	for tries := 0; tries < maxConnections && l.result(late).MayHaveArrived; tries++ {
		late = server.put(client, 8)
	}
	l.neverLeaves(late, rule, lnd.RemoteDropped)
}

func testSharedNID(l *lab) {
	server, owner := l.open(0), l.open(1)
	first, second := l.open(1, asClient(4001)), l.open(1, asClient(4002))
	l.require(first.ni.Info().Shared, "Info.Shared reports that a listening node owns the NID", "it is false")
	epochs := map[*node]uint64{}
	for _, n := range []*node{first, second, owner} {
		epochs[n] = n.reaches(server)
	}
	for _, n := range []*node{first, second, owner} {
		n.gets(server.put(n, 2000))
	}
	first.close()
	server.loses(first.id, 0, "Lost is reported when the peer closes")
	for _, n := range []*node{second, owner} {
		l.require(n.reaches(server) == epochs[n], "processes at one NID have connections of their own", "%v lost its own", n.id)
	}
	second.gets(server.put(second, 8))
	second.reaches(owner)
}

func testNobodyListening(l *lab) {
	a := l.open(0)
	deaf := l.open(1, func(c *lnd.Config) { c.Listen = false })
	for _, peer := range []wire.ProcessID{deaf.id, {NID: l.NIDs[2], PID: wire.LustrePID}} {
		var epoch uint64
		for range 2 {
			tx := a.message(peer, wire.Put, 8)
			tx.Probe = true
			r := l.neverLeaves(a.send(tx), "a dial that is refused is a ConnectError", lnd.ConnectError)
			var cause *lnd.Error
			l.require(errors.As(r.Err, &cause) && cause.Stage == lnd.StageConnect, "the cause names the stage", "%v", r.Err)
			l.require(r.Epoch > epoch, "a probe dials at once, in an epoch higher than those before", "%d follows %d", r.Epoch, epoch)
			epoch = r.Epoch
		}
		a.never(peer, lnd.Lost, "Lost is only for an epoch that had a connection")
	}
	late := l.open(2)
	tx := a.message(late.id, wire.Put, 8)
	tx.Probe = true
	late.gets(a.send(tx))
	// A node that does not listen is still answered.
	a.gets(deaf.put(a, 8))
	a.reaches(deaf)
}

func testAllow(l *lab) {
	server := l.open(0, func(c *lnd.Config) { c.Allow = wire.MustParseNIDList(l.NIDs[1].String()) })
	friend, stranger := l.open(1), l.open(2)
	server.gets(friend.put(server, 8))
	l.neverLeaves(stranger.put(server, 8), "only the NIDs in Allow may connect", lnd.Rejected, lnd.ConnectError)
	server.gets(friend.put(server, 8))
}

func testRestart(l *lab) {
	a := l.open(0)
	var last uint64
	for round := range 3 {
		b := l.open(1)
		if round == 1 {
			b.reaches(a)
		}
		epoch := a.reaches(b)
		l.require(epoch > last, "an epoch is higher than those before it", "%d follows %d", epoch, last)
		last = epoch
		b.close()
		b.never(a.id, lnd.Lost, "Close does not report Lost")
		a.loses(b.id, epoch, "Lost is reported when the peer closes")
	}
}

func testNudge(l *lab) {
	a, b := l.open(0), l.open(1)
	// Had Nudge dialled, b would have a connection to lose.
	a.nudge(b.id)
	time.Sleep(50 * time.Millisecond)
	a.close()
	time.Sleep(50 * time.Millisecond)
	b.never(a.id, lnd.Lost, "Nudge never dials")

	a = l.open(0)
	epoch := a.reaches(b)
	for range 20 {
		a.nudge(b.id)
		time.Sleep(time.Millisecond)
	}
	l.require(a.reaches(b) == epoch, "Nudge sends something harmless", "the epoch changed")
	var arrivals int
	l.locked(func() { arrivals = len(b.receives) })
	l.require(arrivals == 2, "Nudge sends something harmless", "%d messages arrived, of 2", arrivals)
}

func testDisconnect(l *lab) {
	a, b, c := l.open(0), l.open(1), l.open(2)
	a.disconnect(b.id) // of nothing
	epoch, bystander := a.reaches(b), a.reaches(c)
	l.require(epoch != bystander, "an epoch is higher than those before it on the same NI", "two peers have %d", epoch)
	theirs := b.reaches(a)
	sends := a.backlog(b)
	a.disconnect(b.id)
	a.loses(b.id, epoch, "Disconnect ends the epoch without waiting for unsent data")
	for _, s := range sends {
		r := l.result(s)
		l.require(r.Status != lnd.Canceled, "Disconnect fails messages as if the timeout had passed", "%+v", r)
	}
	// The header that b holds is still good for an answer.
	b.release(b.acceptAll)
	l.await("an Rx stays valid even if its connection fails", b.idle)
	b.loses(a.id, theirs, "Lost is reported when the peer disconnects")
	next := a.reaches(b)
	l.require(next > bystander, "an epoch is higher than those before it on the same NI", "%d follows %d", next, bystander)
	l.require(a.reaches(c) == bystander, "Disconnect concerns one peer", "another's epoch changed")
}

func testOpened(l *lab) {
	const rule = "Opened is reported at both ends when an epoch gets its first connection"
	asks := func(c *lnd.Config) { c.ReportOpened = true }
	a, b, c := l.open(0, asks), l.open(1, asks), l.open(2)
	first := a.reaches(b)
	l.await(rule, func() bool { return a.reported(b.id, lnd.Opened, first) && b.reported(a.id, lnd.Opened, 0) })
	a.disconnect(b.id)
	a.loses(b.id, first, "Disconnect ends the epoch")
	b.loses(a.id, 0, "Lost is reported when the peer disconnects")
	next := a.reaches(b)
	l.await(rule, func() bool { return a.reported(b.id, lnd.Opened, next) })
	c.reaches(a)
	c.never(a.id, lnd.Opened, "Opened is reported only if Config.ReportOpened is set")
}

func testPausedReader(l *lab) {
	a, b := l.open(0), l.open(1)
	a.reaches(b)
	sends := a.backlog(b)
	for range 4 {
		time.Sleep(200 * time.Millisecond)
		a.nudge(b.id)
	}
	a.never(b.id, lnd.Silent, "a peer that acknowledges but does not read is not silent")
	b.release(b.drop)
	b.gets(sends...)
}

func testTimeout(l *lab) {
	a, b := l.open(0, func(c *lnd.Config) { c.Timeout = time.Second }), l.open(1)
	epoch := b.reaches(a)
	b.setAnswer(nil)
	var sends []*send
	for range 12 {
		sends = append(sends, a.put(b, wire.MTU))
	}
	failed := false
	for _, s := range sends {
		l.await("Timeout bounds a transfer that makes no progress", func() bool { return s.done })
		status := s.result.Status
		l.require(status != lnd.Canceled && status != lnd.Unexpected, "a timeout has a status that says whose fault it was", "%v", status)
		failed = failed || status != lnd.OK
	}
	b.release(b.acceptAll)
	if failed {
		a.loses(b.id, 0, "Lost is reported when a connection times out")
		b.loses(a.id, epoch, "Lost is reported when the peer disconnects")
	}
	b.reaches(a)
}

func testLink(l *lab) {
	a, b := l.open(0), l.open(1)
	epoch := a.reaches(b)
	linkIs := func(up bool) func() bool {
		return func() bool { return len(a.links) > 0 && a.links[len(a.links)-1] == up }
	}
	func() {
		l.SetLink(l.t, a.id.NID, false)
		defer l.SetLink(l.t, a.id.NID, true)
		l.await("LinkChanged reports that the link is down", linkIs(false))
		a.loses(b.id, epoch, "after reporting the link down, the backend ends every epoch")
		l.neverLeaves(a.put(b, 8), "a send on a link that is down is LocalDropped", lnd.LocalDropped)
	}()
	l.await("LinkChanged reports that the link is up", linkIs(true))
	a.reaches(b)
}

func testSilence(l *lab) {
	a, b := l.open(0), l.open(1)
	epoch := a.reaches(b)
	var s *send
	func() {
		l.SetCut(l.t, b.id.NID, true)
		defer l.SetCut(l.t, b.id.NID, false)
		a.nudge(b.id)
		s = a.put(b, 8)
		l.await("a path on which nothing is acknowledged is Silent", func() bool {
			return a.reported(b.id, lnd.Silent, 0) || a.reported(b.id, lnd.Lost, epoch)
		})
	}()
	// An adapter may have given the connection up meanwhile.
	l.await("Responsive withdraws Silent, and what waited arrives", func() bool {
		return a.reported(b.id, lnd.Responsive, 0) && b.receives[s.key] != nil || a.reported(b.id, lnd.Lost, epoch)
	})
	a.reaches(b)
}
