package afxdp

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/mem"
)

// Frames of one to three parts lie in chunks of any order, and all of a batch are read together.
func TestFramesAreJoinedWhole(t *testing.T) {
	const chunks, headroom = 16, 256
	memory, err := mem.Alloc(chunks*chunkSize, -1)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = memory.Close() }()
	source := rand.NewChaCha8([32]byte{})
	random := rand.New(source)
	for round := range 500 {
		s := &socket{memory: memory, rx: ring[unix.XDPDesc]{entries: make([]unix.XDPDesc, chunks)}, fill: ring[uint64]{entries: make([]uint64, chunks)}}
		order := make([]int, chunks)
		for i := range order {
			order[i] = i
		}
		for range round % 8 {
			i, j := random.IntN(chunks), random.IntN(chunks)
			order[i], order[j] = order[j], order[i]
		}
		var want, got [][]byte
		var end uint32
		for end+3 <= chunks {
			var frame []byte
			for left := 1 + random.IntN(3); left > 0; left-- {
				d := unix.XDPDesc{Addr: uint64(order[end]*chunkSize + headroom), Len: 1 + random.Uint32N(chunkSize-headroom)}
				if left > 1 {
					d.Options = unix.XDP_PKT_CONTD
				}
				part := memory.Bytes()[d.Addr:][:d.Len]
				_, _ = source.Read(part)
				frame, s.rx.entries[end] = append(frame, part...), d
				end++
			}
			want = append(want, frame[:min(len(frame), maxFrame)])
		}
		for s.rx.next != end {
			got = append(got, s.takeFrame(end, make([]byte, maxFrame)))
		}
		for i := range want {
			if !bytes.HasPrefix(got[i], want[i]) || len(want[i]) < maxFrame && len(got[i]) != len(want[i]) {
				t.Fatalf("round %d: frame %d is wrong", round, i)
			}
		}
		for i, chunk := range order[:end] {
			if s.fill.entries[i] != uint64(chunk*chunkSize) {
				t.Fatalf("round %d: the chunks %v came back as %v", round, order[:end], s.fill.entries)
			}
		}
	}
}
