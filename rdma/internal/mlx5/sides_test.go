//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"testing"

	"github.com/lnetgo/lnetgo/internal/mem"
	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/mlx5"
	"github.com/lnetgo/lnetgo/rdma/internal/mlx5/mlx5test"
	"github.com/lnetgo/lnetgo/rdma/internal/provider"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A side is one library on a model adapter of its own, with one completion queue
// and one region. Queue pairs and windows are named by their order of creation.
type side interface {
	base() *setup
	newQP(uverbs.QPSpec) (number uint32)
	modify(qp int, state, mask, peer uint32)
	destroy(qp int)
	newWindow(qp int) (key uint32)
	send(qp int, batch []request)
	recv(qp int, batch []request)
	poll(n int) []verbs.Completion
	arm()
	takeEvent()
}

const (
	dataSize = 1 << 15
	vector   = 3
	ownLID   = 0x101 // of a fabric's first host
)

// setup is what the sides have in common.
type setup struct {
	t       testing.TB
	fabric  *mlx5test.Fabric
	adapter *mlx5test.Context
	data    []byte
	addr    uint64 // by which requests name data
	key     uint32
}

func (s *setup) base() *setup { return s }

func (s *setup) open(t testing.TB, o mlx5test.Options, p mlx5test.Process) {
	o.InfiniBand = true
	s.t, s.fabric = t, mlx5test.NewFabric(t)
	s.adapter = s.fabric.Host(o).OpenFor(p)
	s.adapter.Manual = true
}

func (s *setup) ok(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// A request is a Send or a Recv whose buffer is a part of the side's data.
type request struct {
	id             uint64
	op             verbs.Op
	signal, inline bool
	offset, size   int
	key            uint32
	remote         verbs.Remote
	window         int
}

// connect takes a queue pair to the state in which it sends, with no retries.
func connect(s side, qp int, peer uint32) {
	s.modify(qp, abi.StateInit, 0x39, 0)
	s.modify(qp, abi.StateRTR, 0x129181, peer)
	s.modify(qp, abi.StateRTS, 0x12e01, 0)
}

// ours is the provider.
type ours struct {
	setup
	x       *uverbs.Context
	cq      provider.CQ
	channel uverbs.Channel
	qps     []provider.QP
	windows []*provider.Window
}

func newOurs(t testing.TB, o mlx5test.Options, entries int) *ours {
	s := &ours{}
	s.open(t, o, nil)
	s.x = uverbs.New(s.adapter, abi.DriverMLX5)
	d, err := mlx5.Open(s.x, verbs.AnyNode)
	s.ok(err)
	pages, err := mem.Alloc(dataSize, verbs.AnyNode)
	s.ok(err)
	s.data, s.addr = pages.Bytes(), abi.Addr(pages.Bytes())
	mr, err := s.x.Register(s.data, s.addr, abi.AccessLocalWrite|abi.AccessWindowBind)
	s.ok(err)
	s.key = mr.Lkey
	s.channel, err = s.x.NewChannel()
	s.ok(err)
	s.cq, err = d.NewCQ(uverbs.CQSpec{Entries: uint32(entries), Vector: vector, Channel: s.channel})
	s.ok(err)
	t.Cleanup(func() {
		for i := range s.qps {
			s.destroy(i)
		}
		for _, c := range []interface{ Close() error }{s.cq, s.channel, d, s.x, pages} {
			s.ok(c.Close())
		}
	})
	return s
}

func (s *ours) newQP(spec uverbs.QPSpec) uint32 {
	q, err := s.cq.NewQP(spec)
	s.ok(err)
	s.qps = append(s.qps, q)
	return q.Number()
}

func (s *ours) modify(qp int, state, mask, peer uint32) {
	s.ok(s.x.ModifyQP(s.qps[qp].Handle(), &abi.QPAttr{
		QPState: state, QPAttrMask: mask, DestQPNum: peer, PortNum: 1, PathMTU: 5,
		QPAccessFlags: abi.AccessRemoteWrite, AHAttr: abi.AHAttr{PortNum: 1, Dlid: ownLID},
	}))
}

func (s *ours) destroy(qp int) {
	if s.qps[qp] != nil {
		s.ok(s.qps[qp].Close())
		s.qps[qp] = nil
	}
}

func (s *ours) newWindow(qp int) uint32 {
	mw, err := s.x.AllocWindow()
	s.ok(err)
	s.windows = append(s.windows, &provider.Window{QP: s.qps[qp], Key: mw.Rkey})
	return mw.Rkey
}

func (s *ours) send(qp int, batch []request) {
	var sends []verbs.Send
	for _, r := range batch {
		send := verbs.Send{ID: r.id, Op: r.op, Signal: r.signal, Inline: r.inline, Key: r.key, Data: s.data[r.offset:][:r.size], Remote: r.remote}
		if r.op == verbs.OpGrant {
			_, err := s.windows[r.window].Aim(send.Data, s.key)
			s.ok(err)
		}
		if r.op >= verbs.OpGrant {
			send.Window = s.windows[r.window]
		}
		sends = append(sends, send)
	}
	s.ok(s.qps[qp].PostSend(sends))
}

func (s *ours) recv(qp int, batch []request) {
	var recvs []verbs.Recv
	for _, r := range batch {
		recvs = append(recvs, verbs.Recv{ID: r.id, Key: r.key, Data: s.data[r.offset:][:r.size]})
	}
	s.ok(s.qps[qp].PostRecv(recvs))
}

func (s *ours) poll(n int) []verbs.Completion {
	batch := make([]verbs.Completion, n)
	n, err := s.cq.Poll(batch)
	s.ok(err)
	return batch[:n]
}

func (s *ours) arm() { s.ok(s.cq.Arm()) }

func (s *ours) takeEvent() {
	_, err := s.channel.Read(make([]byte, 8))
	s.ok(err)
	s.cq.Notified()
}
