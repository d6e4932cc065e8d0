package rdma

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/wire"
)

// kernelStamp is an incarnation as a kernel makes them.
const kernelStamp = 1_790_000_000_000_000

// A script is a peer that does what the test says, right or wrong, straight on
// the verbs. It keeps no credits and no state of any transfer.
type script struct {
	*rig
	local    o2ibwire.Endpoint
	stack    verbs.Stack
	listener verbs.Listener
	recvs    uint64 // receive buffers of each new line
}

func (r *rig) script(nid wire.NID) *script {
	r.Helper()
	stack, err := r.openStack(nid.Addr())
	r.must(err)
	r.Cleanup(func() { _ = stack.Close() })
	listener, err := stack.Listen(netip.AddrPortFrom(nid.Addr(), DefaultPort))
	r.must(err)
	r.Cleanup(func() { _ = listener.Close() })
	return &script{r, o2ibwire.Endpoint{NID: nid, Stamp: kernelStamp}, stack, listener, 2*kernelDepth + 2}
}

// A line is one connection of a script.
type line struct {
	*script
	id      verbs.Conn
	request o2ibwire.Msg // the CONNREQ, if it was accepted
	remote  o2ibwire.Endpoint
	qp      verbs.QP
	region  verbs.Region
	memory  []byte // open to the peer's writes
	outbox  []byte
	inbox   chan *o2ibwire.Msg
	done    chan verbs.Status
}

// scriptSendID is the id of every send request, above those of the receives.
const scriptSendID = 1 << 20

func (s *script) newLine(id verbs.Conn) *line {
	s.Cleanup(func() { _ = id.Close() })
	return &line{script: s, id: id, inbox: make(chan *o2ibwire.Msg, 1024), done: make(chan verbs.Status, 1024)}
}

// start gives the line a queue pair, and a goroutine that fills inbox and done.
func (l *line) start() {
	l.Helper()
	const size = 128 << 10
	memory, err := l.stack.Alloc(2*size+int(l.recvs)*bufferSize, verbs.AnyNode)
	l.must(err)
	all := memory.Bytes()
	l.memory, l.outbox = all[:size], all[size:2*size]
	l.region, err = l.id.Device().Register(all, verbs.RemoteWrite)
	l.must(err)
	cq, err := l.id.Device().NewCQ(128+int(l.recvs), 0)
	l.must(err)
	l.qp, err = l.id.NewQP(verbs.QPConfig{CQ: cq, Sends: 64, Recvs: max(1, int(l.recvs))})
	l.must(err)
	buffer := func(i uint64) []byte { return all[2*size+i*bufferSize:][:bufferSize] }
	post := func(i uint64) { _ = l.qp.PostRecv([]verbs.Recv{{ID: i, Key: l.region.Key(), Data: buffer(i)}}) }
	for i := range l.recvs {
		post(i)
	}
	var poller sync.WaitGroup
	poller.Go(func() {
		for batch := make([]verbs.Completion, 1); cq.Arm() == nil; {
			switch n, _ := cq.Poll(batch); {
			case n == 0:
				_ = cq.Wait()
			case batch[0].ID >= scriptSendID:
				l.done <- batch[0].Status
			case batch[0].Status == verbs.Success:
				m := new(o2ibwire.Msg)
				data := bytes.Clone(buffer(batch[0].ID)[:batch[0].Bytes])
				if err := m.Decode(data); err != nil || !bytes.Equal(data[12:16], make([]byte, 4)) {
					l.Errorf("a message is malformed, or has a checksum: %v", err)
				}
				post(batch[0].ID)
				l.inbox <- m
			}
		}
	})
	l.Cleanup(func() {
		_ = l.id.Close()
		_ = cq.Close()
		poller.Wait()
		_ = l.region.Close()
		_ = memory.Close()
	})
}

func (s *script) encode(m *o2ibwire.Msg) []byte {
	s.Helper()
	b := make([]byte, bufferSize)
	size, err := m.Encode(b)
	s.must(err)
	return b[:size]
}

