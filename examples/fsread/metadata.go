package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
)

// attributes is the first buffer of an MDT's requests and replies (mdt_body).
type attributes struct {
	FID, OtherFID                      ptlrpc.FID
	_                                  uint64
	Valid, Size                        uint64
	ModifyTime, AccessTime, ChangeTime int64
	_                                  [3]uint64
	CallerUID, CallerGID, Capabilities uint32
	Mode, UID, GID, Flags              uint32
	_                                  uint32
	Links                              uint32
	_                                  uint32
	OtherGroup, LayoutSize             uint32
	_                                  [64]byte
}

// Bits of attributes.Valid.
const (
	validBasics    = 0x2f9f // the FID, times, size, mode, owners, flags and links
	validLayout    = 0x20000
	validDirLayout = 0x10000000
	validRemote    = 0x100000000
	validStriped   = 0x400000000
)

// layoutRoom holds the largest layout, of 2,000 stripes.
const layoutRoom = 64 << 10

type kind string

const (
	regular   kind = "regular file"
	directory kind = "directory"
	symlink   kind = "symbolic link"
)

type inode struct {
	attributes
	name   string
	layout []byte
}

func (n *inode) kind() kind {
	if k, ok := map[uint32]kind{8: regular, 4: directory, 10: symlink, 1: "named pipe", 12: "socket"}[n.Mode>>12&15]; ok {
		return k
	}
	return "device"
}

// checkPlain refuses what this MDT's answer does not describe in full.
func (n *inode) checkPlain() error {
	const encrypted = 0x800000
	switch {
	case n.Flags&encrypted != 0:
		return unsupported("encryption")
	case n.Valid&validStriped != 0:
		return unsupported("a striped or foreign directory")
	}
	return nil
}

func unsupported(what string) error { return fmt.Errorf("%s is not supported", what) }

// parseInode reads the attributes in buffer index of a reply, and the layout after them.
func parseInode(m *rpcwire.Message, index int) (*inode, error) {
	n := new(inode)
	if err := m.Unpack(index, &n.attributes); err != nil {
		return nil, err
	}
	if n.Valid&validRemote != 0 {
		return nil, unsupported("a file on another MDT than the first")
	}
	if n.Valid&validLayout != 0 {
		if index+1 >= len(m.Buffers) || uint64(n.LayoutSize) > uint64(len(m.Buffers[index+1])) {
			return nil, fmt.Errorf("%w: the reply lacks its layout of %d bytes", rpcwire.ErrMalformed, n.LayoutSize)
		}
		n.layout = m.Buffers[index+1][:n.LayoutSize]
	}
	return n, nil
}

// ask sends the MDT a request as our own user. The other buffers follow body.
func (fs *fileSystem) ask(ctx context.Context, r ptlrpc.Request, body attributes, others ...[]byte) (*ptlrpc.Reply, error) {
	const readAnything, noGroup = 1<<1 | 1<<2, ^uint32(0)
	mdt, err := fs.client(ctx, ptlrpc.TypeMDT, 0)
	if err != nil {
		return nil, err
	}
	uid, gid := uint32(os.Geteuid()), uint32(os.Getegid())
	body.UID, body.CallerUID, body.GID, body.CallerGID, body.OtherGroup = uid, uid, gid, gid, noGroup
	if uid == 0 {
		body.Capabilities = readAnything
	}
	r.Buffers = append([][]byte{mdt.Pack(&body)}, others...)
	return mdt.Call(ctx, r)
}

func (fs *fileSystem) getattr(ctx context.Context, op rpcwire.Opcode, fid ptlrpc.FID, others ...[]byte) (*inode, error) {
	body := attributes{FID: fid, Valid: validBasics | validLayout | validDirLayout | validStriped, LayoutSize: layoutRoom}
	reply, err := fs.ask(ctx, ptlrpc.Request{Opcode: op, ReplySize: 2 * layoutRoom}, body, others...)
	if errors.Is(err, rpcwire.ENOENT) {
		return nil, os.ErrNotExist
	} else if err != nil {
		return nil, err
	}
	return parseInode(&reply.Message, 0)
}

