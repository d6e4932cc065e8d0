package ptlrpc

import (
	"context"
	"fmt"
	"math/bits"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
)

// FID names a file or an object.
type FID struct {
	Sequence    uint64
	ID, Version uint32
}

func (f FID) String() string { return fmt.Sprintf("[%#x:%#x:%#x]", f.Sequence, f.ID, f.Version) }

// The buffers of OST_READ and OST_WRITE, in order and in the wire's layout.
type (
	// Object is an obdo. Valid says which fields count.
	Object struct {
		Valid                              uint64
		FID                                FID
		ParentSequence, Size               uint64
		ModifyTime, AccessTime, ChangeTime int64
		Blocks, Grant                      uint64
		BlockSize, Mode, UID, GID, Flags   uint32
		_                                  [108]byte
	}
	// Transfer is an obd_ioobj.
	Transfer struct {
		FID FID
		// MaxPieces has, in its upper half, one less than a power of two: the low
		// match bits, which number the bulk pieces.
		MaxPieces uint32
		Extents   uint32
	}
	// Extent is a niobuf_remote.
	Extent struct {
		Offset        uint64
		Length, Flags uint32
	}
)

// Bits of Object.Valid.
const (
	ValidID       = 0x1
	ValidSize     = 0x10
	ValidFlags    = 0x800
	ValidSequence = 0x1000000
)

func (t *Transfer) pieceMask() uint32 { return t.MaxPieces >> 16 }

// StatObject returns the attributes of an object of an OST. The server takes the
// lock for it, so the size includes what other clients have cached.
func (c *Client) StatObject(ctx context.Context, object FID) (Object, error) {
	const serverLock = 0x800
	var got Object
	reply, err := c.Call(ctx, Request{Opcode: rpcwire.OSTGetattr, Buffers: [][]byte{
		c.Pack(&Object{Valid: ValidID | ValidSequence | ValidFlags, FID: object, Flags: serverLock}),
		nil, // a capability
	}})
	if err == nil {
		err = reply.Unpack(0, &got)
	}
	return got, err
}

// ReadObject fills data from an object of an OST in one RPC, and returns how many
// bytes came, which may include the rest of the last page. The offset is a
// multiple of 4096. The server takes the lock for it.
func (c *Client) ReadObject(ctx context.Context, object FID, offset uint64, data []byte) (int, error) {
	return c.transfer(ctx, rpcwire.OSTRead, object, offset, data)
}

// WriteObject is ReadObject the other way. It bypasses the metadata server, so
// use it on a test file system only.
func (c *Client) WriteObject(ctx context.Context, object FID, offset uint64, data []byte) (int, error) {
	return c.transfer(ctx, rpcwire.OSTWrite, object, offset, data)
}

func (c *Client) transfer(ctx context.Context, op rpcwire.Opcode, object FID, offset uint64, data []byte) (int, error) {
	// The server cuts the pieces at page boundaries, and Call at each MiB.
	const serverLock = 0x200
	if most := c.Server().BulkSize; len(data) == 0 || uint64(len(data)) > uint64(most) || offset%pageSize != 0 {
		return 0, invalid("a transfer starts at a multiple of %d and has 1 to %d bytes", pageSize, most)
	}
	mask := uint32(1)<<bits.Len(uint(Pieces(len(data))-1)) - 1
	reply, err := c.Call(ctx, Request{Opcode: op, Bulk: data, BulkOut: op == rpcwire.OSTWrite, Buffers: [][]byte{
		c.Pack(&Object{Valid: ValidID | ValidSequence, FID: object}),
		c.Pack(&Transfer{FID: object, MaxPieces: mask << 16, Extents: 1}),
		c.Pack(&Extent{Offset: offset, Length: uint32(len(data)), Flags: serverLock}),
		nil, nil, // a capability, and data that is short enough to come inline
	}})
	if err != nil {
		return 0, err
	}
	if op == rpcwire.OSTWrite {
		var status int32 // of the one extent
		if err := reply.Unpack(1, &status); err != nil {
			return 0, err
		} else if status < 0 {
			return 0, rpcwire.Errno(-status)
		}
	}
	return reply.BulkLength, nil
}
