//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"encoding/binary"
	"net/netip"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/rdma/internal/mlx5/mlx5test"
	"github.com/lnetgo/lnetgo/rdma/internal/selfcheck"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// Numbered messages run the 16-bit counters of the work queues round many times,
// and the 24-bit index of the completion queue once, with wake-ups all the way
// across. Then an error must still name the right requests.
func TestCounterWraps(t *testing.T) {
	const batch = selfcheck.QueueDepth - 1 // so that batches do not line up with a wrap
	completions := uint64(1<<24 + 1000)
	if testenv.Race || testing.Short() {
		completions = 1 << 18
	}
	ok := func(err error) {
		if err != nil {
			t.Helper()
			t.Fatal(err)
		}
	}
	addr := netip.MustParseAddr("10.0.0.1")
	host := mlx5test.NewFabric(t).Host(mlx5test.Options{}, addr)
	from, err := selfcheck.NewEnd(host.Stack(), addr)
	ok(err)
	defer from.Close()
	to := &selfcheck.End{Stack: from.Stack, Addr: addr, CQ: from.CQ}
	defer to.Close()
	ok(selfcheck.Connect(t.Context(), from, to))

	sends, recvs, done := make([]verbs.Send, batch), make([]verbs.Recv, batch), make([]verbs.Completion, 2*batch)
	key := from.Region.Key()
	for i := range batch {
		sends[i] = verbs.Send{Signal: true, Inline: i%4 == 0, Key: key, Data: from.Memory[i*256:][:8+i*8]}
		recvs[i] = verbs.Recv{Key: key, Data: from.Memory[(batch+i)*256:][:256]}
	}
	var next uint64
	round := func() {
		for i := range sends {
			sends[i].ID, recvs[i].ID = next+uint64(i), ^(next + uint64(i))
			binary.LittleEndian.PutUint64(sends[i].Data, sends[i].ID)
		}
		wake := (2*next+500)%(1<<16) < 1000
		if ok(to.QP.PostRecv(recvs)); wake {
			ok(from.CQ.Arm())
		}
		if ok(from.QP.PostSend(sends)); wake {
			ok(from.CQ.Wait())
		}
		if n, err := from.CQ.Poll(done); n != len(done) {
			t.Fatalf("%d completions after message %d: %v", n, next, err)
		}
	}
	for ; 2*next < completions; next += batch {
		round()
		for i := range sends {
			received, sent, id := &done[2*i], &done[2*i+1], sends[i].ID
			if received.ID != ^id || sent.ID != id || received.Status|sent.Status != verbs.Success ||
				int(received.Bytes) != len(sends[i].Data) || binary.LittleEndian.Uint64(recvs[i].Data) != id {
				t.Fatalf("message %d gave %+v and %+v", id, received, sent)
			}
		}
	}
	if p := host.Progress(); uint64(p.Completions) < completions || p.SendBlocks <= 1<<16 || p.Recvs <= 1<<16 {
		t.Errorf("the counters ran only to %+v", p)
	}

	recvs[0].Data = recvs[0].Data[:1]
	round()
	for i := range sends {
		received, sent := done[i], done[batch+i]
		wantReceived, wantSent := verbs.Flushed, verbs.Flushed
		if i == 0 {
			wantReceived, wantSent = verbs.LocalLength, verbs.RemoteInvalidRequest
		}
		if received.ID != recvs[i].ID || received.Status != wantReceived || sent.ID != sends[i].ID || sent.Status != wantSent {
			t.Errorf("after the error, request %d gave %+v and %+v", i, received, sent)
		}
	}
}