// lookup walks from the root to name, which cannot lead out of top.
func (fs *fileSystem) lookup(ctx context.Context, top, name string) (*inode, error) {
	const longestName = 255
	var root attributes
	reply, err := fs.ask(ctx, ptlrpc.Request{Opcode: rpcwire.MDSGetRoot}, attributes{}, nil)
	if err == nil {
		err = reply.Unpack(0, &root)
	}
	if err != nil {
		return nil, err
	}
	n, err := fs.getattr(ctx, rpcwire.MDSGetattr, root.FID, nil)
	for part := range strings.FieldsFuncSeq(path.Join("/", top, path.Clean("/"+name)), func(r rune) bool { return r == '/' }) {
		switch {
		case err != nil:
			return nil, err
		case len(part) > longestName:
			return nil, fmt.Errorf("a name has more than %d bytes", longestName)
		case n.kind() == symlink:
			return nil, unsupported("following the symbolic link " + printable(n.name))
		case n.kind() != directory:
			return nil, fmt.Errorf("%s is not a directory", printable(n.name))
		}
		if err = n.checkPlain(); err != nil {
			return nil, err
		}
		if n, err = fs.getattr(ctx, rpcwire.MDSGetattrName, n.FID, nil, []byte(part+"\x00")); err == nil {
			n.name = part
		}
	}
	return n, err
}

// endOfDirectory is the hash that follows the last entry.
const endOfDirectory = 1<<64 - 2

type entry struct {
	hash uint64
	name string
}

// list returns the names in a directory, without . and .., in the order of their hashes.
func (fs *fileSystem) list(ctx context.Context, dir *inode) (names []string, err error) {
	const withFIDAndType = 3
	if err := dir.checkPlain(); err != nil {
		return nil, err
	}
	pages := make([]byte, 256<<10)
	// Entries that share the hash at which a read ended come again in the next.
	repeated := map[entry]bool{}
	for hash := uint64(0); hash != endOfDirectory; {
		// This request uses the size for the hash, and the links for the bytes wanted.
		body := attributes{FID: dir.FID, Valid: ptlrpc.ValidID, Size: hash, Links: uint32(len(pages)), Mode: withFIDAndType}
		reply, err := fs.ask(ctx, ptlrpc.Request{Opcode: rpcwire.MDSReadpage, Bulk: pages}, body, nil)
		if err != nil {
			return nil, err
		}
		entries, next, err := parseDirectory(pages[:reply.BulkLength])
		if err != nil {
			return nil, err
		} else if next <= hash {
			return nil, fmt.Errorf("%w: the directory does not get past hash %#x", rpcwire.ErrMalformed, hash)
		}
		for _, e := range entries {
			if e.name != "." && e.name != ".." && !repeated[e] {
				names = append(names, e.name)
			}
			if e.hash == next {
				repeated[e] = true
			}
		}
		hash = next
	}
	return names, nil
}

// parseDirectory reads directory pages, which are always little-endian, and returns
// the hash at which the next page starts.
func parseDirectory(b []byte) (entries []entry, next uint64, err error) {
	const pageSize, pageHeader, entryHeader, emptyPage = 4096, 24, 32, 1
	le := binary.LittleEndian
	for ; len(b) >= pageSize && next != endOfDirectory; b = b[pageSize:] {
		next = le.Uint64(b[8:])
		for rest, more := b[pageHeader:pageSize], le.Uint32(b[16:])&emptyPage == 0; more; {
			if len(rest) < entryHeader {
				return nil, 0, fmt.Errorf("%w: a directory entry starts past its page", rpcwire.ErrMalformed)
			}
			size, end := int(le.Uint16(rest[24:])), entryHeader+int(le.Uint16(rest[26:]))
			if more = size != 0; end > len(rest) || end == entryHeader || more && (size < end || size > len(rest)) {
				return nil, 0, fmt.Errorf("%w: a directory entry has impossible lengths", rpcwire.ErrMalformed)
			}
			entries, rest = append(entries, entry{le.Uint64(rest[16:]), string(rest[entryHeader:end])}), rest[size:]
		}
	}
	return entries, next, nil
}
