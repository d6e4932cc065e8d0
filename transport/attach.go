package transport

import (
	"cmp"
	"fmt"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport/internal/portal"
	"github.com/lnetgo/lnetgo/transport/internal/slots"
	"github.com/lnetgo/lnetgo/wire"
)

// Buffer is memory offered to peers: kernel LNet's match entry and memory
// descriptor in one. A message takes the first buffer that fits it; those with
// IgnoreBits are tried before those without.
type Buffer struct {
	// Portal is from 1 to 63.
	Portal uint32
	// A message fits if its bits equal MatchBits outside IgnoreBits.
	MatchBits, IgnoreBits uint64
	// From limits the senders. Any NID of a peer stands for all of them. A zero or
	// wildcard NID or PID allows any.
	From wire.ProcessID
	// Before puts the buffer ahead of the others.
	Before bool

	// Data is the memory, and Segments the same in pieces; set one of the two. It
	// is the node's until the event that has Unlinked set.
	Data     []byte
	Segments [][]byte
	// Options must include OpPut or OpGet.
	Options Options
	// Threshold is how many messages the buffer takes. Zero or -1 is unlimited.
	Threshold int
	// MaxSize, if not zero, bounds each message. The buffer is exhausted once less
	// than that is left.
	MaxSize int

	// Handler gets the events, and may be nil. See Callbacks in the overview.
	Handler func(*Event)
	// Tag is passed on in each event.
	Tag any
}

// Options are a Buffer's switches. All but Retain have the kernel's values.
type Options uint32

// The options.
const (
	OpPut        Options = 0x1     // accept PUTs
	OpGet        Options = 0x2     // accept GETs
	ManageRemote Options = 0x4     // use the initiator's offset, not a running one
	Truncate     Options = 0x10    // cut a message that is too long, in place of dropping it
	AckDisable   Options = 0x20    // never acknowledge
	Retain       Options = 1 << 16 // stay attached when exhausted

	knownOptions = OpPut | OpGet | ManageRemote | Truncate | AckDisable | Retain
)

// BufferID names an attached Buffer. It is never reused.
type BufferID struct {
	node *Node
	id   uint64
}

// Attach offers a buffer to peers. Unless it has Retain, it unlinks itself once
// it is exhausted and its transfers have ended.
func (n *Node) Attach(b Buffer) (BufferID, error) {
	spec := portal.Spec{
		Portal: b.Portal, MatchBits: b.MatchBits, IgnoreBits: b.IgnoreBits,
		Data: bufferOf(b.Data, b.Segments), Contiguous: len(b.Segments) == 0,
		MaxSize: b.MaxSize, Threshold: cmp.Or(b.Threshold, -1), Tag: b.Tag,
		Put: b.Options&OpPut != 0, Get: b.Options&OpGet != 0,
		ManageRemote: b.Options&ManageRemote != 0, Truncate: b.Options&Truncate != 0,
		NoAck: b.Options&AckDisable != 0, Retain: b.Options&Retain != 0,
	}
	if err := b.check(spec.Data.Len()); err != nil {
		return BufferID{}, err
	}
	if b.Handler != nil {
		spec.Handler = b.Handler
	}
	if !b.From.NID.IsAny() {
		spec.From.NID = b.From.NID
	}
	if b.From.PID != wire.AnyPID {
		spec.From.PID = b.From.PID
	}
	id, resolved := n.portals.Attach(&spec, b.Before, n.clock.lastTick())
	switch {
	case id == 0 && n.running():
		return BufferID{}, fmt.Errorf("too many buffers are attached: %w", lnd.ErrLimit)
	case id == 0:
		return BufferID{}, ErrClosed
	}
	n.resumeAside(resolved)
	return BufferID{n, id}, nil
}

func (b *Buffer) check(length int) error {
	switch {
	case b.Options&^knownOptions != 0:
		return invalid("unknown options %#x", uint32(b.Options&^knownOptions))
	case b.Options&(OpPut|OpGet) == 0:
		return invalid("a buffer needs OpPut or OpGet")
	case len(b.Data) > 0 && len(b.Segments) > 0:
		return invalid("both Data and Segments are set")
	case b.Threshold < -1:
		return invalid("the threshold is %d", b.Threshold)
	case b.MaxSize < 0 || b.MaxSize > length:
		return invalid("MaxSize %d does not fit a buffer of %d bytes", b.MaxSize, length)
	}
	return checkPortal(b.Portal)
}

func checkPortal(index uint32) error {
	if index == wire.PingPortal || index >= wire.MaxPortals {
		return invalid("portal %d is not from 1 to %d", index, wire.MaxPortals-1)
	}
	return nil
}

// Unlink withdraws a buffer, and cuts its transfers short. Its memory returns with
// the event that has Unlinked set: that of its last transfer, or an EventUnlink.
// For a buffer that is already unlinked, or on its way there, it returns ErrNotFound.
func (n *Node) Unlink(id BufferID) error {
	if id.node != n {
		return ErrNotFound
	}
	shards := n.allShards()
	sh := shards[slots.ShardOf(id.id)%len(shards)] // any will do
	s := sh.lock()
	transfers, found := s.unlink(sh, id.id)
	s.unlockAside()
	if !found {
		return ErrNotFound
	}
	if len(transfers) > 0 {
		s = n.lockControl()
		defer s.unlockAside()
	}
	for _, id := range transfers {
		sh := s.hold(n.shardNamedBy(id))
		if r := sh.receiving.Find(id); r != nil {
			s.abortReceive(r, ErrCanceled)
		}
	}
	return nil
}

// unlink detaches a buffer. It returns the ids of its transfers or, if it has none, posts
// its last event.
func (s *section) unlink(sh *shard, id uint64) (transfers []uint64, found bool) {
	last := sh.newRxMessage(forUnlink)
	last.arrival, last.match.Account = arrival{}, nil
	if transfers, found = s.node.portals.Unlink(id, &last.match); found && len(transfers) == 0 {
		s.conclude(last, nil)
	} else {
		s.release(last)
	}
	return transfers, found
}
