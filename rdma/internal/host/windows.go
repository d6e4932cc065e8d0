//go:build linux && (amd64 || arm64)

package host

import (
	"os"
	"time"

	"github.com/lnetgo/lnetgo/internal/mem"
	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// The attributes that each step towards the sending state requires, as ibv_qp_attr_mask.
const (
	maskInit = 0x39
	maskRTR  = 0x129181
	maskRTS  = 0x12e01
)

// bindTimeout is how long the trial of a window waits for its completion.
const bindTimeout = time.Second

// refusesWindows opens and closes one memory window, and reports whether the
// firmware refused that although it advertises windows. The queue pair is connected
// to itself, and nothing leaves the adapter. If the trial cannot be set up, the
// advertisement stands.
func (d *device) refusesWindows() bool {
	page, err := mem.Alloc(os.Getpagesize(), d.entry.Node)
	if err != nil {
		return false
	}
	defer func() { _ = page.Close() }()
	region, err := d.Register(page.Bytes(), verbs.Local)
	if err != nil {
		return false
	}
	defer func() { _ = region.Close() }()
	cq, err := d.NewCQ(4, 0)
	if err != nil {
		return false
	}
	defer func() { _ = cq.Close() }()
	q, err := d.newQP(verbs.QPConfig{CQ: cq, Sends: 2, Recvs: 1}, d.stack.tags.Add(1))
	if err != nil {
		return false
	}
	defer func() { _ = q.close() }()
	if q.connectToItself() != nil {
		return false
	}

	window, err := q.NewWindow()
	if err != nil {
		return true
	}
	if _, err := window.Aim(page.Bytes(), region.Key()); err != nil {
		return false
	}
	if q.PostSend([]verbs.Send{{Op: verbs.OpGrant, Window: window}, {Op: verbs.OpRevoke, Window: window, Signal: true}}) != nil {
		return false
	}
	var done [1]verbs.Completion
	for began := time.Now(); time.Since(began) < bindTimeout; time.Sleep(50 * time.Microsecond) {
		if n, err := cq.Poll(done[:]); n > 0 || err != nil {
			return n > 0 && done[0].Status != verbs.Success
		}
	}
	return false
}

// connectToItself takes the queue pair to the sending state on port 1, without the
// connection manager, so that it needs neither a link nor a subnet manager.
func (q *qp) connectToItself() error {
	attr := abi.QPAttr{
		PortNum: 1, PathMTU: 1, DestQPNum: q.Number(),
		AHAttr: abi.AHAttr{PortNum: 1, Dlid: 1, IsGlobal: 1, Dgid: q.device.entry.GID, HopLimit: 1},
	}
	for _, step := range [][2]uint32{{abi.StateInit, maskInit}, {abi.StateRTR, maskRTR}, {abi.StateRTS, maskRTS}} {
		attr.QPState, attr.QPAttrMask = step[0], step[1]
		if err := q.modify(&attr); err != nil {
			return err
		}
	}
	return nil
}