// connReq returns the request that a kernel would make.
func (s *script) connReq(to wire.NID) *o2ibwire.Msg {
	return &o2ibwire.Msg{Type: o2ibwire.ConnReq, Src: s.local, Dst: o2ibwire.Endpoint{NID: to}, Params: connParams(kernelDepth)}
}

func (s *script) resolve(to wire.NID) verbs.Conn {
	s.Helper()
	id, err := s.stack.Resolve(s.Context(), verbs.Route{Local: netip.AddrPortFrom(s.listener.Addr().Addr(), 0), Remote: netip.AddrPortFrom(to.Addr(), DefaultPort)})
	s.must(err)
	return id
}

// stall sends a request from a host that does not confirm, and waits for nothing.
func (s *script) stall(to wire.NID) {
	s.Helper()
	id, request := s.resolve(to), s.encode(s.connReq(to))
	cq, err := id.Device().NewCQ(2, 0)
	s.must(err)
	s.Cleanup(func() { _, _ = id.Close(), cq.Close() })
	_, err = id.NewQP(verbs.QPConfig{CQ: cq, Sends: 1, Recvs: 1})
	s.must(err)
	go func() { _, _ = id.Connect(s.Context(), verbs.Params{Data: request}) }()
}

// ask sends a connection request, and returns the CONNACK or the reject.
func (s *script) ask(to wire.NID, request []byte) (*line, *o2ibwire.Msg, *o2ibwire.Reject) {
	s.Helper()
	l := s.newLine(s.resolve(to))
	l.start()
	data, err := l.id.Connect(s.Context(), verbs.Params{Data: request, Retries: 5, RNRRetries: rnrRetries})
	if e, ok := errors.AsType[*verbs.ConnError](err); ok && e.Reason == verbs.ReasonConsumer {
		var reject o2ibwire.Reject
		s.must(reject.Decode(e.Data))
		return nil, nil, &reject
	}
	s.must(err)
	var ack o2ibwire.Msg
	s.must(ack.Decode(data))
	l.remote = ack.Src
	return l, &ack, nil
}

// dial connects to a node, and waits until the node can use the connection.
func (s *script) dial(to *node) *line {
	s.Helper()
	before := to.counter("accepts_total")
	l, _, reject := s.ask(to.nid, s.encode(s.connReq(to.nid)))
	if reject != nil {
		s.Fatalf("rejected: %+v", reject)
	}
	for deadline := time.Now().Add(patience); to.counter("accepts_total") == before && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	return l
}

// next waits for a connection request.
func (s *script) next() *line {
	s.Helper()
	timer := time.AfterFunc(patience, func() { _ = s.listener.Close() })
	defer timer.Stop()
	id, data, err := s.listener.Next()
	s.must(err)
	l := s.newLine(id)
	s.must(l.request.Decode(data))
	l.remote = l.request.Src
	return l
}

// accept answers with a proper CONNACK, after change has had its way with it.
func (l *line) accept(change func(*o2ibwire.Msg)) *line {
	l.Helper()
	ack := &o2ibwire.Msg{Type: o2ibwire.ConnAck, Src: l.local, Dst: l.remote, Params: l.request.Params}
	if change != nil {
		change(ack)
	}
	l.start()
	l.must(l.id.Accept(context.Background(), verbs.Params{Data: l.encode(ack), RNRRetries: 6}))
	return l
}

func (l *line) reject(r o2ibwire.Reject) {
	l.Helper()
	l.must(l.id.Reject(r.Bytes()))
	_ = l.id.Close()
}

// post runs one request. If the connection has ended, it is as good as flushed.
func (l *line) post(op verbs.Op, data []byte, to verbs.Remote) verbs.Status {
	l.Helper()
	request := verbs.Send{ID: scriptSendID, Op: op, Signal: true, Key: l.region.Key(), Data: l.outbox[:copy(l.outbox, data)], Remote: to}
	l.must(l.qp.PostSend([]verbs.Send{request}))
	select {
	case status := <-l.done:
		return status
	case <-l.id.Done():
	}
	select {
	case status := <-l.done:
		return status
	case <-time.After(300 * time.Millisecond):
		_ = l.id.Disconnect()
		return next(l.rig, "a flush", l.done)
	}
}

