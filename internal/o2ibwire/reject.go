package o2ibwire

import (
	"cmp"
	"fmt"

	"github.com/lnetgo/lnetgo/internal/byteorder"
)

const (
	// RejectSize is the size of a Reject.
	RejectSize = 24

	// lnetMagic is LNet's general magic number, which a reject may bear too.
	lnetMagic = 0x45726963
)

// Reason is why a connection was refused.
type Reason uint8

// The reasons, with their wire values.
const (
	RejectConnRace     Reason = 1 // both ends are connecting, and the other goes first
	RejectNoResources  Reason = 2
	RejectFatal        Reason = 3
	RejectIncompatible Reason = 4 // try Reject.Version
	RejectStale        Reason = 5 // try again, with Reject.Incarnation
	RejectFragments    Reason = 6 // try Params.MaxFrags
	RejectQueueDepth   Reason = 7 // try Params.QueueDepth
	RejectServiceID    Reason = 8
	RejectEarly        Reason = 9 // its interfaces are still starting
)

// String returns the name that Lustre gives the reason.
func (r Reason) String() string {
	if r < RejectConnRace || r > RejectEarly {
		return fmt.Sprintf("Reason(%d)", uint8(r))
	}
	return [...]string{
		"CONN_RACE", "NO_RESOURCES", "FATAL", "CONN_UNCOMPAT", "CONN_STALE",
		"RDMA_FRAGS", "MSG_QUEUE_SIZE", "INVALID_SRV_ID", "EARLY",
	}[r-1]
}

// Reject is the private data with which a listener refuses a connection.
// Incarnation, QueueDepth and MaxFrags are 0 if it has no such NID.
type Reject struct {
	Version     uint16 // encoding takes 0 for the current Version
	Why         Reason
	Incarnation uint64     // the listener's
	Params      ConnParams // the listener's limits
	BigEndian   bool
}

// Bytes returns the wire form.
func (r *Reject) Bytes() []byte {
	b, o := make([]byte, RejectSize), byteorder.Order(r.BigEndian)
	o.Put32(b, Magic)
	o.Put16(b[4:], cmp.Or(r.Version, Version))
	b[6] = byte(r.Why)
	o.Put64(b[8:], r.Incarnation)
	r.Params.encode(b[16:], o)
	return b
}

// Decode reads reject private data, which may be padded. Data that ends early has no
// incarnation or limits. The version is for the caller to judge.
func (r *Reject) Decode(b []byte) error {
	const version1Size = 7
	if len(b) < version1Size {
		return malformed("a reject of only %d bytes", len(b))
	}
	o, ok := byteorder.Of(b, Magic)
	if !ok {
		if o, ok = byteorder.Of(b, lnetMagic); !ok {
			return fmt.Errorf("%w: a reject with magic number %#08x", ErrMagic, opaque.Get32(b))
		}
	}
	*r = Reject{Version: o.Get16(b[4:]), Why: Reason(b[6]), BigEndian: bool(o)}
	if len(b) >= RejectSize {
		r.Incarnation, r.Params = o.Get64(b[8:]), decodeConnParams(b[16:], o)
	}
	return nil
}
