//go:build linux && (amd64 || arm64)

package provider

import (
	"fmt"
	"math"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// Open initialises a context for its driver. Rings go on the given NUMA node.
type Open func(x *uverbs.Context, node int) (Device, error)

// A Device makes queues. Its callers keep within its Limits, and close a QP
// before its CQ and a CQ before the Device, each once.
type Device interface {
	Limits() Limits
	NewCQ(uverbs.CQSpec) (CQ, error)
	// CQBytes and QPBytes return how much of the memlock limit a queue takes.
	CQBytes(entries int) int
	QPBytes(uverbs.QPSpec) int
	Close() error
}

// Limits are those of verbs.DeviceInfo.
type Limits struct {
	MaxSends, MaxRecvs, MaxInline, MaxCQ int
	// Windows says that PostSend takes OpGrant and OpRevoke with a *Window.
	Windows bool
	// Relaxed says that memory is best registered with relaxed PCIe ordering.
	Relaxed bool
}

// A CQ is a completion ring. Poll and Arm are those of verbs.CQ.
type CQ interface {
	Poll([]verbs.Completion) (int, error)
	Arm() error
	// Notified is called for each event read from the queue's channel.
	Notified()
	NewQP(uverbs.QPSpec) (QP, error)
	Close() error
}

// A QP is a pair of work rings. The first three methods are those of verbs.QP.
type QP interface {
	Number() uint32
	PostSend([]verbs.Send) error
	PostRecv([]verbs.Recv) error
	Handle() uint32
	// Close destroys it and takes its completions out of the CQ.
	Close() error
}

// MaxLength is the longest buffer of a request.
const MaxLength = math.MaxInt32

// A Window is a memory window of type 2, which the send queue binds.
type Window struct {
	QP  QP     // the only one that may bind it
	Key uint32 // as last bound; the provider sets it to NextKey on OpGrant

	// The buffer for the next OpGrant.
	Addr      uint64
	Length    uint32
	RegionKey uint32
}

// NextKey is the key of the next binding. Only the low byte is ours to choose.
func (w *Window) NextKey() uint32 { return w.Key&^0xff | (w.Key+1)&0xff }

// Aim implements verbs.Window.
func (w *Window) Aim(b []byte, key uint32) (verbs.Remote, error) {
	if !ValidBuffer(b) {
		return verbs.Remote{}, BadBuffer(b)
	}
	w.Addr, w.Length, w.RegionKey = abi.Addr(b), uint32(len(b)), key
	return verbs.Remote{Addr: w.Addr, Key: w.NextKey()}, nil
}

// ValidBuffer reports whether b can receive a message or be behind a window.
func ValidBuffer(b []byte) bool { return len(b) > 0 && len(b) <= MaxLength }

// BadBuffer is the error for what ValidBuffer refuses.
func BadBuffer(b []byte) error {
	return fmt.Errorf("%w: a buffer of %d bytes", verbs.ErrBadRequest, len(b))
}

// ValidTransfer reports whether s is a send or a write of an allowed length.
func ValidTransfer(s *verbs.Send, maxInline int) bool {
	return s.Op <= verbs.OpWrite && len(s.Data) <= MaxLength && (!s.Inline || len(s.Data) <= maxInline)
}

// BadSend is the error for a request that a queue pair cannot take.
func BadSend(s *verbs.Send) error {
	switch {
	case s.Op == verbs.OpGrant || s.Op == verbs.OpRevoke:
		return fmt.Errorf("%w: the window is not this queue pair's, or was never aimed", verbs.ErrBadRequest)
	case s.Op > verbs.OpWrite:
		return fmt.Errorf("%w: operation %d", verbs.ErrBadRequest, s.Op)
	case s.Inline:
		return fmt.Errorf("%w: %d bytes are too many to send inline", verbs.ErrBadRequest, len(s.Data))
	}
	return BadBuffer(s.Data)
}
