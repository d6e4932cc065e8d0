package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// content is where a regular file's bytes are. They go round its stripes, in runs
// of stripeSize.
type content struct {
	stripeSize uint64
	stripes    []stripe
	size       uint64
	modified   int64
}

type stripe struct {
	object ptlrpc.FID
	ost    uint32
	client *ptlrpc.Client
	size   uint64 // of the object
}

var (
	otherMagics = map[uint32]string{
		0x0bd20bd0: "a joined layout", 0x0bd60bd0: "a composite layout (PFL, FLR or Data-on-MDT)",
		0x0bd70bd0: "a foreign layout", 0x0bd80bd0: "a self-extending layout",
	}
	otherPatterns = []struct {
		bit  uint32
		name string
	}{
		{0x80000000, "a file that HSM has released"}, {0x40000000, "a layout with lost objects"}, {0x2, "a RAID 1 layout"},
		{0x4, "a parity layout"}, {0x100, "Data-on-MDT"}, {0x400, "a foreign layout"}, {0x800, "compression"},
	}
)

// parseLayout reads a lov_mds_md, which is always little-endian.
func parseLayout(b []byte) (*content, error) {
	const plain, withPool, raid0, overstriped, headerSize, poolSize, stripeSize, pageSize = 0x0bd10bd0, 0x0bd30bd0, 0x1, 0x200, 32, 16, 24, 4096
	le := binary.LittleEndian
	if len(b) < 8 {
		return nil, fmt.Errorf("%w: a layout of %d bytes", rpcwire.ErrMalformed, len(b))
	}
	magic, pattern, start := le.Uint32(b), le.Uint32(b[4:]), headerSize
	switch name, known := otherMagics[magic]; {
	case known:
		return nil, unsupported(name)
	case magic == withPool:
		start += poolSize
	case magic != plain:
		return nil, unsupported(fmt.Sprintf("a layout with the magic %#x", magic))
	}
	for _, other := range otherPatterns {
		if pattern&other.bit != 0 {
			return nil, unsupported(other.name)
		}
	}
	if pattern&^overstriped != raid0 {
		return nil, unsupported(fmt.Sprintf("a layout with the pattern %#x", pattern))
	}
	if len(b) < start || len(b) < start+stripeSize*int(le.Uint16(b[28:])) {
		return nil, fmt.Errorf("%w: a layout of %d bytes lacks its stripes", rpcwire.ErrMalformed, len(b))
	}
	c := &content{stripeSize: uint64(le.Uint32(b[24:])), stripes: make([]stripe, le.Uint16(b[28:]))}
	if len(c.stripes) == 0 || c.stripeSize == 0 || c.stripeSize%pageSize != 0 {
		return nil, fmt.Errorf("%w: a layout of %d stripes of %d bytes", rpcwire.ErrMalformed, len(c.stripes), c.stripeSize)
	}
	for i := range c.stripes {
		s := b[start+i*stripeSize:]
		c.stripes[i] = stripe{object: ptlrpc.FID{Sequence: le.Uint64(s), ID: le.Uint32(s[8:]), Version: le.Uint32(s[12:])}, ost: le.Uint32(s[20:])}
	}
	return c, nil
}

// contentOf asks the OSTs for the file's size and time, which the MDT does not know.
func (fs *fileSystem) contentOf(ctx context.Context, file *inode) (*content, error) {
	if err := file.checkPlain(); err != nil {
		return nil, err
	}
	if file.layout == nil { // it has never been opened for writing
		if file.Size != 0 {
			return nil, fmt.Errorf("%w: a file of %d bytes has no layout", rpcwire.ErrMalformed, file.Size)
		}
		return &content{modified: file.ModifyTime}, nil
	}
	c, err := parseLayout(file.layout)
	if err != nil {
		return nil, err
	}
	c.modified = file.ModifyTime
	changed := file.ChangeTime
	for i := range c.stripes {
		s := &c.stripes[i]
		if s.client, err = fs.client(ctx, ptlrpc.TypeOST, s.ost); err != nil {
			return nil, err
		}
		object, err := s.client.StatObject(ctx, s.object)
		if err != nil {
			return nil, fmt.Errorf("stripe %d: %w", i, err)
		}
		if object.Valid&ptlrpc.ValidSize == 0 || object.Size > math.MaxInt64/uint64(len(c.stripes)) {
			return nil, fmt.Errorf("%w: stripe %d has no size, or an impossible one", rpcwire.ErrMalformed, i)
		}
		// The part that changed last has the time, since it may have been set back.
		if object.ChangeTime > changed || object.ChangeTime == changed && object.ModifyTime > c.modified {
			changed, c.modified = object.ChangeTime, object.ModifyTime
		}
		if s.size = object.Size; s.size > 0 {
			last := s.size - 1
			c.size = max(c.size, (last/c.stripeSize*uint64(len(c.stripes))+uint64(i))*c.stripeSize+last%c.stripeSize+1)
		}
	}
	return c, nil
}

// copyTo writes the file's bytes. What lies past the end of its object is a hole.
func (c *content) copyTo(ctx context.Context, out io.Writer) error {
	buffer := make([]byte, 4*wire.MTU)
	for at := uint64(0); at < c.size; {
		if err := ctx.Err(); err != nil {
			return err
		}
		run, within, count := at/c.stripeSize, at%c.stripeSize, uint64(len(c.stripes))
		s, offset := &c.stripes[run%count], run/count*c.stripeSize+within
		chunk := buffer[:min(uint64(len(buffer)), uint64(s.client.Server().BulkSize), c.stripeSize-within, c.size-at)]
		if len(chunk) == 0 {
			return errors.New("an OST allows no bulk data")
		}
		stored := chunk[:min(uint64(len(chunk)), s.size-min(s.size, offset))]
		if len(stored) > 0 {
			if n, err := s.client.ReadObject(ctx, s.object, offset, stored); err != nil {
				return fmt.Errorf("at byte %d: %w", at, err)
			} else if n < len(stored) {
				return fmt.Errorf("at byte %d: the file has been truncated while it was read", at)
			}
		}
		clear(chunk[len(stored):])
		if _, err := out.Write(chunk); err != nil {
			return err
		}
		at += uint64(len(chunk))
	}
	return nil
}
