//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/mlx5/mlx5test"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// The model is of use only if the vendor's library, as it comes, works on it.
func TestVendorLibraryOnModel(t *testing.T) {
	const addr, source, sink, inbox = 0x7000_0000, 0, 8192, 16384
	s := buildVendor(t).start(t, mlx5test.Options{}, 7, addr)
	spec := uverbs.QPSpec{Sends: 4, Recvs: 4, Inline: 100}
	a, b := s.newQP(spec), s.newQP(spec)
	connect(s, 0, b)
	connect(s, 1, a)
	key := s.newWindow(1)
	run := func(qp int, want []verbs.Completion, batch ...request) {
		t.Helper()
		s.arm()
		s.adapter.Step()
		s.send(qp, batch)
		s.adapter.Step()
		s.takeEvent()
		if got := s.poll(8); !slices.Equal(got, want) {
			t.Fatalf("got %+v, want %+v", got, want)
		}
	}
	random := rand.NewChaCha8([32]byte{})
	var write request
	for round := range 300 { // past the last of a window's 256 keys
		size, short := 1+round*13, round%101
		_, _ = random.Read(s.data[source:][:size+100])
		key = key&^0xff | (key+1)&0xff
		write = request{id: 3, op: verbs.OpWrite, size: size, key: s.key, remote: verbs.Remote{Addr: addr + sink, Key: key}}
		s.recv(1, []request{{id: 1, offset: inbox, size: 100, key: s.key}})
		run(1, []verbs.Completion{{ID: 2, QP: b}}, request{id: 2, op: verbs.OpGrant, signal: true, offset: sink, size: size})
		run(0, []verbs.Completion{{ID: 1, QP: b, Bytes: uint32(short)}, {ID: 4, QP: a}},
			write, request{id: 4, signal: true, inline: round%2 == 0, offset: size, size: short, key: s.key})
		run(1, []verbs.Completion{{ID: 5, QP: b}}, request{id: 5, op: verbs.OpRevoke, signal: true})
		if !bytes.Equal(s.data[sink:][:size], s.data[source:][:size]) || !bytes.Equal(s.data[inbox:][:short], s.data[size:][:short]) {
			t.Fatalf("round %d: the data is wrong", round)
		}
	}
	run(0, []verbs.Completion{{ID: 3, QP: a, Status: verbs.RemoteAccess, Vendor: 0x93}}, write)
}

// Random scripts go through libmlx5 and through the provider. After each step
// these must agree byte for byte: driver data (less ring addresses), every ring
// and doorbell record, the writes to registers, the data moved, and the decoded
// completions. Two things are arranged for that: plainDoorbells, and the number
// of sends that libmlx5 is asked for (see vendorSends).
func TestAgainstVendorLibrary(t *testing.T) {
	program := buildVendor(t)
	seen, steps := map[verbs.Status]bool{}, 2500
	if testing.Short() {
		steps = 300
	}
	for seed, o := range []mlx5test.Options{
		{}, {}, {CQEVersion0: true}, {Generation: mlx5test.WrappedOnly}, {Generation: mlx5test.WriteOnly, CQEVersion0: true},
	} {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			const entries = 200
			our := newOurs(t, o, entries)
			s := &script{
				T: t, Rand: rand.New(rand.NewPCG(uint64(seed), 0)), seen: seen,
				sides: [2]side{our, program.start(t, o, entries, our.addr, plainDoorbells...)},
			}
			s.run(steps)
		})
	}
	if len(seen) != 15 && !t.Failed() && !testing.Short() {
		t.Errorf("the scripts reached only the statuses %v", seen)
	}
}

// vendorSends returns what libmlx5 must be asked for to make a send ring of that
// many blocks. It allows each request room for a window entry and inline data
// together, where we allow for the larger of the two.
func vendorSends(blocks int, inline uint32) uint32 {
	return uint32(blocks) / ((192 + max(16, (inline+4+15)&^15) + 63) / 64)
}

type script struct {
	*testing.T
	*rand.Rand
	sides   [2]side
	seen    map[verbs.Status]bool
	live    []*queue // in connected pairs
	created int
	windows int
	events  int
	id      uint64
}