func (l *line) sendBytes(b []byte) verbs.Status {
	l.Helper()
	return l.post(verbs.OpSend, b, verbs.Remote{})
}

func (l *line) addressed(m o2ibwire.Msg) *o2ibwire.Msg {
	m.Src, m.Dst = l.local, l.remote
	return &m
}

func (l *line) send(m o2ibwire.Msg) {
	l.Helper()
	equal(l.rig, "the status of the script's "+m.Type.String(), l.sendBytes(l.encode(l.addressed(m))), verbs.Success)
}

// write writes to a sink that the node has named, at an offset that may be wrong.
func (l *line) write(sink o2ibwire.Descriptor, offset int, data []byte) verbs.Status {
	l.Helper()
	return l.post(verbs.OpWrite, data, verbs.Remote{Key: sink.Key, Addr: sink.Frags[0].Addr + uint64(offset)})
}

// expect returns the next message but for NOOPs, unless it is a NOOP that is wanted.
func (l *line) expect(kind o2ibwire.Type) *o2ibwire.Msg {
	l.Helper()
	for {
		m := next(l.rig, "a "+kind.String(), l.inbox)
		l.must(m.CheckOnConn(l.local, l.remote))
		if m.Type == kind || m.Type != o2ibwire.Noop {
			equal(l.rig, "the next message", m.Type, kind)
			return m
		}
	}
}

func (l *line) awaitDisconnect() {
	l.Helper()
	next(l.rig, "a disconnect", l.id.Done())
	if err := l.id.Err(); !errors.Is(err, verbs.ErrDisconnected) {
		l.Fatalf("the connection ended with %v, not a disconnect", err)
	}
}

// sink describes the start of the line's memory, in fragments of those lengths.
func (l *line) sink(lengths ...int) o2ibwire.Descriptor {
	remote := l.region.Remote(l.memory)
	d := o2ibwire.Descriptor{Key: remote.Key}
	for _, length := range lengths {
		d.Frags = append(d.Frags, o2ibwire.Fragment{Addr: remote.Addr, Length: uint32(length)})
		remote.Addr += uint64(length)
	}
	return d
}

func (l *line) immediate(payload []byte) o2ibwire.Msg {
	return o2ibwire.Msg{Type: o2ibwire.Immediate, Header: header(wire.Put, l.local.NID, l.remote.NID, len(payload)), Payload: payload}
}

const scriptCookie = 0xc00c1e

func (l *line) putReq(size int) o2ibwire.Msg {
	return o2ibwire.Msg{Type: o2ibwire.PutReq, Header: header(wire.Put, l.local.NID, l.remote.NID, size), Cookie: scriptCookie}
}

func (l *line) getReq(size int, sink o2ibwire.Descriptor) o2ibwire.Msg {
	return o2ibwire.Msg{Type: o2ibwire.GetReq, Header: header(wire.Get, l.local.NID, l.remote.NID, size), Cookie: scriptCookie, Sink: sink}
}

// offer starts a PUT that the node accepts into dst, and returns the PUT_ACK.
func (l *line) offer(to *node, dst []byte) (ack *o2ibwire.Msg, id uint64) {
	l.Helper()
	l.send(l.putReq(len(dst)))
	id = to.accept(dst)
	return l.expect(o2ibwire.PutAck), id
}

func putDone(ack *o2ibwire.Msg, status int) o2ibwire.Msg {
	return o2ibwire.Msg{Type: o2ibwire.PutDone, Cookie: ack.DstCookie, Status: int32(status)}
}

// pair returns a node at nidA, and a script's connection to it from nidB.
func (r *rig) pair() (*node, *line) {
	r.Helper()
	a := r.open(nidA)
	return a, r.script(nidB).dial(a)
}
