package afxdp

import (
	"runtime"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
)

func writePacket(op rocewire.Opcode, length uint32) []byte {
	h, payload := rocewire.Header{Opcode: op, Length: length}, make([]byte, 1024)
	return h.Encode(make([]byte, h.Size(len(payload))), payload)
}

func TestBusyPollingOnlyWhileMuchOfAWriteIsDue(t *testing.T) {
	first := func(length uint32) []byte { return writePacket(rocewire.WriteFirst, length) }
	middle, last := writePacket(rocewire.WriteMiddle, 0), writePacket(rocewire.WriteLast, 0)
	var p busyPoller
	for _, step := range []struct {
		after   string
		packets [][]byte
		want    bool
	}{
		{"the start of a short write", [][]byte{first(64 << 10), middle}, false},
		{"the start of a long write", [][]byte{last, first(66 << 10)}, true},
		{"a pause", nil, false},
		{"a message during the pause", [][]byte{writePacket(rocewire.SendOnly, 0)}, false},
		{"the end of the pause", [][]byte{middle, nil}, true},
		{"enough to leave little", [][]byte{middle}, false},
		{"a write whose middle was lost", [][]byte{first(1 << 20), last}, false},
	} {
		var batch []packet.Datagram
		for _, data := range step.packets {
			batch = append(batch, packet.Datagram{Data: data})
		}
		if p.watch(batch); p.worthwhile != step.want {
			t.Errorf("after %s, polling is %v", step.after, p.worthwhile)
		}
	}
}

// The kernel is told to leave the veth's queue alone after the first packet, so only our poll can deliver the second.
func TestReceiveRunsTheQueueOfAVeth(t *testing.T) {
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	link, conn := openOnVeth(t, host, 1500)
	if link.busy == nil {
		_, err := openBusyPoller(link.config.Interface.Index)
		if err == nil {
			t.Fatal("the link does not poll")
		}
		testenv.Missing(t, "Linux 6.13 with io_uring: %v", err)
	}
	host.Sh(t, "cd /sys/class/net/eth0; echo 3600000000000 >gro_flush_timeout; echo 1000000 >napi_defer_hard_irqs")
	send := func(op rocewire.Opcode) {
		if _, err := conn.Write(writePacket(op, 1<<20)); err != nil {
			t.Fatal(err)
		}
	}
	// A busy host may deliver late, or end a poll before it has begun.
	receive := func(op rocewire.Opcode, before func()) {
		for end := time.Now().Add(20 * time.Second); time.Now().Before(end); {
			before()
			if batch, _ := link.Receive(); len(batch) == 1 && rocewire.Opcode(batch[0].Data[0]) == op {
				return
			}
		}
		t.Fatalf("opcode %d did not arrive", op)
	}
	send(rocewire.WriteFirst)
	receive(rocewire.WriteFirst, func() {})
	if !link.busy.worthwhile {
		t.Error("the start of a long write did not begin the polling")
	}
	send(rocewire.WriteMiddle)
	receive(rocewire.WriteMiddle, func() { link.busy.worthwhile = true })
}