// A queue is what the script knows of a queue pair.
type queue struct {
	index          int
	number         uint32
	peer           *queue
	spec           uverbs.QPSpec
	sends, recvs   []uint64 // outstanding
	unfilled       int      // receives that no send was posted for
	failed         bool
	window         int
	granted        bool
	sink           verbs.Remote
	sinkSize       int
	sinceSignalled int
}

func (s *script) our() *setup { return s.sides[0].base() }

// both does one thing on each side, lets the adapters work, and compares.
func (s *script) both(what string, f func(side) any) {
	s.Helper()
	var results [2]string
	var views [2][]mlx5test.View
	for i, side := range s.sides {
		result := f(side)
		b := side.base()
		b.adapter.Step()
		results[i] = fmt.Sprintf("%v %q", result, b.adapter.Trace())
		views[i] = append(b.adapter.Views(), mlx5test.View{Name: "data", Memory: b.data})
	}
	if results[0] != results[1] {
		s.Fatalf("%s:\nours    %s\nlibmlx5 %s", what, results[0], results[1])
	}
	for i, ours := range views[0] {
		if theirs := withoutAtomicMask(ours.Memory, views[1][i].Memory); !bytes.Equal(ours.Memory, theirs) {
			at := 0
			for at < min(len(ours.Memory), len(theirs)) && ours.Memory[at] == theirs[at] {
				at++
			}
			at &^= 63
			s.Fatalf("%s: %s differs at %#x:\nours    %.64x\nlibmlx5 %.64x", what, ours.Name, at, ours.Memory[at:], theirs[at:])
		}
	}
	if s.Failed() {
		s.FailNow()
	}
}

// withoutAtomicMask returns libmlx5's ring with the one intended difference taken
// out: its binds name the atomic bit in their mask, and ours do not. The mask of a
// bind can outlast the start of its entry, which a later entry overwrites.
func withoutAtomicMask(ours, theirs []byte) []byte {
	const maskAt, theirMask, atomic = 24, 0x203c6041, 1 << 21
	if len(ours) != len(theirs) || bytes.Equal(ours, theirs) {
		return theirs
	}
	theirs = bytes.Clone(theirs)
	for at := maskAt; at+8 <= len(theirs); at += 64 {
		if tail := binary.BigEndian.Uint32(theirs[at+4:]); tail&0xffffff == theirMask&0xffffff && binary.BigEndian.Uint32(ours[at+4:]) == tail&^atomic {
			copy(theirs[at+4:], ours[at+4:at+8])
		}
	}
	return theirs
}

func (s *script) do(what string, f func(side)) {
	s.Helper()
	s.both(what, func(side side) any {
		f(side)
		return nil
	})
}

func (s *script) run(steps int) {
	s.do("start", func(side side) { _, _ = rand.NewChaCha8([32]byte{}).Read(side.base().data) })
	for range steps {
		for len(s.live) < 4 {
			s.newPair()
		}
		switch q, dice := s.live[s.IntN(len(s.live))], s.IntN(1000); {
		case dice < 2 || q.failed && dice < 300:
			s.destroyPair(q)
		case dice < 4:
			s.do("fail", func(side side) { side.modify(q.index, abi.StateError, abi.MaskState, 0) })
		case dice < 25:
			syndromes := []uint8{1, 2, 4, 6, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x22, 0x77}
			syndrome := syndromes[s.IntN(len(syndromes))]
			s.do("spoil", func(side side) { side.base().fabric.FailNext(q.number, syndrome) })
		case dice < 450:
			s.send(q)
		case dice < 650:
			s.recv(q)
		case dice < 720:
			s.do("arm", side.arm)
		case dice < 780 && s.events < s.our().adapter.Events():
			s.events++
			s.do("event", side.takeEvent)
		default:
			s.poll()
		}
	}
}

func (s *script) newPair() {
	a, b := s.newQueue(), s.newQueue()
	a.peer, b.peer = b, a
	s.do("connect", func(side side) {
		connect(side, a.index, b.number)
		connect(side, b.index, a.number)
	})
}

