//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"encoding/binary"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/rdma/internal/mlx5/mlx5test"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

type workload struct {
	name        string
	batch, size int
	inline      bool
	entryBlocks int
}

// BenchmarkPostAndPoll puts the provider beside libmlx5. One operation posts a
// batch of receives and one of sends, and polls their completions, which the loop
// itself forges. The registers are plain memory. Both are timed in processor time.
func BenchmarkPostAndPoll(b *testing.B) {
	const entries = 255
	program := buildVendor(b)
	for _, w := range []workload{
		{"1x4KiB", 1, 4096, false, 1},
		{"16x4KiB", 16, 4096, false, 1},
		{"1x184B-inline", 1, 184, true, 4},
		{"16x184B-inline", 16, 184, true, 4},
	} {
		b.Run(w.name, func(b *testing.B) {
			b.StopTimer()
			our := newOurs(b, mlx5test.Options{}, entries)
			vendor := program.start(b, mlx5test.Options{}, entries, our.addr, plainDoorbells...)
			for _, s := range []side{our, vendor} {
				connect(s, 0, s.newQP(uverbs.QPSpec{Sends: 64, Recvs: 64, Inline: 200}))
			}
			theirs := float64(vendor.call("bench", b.N, w.batch, w.size, bit(w.inline), w.entryBlocks)[0])
			b.ReportAllocs()
			ours := float64(postAndPoll(b, our, w))
			b.ReportMetric(ours/float64(b.N), "ns/op")
			b.ReportMetric(theirs/float64(b.N), "libmlx5-ns/op")
			b.ReportMetric(ours/theirs, "x-libmlx5")
		})
	}
}

func threadTime() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now)
	return now.Nano()
}

// postAndPoll is the twin of bench in testdata/driver.c.
func postAndPoll(b *testing.B, s *ours, w workload) (nanoseconds int64) {
	q, ring := s.qps[0], s.adapter.Views()[0].Memory
	sends, recvs, done := make([]verbs.Send, w.batch), make([]verbs.Recv, w.batch), make([]verbs.Completion, w.batch+1)
	for i := range sends {
		sends[i] = verbs.Send{ID: uint64(i), Signal: i == w.batch-1, Inline: w.inline, Key: s.key, Data: s.data[:w.size]}
		recvs[i] = verbs.Recv{ID: uint64(i), Key: s.key, Data: s.data[:4096]}
	}
	var produced, posted uint32
	number, size := q.Number(), uint32(len(ring)/64)
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	b.StartTimer()
	start := threadTime()
	for range b.N {
		if q.PostRecv(recvs) != nil || q.PostSend(sends) != nil {
			b.Fatal("cannot post")
		}
		posted += uint32(w.batch * w.entryBlocks)
		for i := range done {
			e, last := (*[64]byte)(ring[produced&(size-1)*64:]), (posted-uint32(w.entryBlocks))<<16
			if i < w.batch {
				last |= 2 << 4
			}
			if produced&size != 0 {
				last |= 1
			}
			binary.BigEndian.PutUint32(e[56:], 0x0a<<24|number)
			binary.BigEndian.PutUint32(e[60:], last)
			produced++
		}
		if n, _ := s.cq.Poll(done); n != len(done) || done[w.batch].ID != uint64(w.batch-1) || done[w.batch].Status != verbs.Success {
			b.Fatalf("polled %+v", done[:n])
		}
	}
	return threadTime() - start
}
