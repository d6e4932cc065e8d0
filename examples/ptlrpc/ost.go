package ptlrpc

import (
	"context"
	"fmt"
	"math/bits"

	"github.com/lnetgo/lnetgo/transport"
)

// ostIOPortal takes an object server's reads and writes.
const ostIOPortal = 6

// FID names an object.
type FID struct {
	Sequence    uint64
	ID, Version uint32
}

// The buffers of OSTRead and OSTWrite, in order and in the wire's layout.
type (
	// Object is an obdo.
	Object struct {
		Valid uint64
		FID   FID
		_     [184]byte
	}
	// Transfer is an obd_ioobj.
	Transfer struct {
		FID FID
		_   uint16
		// PieceMask is one less than a power of two: the low match bits, which
		// number the bulk pieces.
		PieceMask uint16
		Extents   uint32
	}
	// Extent is a niobuf_remote.
	Extent struct {
		Offset        uint64
		Length, Flags uint32
	}
)

// ReadObject fills data from an object of an OST in one RPC, and returns how many
// bytes came, which may include the rest of the last page. The server takes the
// lock for it.
func (c *Client) ReadObject(ctx context.Context, object FID, offset uint64, data []byte) (int, error) {
	return c.transfer(ctx, OSTRead, object, offset, data)
}

// WriteObject is ReadObject the other way. It bypasses the metadata server, so
// use it on a test file system only.
func (c *Client) WriteObject(ctx context.Context, object FID, offset uint64, data []byte) (int, error) {
	return c.transfer(ctx, OSTWrite, object, offset, data)
}

func (c *Client) transfer(ctx context.Context, op Opcode, object FID, offset uint64, data []byte) (int, error) {
	// The server cuts the pieces at page boundaries, and Call at each MiB.
	const pageSize, validID, validSequence, serverLock = 4096, 0x1, 0x1000000, 0x200
	if len(data) == 0 || len(data) > int(c.Server.BulkSize) || offset%pageSize != 0 {
		return 0, fmt.Errorf("%w: a transfer starts at a multiple of %d and has 1 to %d bytes", transport.ErrInvalid, pageSize, c.Server.BulkSize)
	}
	mask := 1<<bits.Len(uint(Pieces(len(data))-1)) - 1
	reply, err := c.Call(ctx, Request{Opcode: op, Bulk: data, BulkOut: op == OSTWrite, Buffers: [][]byte{
		Pack(&Object{Valid: validID | validSequence, FID: object}),
		Pack(&Transfer{FID: object, PieceMask: uint16(mask), Extents: 1}),
		Pack(&Extent{Offset: offset, Length: uint32(len(data)), Flags: serverLock}),
		nil, nil, // a capability, and data that is short enough to come inline
	}})
	if err != nil {
		return 0, err
	}
	if op == OSTWrite {
		var status int32 // of the one extent
		if err := reply.Unpack(1, &status); err != nil {
			return 0, err
		} else if status < 0 {
			return 0, Errno(-status)
		}
	}
	return reply.BulkLength, nil
}