func (s *script) newQueue() *queue {
	q := &queue{index: s.created, window: s.windows, spec: uverbs.QPSpec{
		Sends: 4 + s.Uint32N(12), Recvs: 1 + s.Uint32N(20), Inline: []uint32{0, 64, 156, 220}[s.IntN(4)],
	}}
	s.created, s.windows, s.live = s.created+1, s.windows+1, append(s.live, q)
	s.both("create", func(side side) any {
		spec := q.spec
		if _, vendor := side.(*theirs); vendor {
			views := s.our().adapter.Views()
			ring := len(views[len(views)-2].Memory)
			recvRing := 64
			for recvRing < 16*int(spec.Recvs) {
				recvRing *= 2
			}
			spec.Sends = vendorSends((ring-recvRing)/64, spec.Inline)
			q.spec.Sends = min(q.spec.Sends, spec.Sends)
		}
		q.number, q.sink.Key = side.newQP(spec), side.newWindow(q.index)
		return [2]uint32{q.number, q.sink.Key}
	})
	return q
}

func (s *script) destroyPair(q *queue) {
	for _, q := range []*queue{q, q.peer} {
		s.do("destroy", func(side side) { side.destroy(q.index) })
		s.live = slices.DeleteFunc(s.live, func(other *queue) bool { return other == q })
	}
}

func (s *script) request(size int) request {
	s.id++
	return request{id: s.id, offset: s.IntN(dataSize - size), size: size, key: s.our().key}
}

func (s *script) recv(q *queue) {
	var batch []request
	for n := 1 + s.IntN(8); n > 0 && len(q.recvs) < int(q.spec.Recvs); n-- {
		r := s.request(600 + s.IntN(4000))
		batch, q.recvs, q.unfilled = append(batch, r), append(q.recvs, r.id), q.unfilled+1
	}
	if len(batch) > 0 {
		s.do(fmt.Sprintf("recv %+v", batch), func(side side) { side.recv(q.index, batch) })
	}
}

func (s *script) send(q *queue) {
	var batch []request
	for n, turned := 1+s.IntN(5), false; n > 0 && len(q.sends) < int(q.spec.Sends); n-- {
		r := s.request(s.IntN([]int{2, 50, 230, 601}[s.IntN(4)]))
		r.inline = r.size <= int(q.spec.Inline) && s.IntN(3) > 0
		switch dice := s.IntN(1000); {
		case dice < 150 && !turned: // a window is aimed once between posts
			r, turned = s.turnWindow(q), true
		case dice < 500 && q.peer.granted || dice == 999:
			r.op, r.remote = verbs.OpWrite, q.peer.sink
			r.remote.Addr += uint64(s.IntN(max(1, q.peer.sinkSize-r.size)))
		case q.peer.unfilled > 0 || dice == 998:
			q.peer.unfilled--
		default:
			continue
		}
		if q.sinceSignalled++; s.IntN(3) == 0 || q.sinceSignalled == int(q.spec.Sends) {
			r.signal, q.sinceSignalled = true, 0
		}
		batch, q.sends = append(batch, r), append(q.sends, r.id)
	}
	if len(batch) > 0 {
		s.do(fmt.Sprintf("send %+v", batch), func(side side) { side.send(q.index, batch) })
	}
}

func (s *script) turnWindow(q *queue) request {
	r := s.request(600 + s.IntN(4000))
	r.op, r.window = verbs.OpRevoke, q.window
	if q.granted = !q.granted; q.granted {
		r.op, q.sinkSize = verbs.OpGrant, r.size
		q.sink = verbs.Remote{Addr: s.our().addr + uint64(r.offset), Key: q.sink.Key&^0xff | (q.sink.Key+1)&0xff}
	}
	return r
}

func (s *script) poll() {
	var done []verbs.Completion
	n := 1 + s.IntN(12)
	s.both("poll", func(side side) any {
		done = side.poll(n)
		return done
	})
	for _, c := range done {
		s.seen[c.Status] = true
		q := s.live[slices.IndexFunc(s.live, func(q *queue) bool { return q.number == c.QP })]
		q.failed = q.failed || c.Status != verbs.Success
		if i := slices.Index(q.sends, c.ID); i >= 0 {
			q.sends = q.sends[i+1:]
		} else if len(q.recvs) > 0 && q.recvs[0] == c.ID {
			q.recvs = q.recvs[1:]
		} else {
			s.Fatalf("%+v is for no outstanding request", c)
		}
	}
}
