package cm

import (
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const (
	start = time.Second
	port  = 987
)

var addrA, addrB = netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("10.0.0.2")

// A node is a Manager with its Host. What it sends has been through the codec.
type node struct {
	*Manager
	t        testing.TB
	out      []rocewire.CM
	requests []*owner
	qpn      uint32
}

type owner struct {
	*Conn
	t           testing.TB
	established bool
	err         error
}

func (o *owner) Established() {
	if o.established || o.err != nil {
		o.t.Fatal("established twice, or after the end")
	}
	o.established = true
}

func (o *owner) Ended(err error) {
	if o.err != nil {
		o.t.Fatalf("ended with %v, and then with %v", o.err, err)
	}
	o.err = err
}

func newNode(t testing.TB, addr netip.Addr) *node {
	n := &node{t: t}
	n.Manager = New(addr, n, rand.New(rand.NewPCG(uint64(addr.As4()[3]), 0)))
	return n
}

func (n *node) Send(_ netip.Addr, m *rocewire.CM) {
	if c := n.conns[m.LocalID]; m.Kind == rocewire.REJ && c != nil && c.Reply.Kind == rocewire.REP {
		n.t.Fatal("a REJ follows a REP")
	}
	var mad [rocewire.MADSize]byte
	var sent rocewire.CM
	m.Encode(&mad)
	_ = sent.Decode(mad[:])
	n.out = append(n.out, sent)
}

func (n *node) Requested(c *Conn) uint16 {
	if uint16(c.Request.Service) != port {
		return rocewire.ReasonNoListener
	}
	o := &owner{Conn: c, t: n.t}
	c.Owner, n.requests = o, append(n.requests, o)
	return 0
}

func (n *node) dial(now time.Duration, to netip.Addr) *owner {
	o := &owner{t: n.t}
	n.qpn++
	o.Conn = n.Dial(now, &rocewire.CM{QPN: n.qpn, Request: rocewire.Request{
		Service: rocewire.TCPService | port, Src: netip.AddrPortFrom(n.addr, 1023), Dst: to, MTU: 1024,
	}}, o)
	return o
}

func (n *node) accept(now time.Duration, o *owner) {
	n.qpn++
	o.Accept(now, n.qpn, verbs.Params{}, func() {})
}

// sent returns what has been sent, which must be of those kinds.
func (n *node) sent(kinds ...rocewire.CMKind) (out []rocewire.CM) {
	n.t.Helper()
	if out, n.out = n.out, nil; !slices.EqualFunc(out, kinds, func(m rocewire.CM, k rocewire.CMKind) bool { return m.Kind == k }) {
		n.t.Fatalf("sent %+v, want %#x", out, kinds)
	}
	return out
}

// pass gives the peer the one message that has been sent, and returns it.
func (n *node) pass(to *node, kind rocewire.CMKind) *rocewire.CM {
	n.t.Helper()
	m := &n.sent(kind)[0]
	to.Receive(start, n.addr, m)
	return m
}

// settle lets time pass until nothing is due, and returns when that is.
func (n *node) settle() (now time.Duration) {
	for n.Deadline() != 0 {
		now = n.Deadline()
		n.Tick(now)
	}
	return now
}

func (n *node) wantEmpty() {
	n.t.Helper()
	if len(n.conns)+len(n.Manager.requests)+len(n.queues)+len(n.timed)+len(n.halfOpen) != 0 || n.halfOpens != 0 || n.lingering != 0 {
		n.t.Fatalf("left over: %+v", n.Manager)
	}
}

func connect(t *testing.T) (a, b *node, dialler, acceptor *owner) {
	a, b = newNode(t, addrA), newNode(t, addrB)
	dialler = a.dial(start, addrB)
	a.pass(b, rocewire.REQ)
	b.accept(start, b.requests[0])
	b.pass(a, rocewire.REP)
	a.pass(b, rocewire.RTU)
	return a, b, dialler, b.requests[0]
}

func TestRepeatedMessages(t *testing.T) {
	a, b := newNode(t, addrA), newNode(t, addrB)
	dialler := a.dial(start, addrB)
	req := a.pass(b, rocewire.REQ)
	a.Tick(a.Deadline())
	a.pass(b, rocewire.REQ)
	b.pass(a, rocewire.MRA)
	b.accept(start, b.requests[0])
	rep := b.pass(a, rocewire.REP)
	a.sent(rocewire.RTU) // and lost
	b.Tick(b.Deadline())
	b.pass(a, rocewire.REP)
	rtu := a.pass(b, rocewire.RTU)
	if !dialler.established || len(b.requests) != 1 || !b.requests[0].established || rep.Transaction != req.Transaction || rtu.Transaction != req.Transaction {
		t.Fatalf("%+v, %+v", dialler, b.requests)
	}
	b.Receive(start, addrA, req)
	b.sent()

	dialler.Close(start)
	dreq := a.pass(b, rocewire.DREQ)
	b.sent(rocewire.DREP) // and lost
	a.Tick(a.Deadline())
	a.pass(b, rocewire.DREQ)
	if drep := b.pass(a, rocewire.DREP); b.requests[0].err != verbs.ErrDisconnected || dreq.QPN != rep.QPN || drep.Transaction != dreq.Transaction {
		t.Errorf("%v after %+v", b.requests[0].err, dreq)
	}
	a.wantEmpty()
	b.wantEmpty()
}

func TestAbandonedDial(t *testing.T) {
	a, b := newNode(t, addrA), newNode(t, addrB)
	dialler := a.dial(start, addrB)
	a.pass(b, rocewire.REQ)
	dialler.Close(start)
	if rej := a.pass(b, rocewire.REJ); rej.Reason != rocewire.ReasonTimeout || rej.GUID != a.guid || !errors.Is(b.requests[0].err, verbs.ErrRejected) {
		t.Errorf("%+v gave %v", rej, b.requests[0].err)
	}
	b.wantEmpty()

	dialler = a.dial(start, addrB)
	if took := a.settle() - start; !errors.Is(dialler.err, verbs.ErrUnreachable) || took < 30*time.Second || took > 70*time.Second {
		t.Errorf("%v after %v", dialler.err, took)
	}
	a.wantEmpty()
}

func TestUnconfirmedReplyEndsInDisconnect(t *testing.T) {
	a, b := newNode(t, addrA), newNode(t, addrB)
	a.dial(start, addrB)
	a.pass(b, rocewire.REQ)
	b.accept(start, b.requests[0])
	if b.settle(); b.out[len(b.out)-1].Kind != rocewire.DREQ || b.requests[0].err == nil {
		t.Errorf("%v after %+v", b.requests[0].err, b.out)
	}
	b.wantEmpty()
}

func TestOnlyThePeerEndsAConnection(t *testing.T) {
	a, b, dialler, acceptor := connect(t)
	dialler.Close(start)
	dreq := a.sent(rocewire.DREQ)[0]
	b.Receive(start, netip.MustParseAddr("10.0.0.3"), &dreq)
	for _, change := range []func(*rocewire.CM){func(m *rocewire.CM) { m.QPN++ }, func(m *rocewire.CM) { m.LocalID++ }} {
		wrong := dreq
		change(&wrong)
		b.Receive(start, addrA, &wrong)
	}
	if b.sent(); acceptor.err != nil || b.Counters.Ignored != 3 {
		t.Errorf("%v, %+v", acceptor.err, b.Counters)
	}
}

func TestStaleQueuePair(t *testing.T) {
	a, b, _, acceptor := connect(t)
	a.qpn = 0
	a.dial(start, addrB)
	a.pass(b, rocewire.REQ)
	if out := b.sent(rocewire.DREQ, rocewire.REJ); out[1].Reason != rocewire.ReasonStale || acceptor.err != verbs.ErrDisconnected {
		t.Errorf("%+v, %v", out[1], acceptor.err)
	}
}

func TestBadRequests(t *testing.T) {
	for reason, change := range map[uint16]func(*rocewire.CM){
		rocewire.ReasonNoListener: func(m *rocewire.CM) { m.Service++ },
		rocewire.ReasonTransport:  func(m *rocewire.CM) { m.Transport = 1 },
		rocewire.ReasonBadGID:     func(m *rocewire.CM) { m.SrcGID = addrB },
		rocewire.ReasonBadMTU:     func(m *rocewire.CM) { m.MTU = 0 },
	} {
		a, b := newNode(t, addrA), newNode(t, addrB)
		dialler := a.dial(start, addrB)
		change(&a.out[0])
		a.pass(b, rocewire.REQ)
		b.pass(a, rocewire.REJ)
		if e, _ := errors.AsType[*verbs.ConnError](dialler.err); e == nil || e.Reason != int(reason) {
			t.Errorf("got %v, want reason %d", dialler.err, reason)
		}
		a.wantEmpty()
		b.wantEmpty()
	}
}

func TestStrangersAreBounded(t *testing.T) {
	b := newNode(t, addrB)
	for host := range byte(20) {
		a := newNode(t, netip.AddrFrom4([4]byte{10, 0, 1, host}))
		for range 2 * MaxHalfOpenPerAddress {
			a.dial(start, addrB)
			a.pass(b, rocewire.REQ)
		}
		if want := min(int(host+1)*MaxHalfOpenPerAddress, MaxHalfOpen); len(b.requests) != want {
			t.Fatalf("%d hosts have %d requests open, want %d", host+1, len(b.requests), want)
		}
	}
	if len(b.out) != AnswersPerSecond || b.Counters.Withheld == 0 {
		t.Errorf("%d answers in no time, and %+v", len(b.out), b.Counters)
	}
	for _, o := range b.requests {
		o.Close(start)
	}
	if b.Len() > MaxLingering {
		t.Errorf("%d connections linger", b.Len())
	}
	b.settle()
	b.wantEmpty()
}

// play has two managers dial, answer and close, while their messages are lost,
// repeated, reordered and changed. In the end they must hold nothing.
func play(t *testing.T, script []byte) {
	nodes, now := [2]*node{newNode(t, addrA), newNode(t, addrB)}, start
	var dials [2][]*owner
	for step := range slices.Chunk(script[:len(script)/3*3], 3) {
		i, a, b := step[0]&1, int(step[1]), step[2]
		n, peer := nodes[i], nodes[1-i]
		owners := slices.Concat(dials[i], n.requests)
		switch action := step[0] >> 1 % 12; {
		case action == 0:
			dials[i] = append(dials[i], n.dial(now, peer.addr))
		case action == 1:
			now += time.Duration(a) * 10 * time.Millisecond
			n.Tick(now)
		case action <= 5 && len(owners) > 0:
			switch o := owners[len(owners)-1-a%min(len(owners), 3)]; action {
			case 2, 3:
				n.accept(now, o)
			case 4:
				o.Confirm()
				o.Reject(now, rocewire.ReasonConsumer, nil)
			case 5:
				o.Close(now)
			}
		case len(n.out) > 0:
			var mad [rocewire.MADSize]byte
			var m rocewire.CM
			if n.out[len(n.out)-1-a%min(len(n.out), 3)].Encode(&mad); action == 6 {
				mad[a] = b
			}
			if m.Decode(mad[:]) == nil {
				peer.Receive(now, n.addr, &m)
			}
		}
	}
	for i, n := range nodes {
		for _, o := range slices.Concat(dials[i], n.requests) {
			o.Close(now)
		}
		n.settle()
		n.wantEmpty()
	}
}

func randomScript(seed byte) []byte {
	script := make([]byte, 600)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(script)
	return script
}

func TestAnyOrderOfEvents(t *testing.T) {
	for seed := range byte(200) {
		play(t, randomScript(seed))
	}
}

func FuzzManager(f *testing.F) {
	f.Add(randomScript(0)[:120])
	f.Fuzz(play)
}
