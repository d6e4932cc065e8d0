//go:build linux && (amd64 || arm64)

package mlx5

import (
	"encoding/binary"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/provider"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A send entry is a run of 16-byte segments. It starts on a block of the ring,
// and may go on through further blocks and around the ring's end.
//
//	SEND    control, data or inline bytes
//	WRITE   control, remote address, data or inline bytes
//	grant   control, UMR control (3) | key context (4) | buffer list (4)
//	revoke  control, UMR control (3) | key context (4)
//
// A UMR entry changes those fields of a memory key that its mask names; the
// adapter ignores the other bytes of the key context.
const (
	segmentSize      = 16
	blockSize        = 64
	segmentsPerBlock = blockSize / segmentSize

	grantBlocks    = 3
	revokeBlocks   = 2
	maxEntryBlocks = 4
	inlineOverhead = 2*segmentSize + 4 // control, remote address and the length
	maxInline      = maxEntryBlocks*blockSize - inlineOverhead
)

type block [blockSize]byte

var be = binary.BigEndian

// The control segment.
const (
	opcodeWrite = 0x08
	opcodeSend  = 0x0a
	opcodeUMR   = 0x25

	flagCompletion = 0x08
	flagSmallFence = 0x20 // wait for earlier UMR entries
)

const inlineMark = 1 << 31

// The UMR control segment and the key context.
const (
	umrInline    = 1 << 7
	umrCheckFree = 1 << 5
	umrOffset    = 1 << 4
	umrCheckQP   = 1 << 3

	maskLength = 1 << 0
	maskStart  = 1 << 6
	maskKey    = 1 << 13
	maskQP     = 1 << 14
	maskAccess = 0x7 << 18 // local write, remote read, remote write; some firmware refuses to touch the atomic bit
	maskFree   = 1 << 29

	keyFree        = 1 << 6
	keyRemoteWrite = 1 << 5
	keyNoQP        = 0xffffff << 8
)

// putControl writes the control segment of the entry that starts at block count at.
func putControl(b *block, at, opcode, qp, segments, flags, immediate uint32) {
	be.PutUint64(b[0:], uint64(at&0xffff<<8|opcode)<<32|uint64(qp<<8|segments))
	be.PutUint64(b[8:], uint64(flags)<<32|uint64(immediate))
}

// putData writes a data segment, which is also the whole of a receive entry.
func putData(segment *[segmentSize]byte, addr uint64, length, key uint32) {
	be.PutUint64(segment[0:], uint64(length)<<32|uint64(key))
	be.PutUint64(segment[8:], addr)
}

// putTransfer writes a SEND or a WRITE, and returns how many blocks it took.
func (q *qp) putTransfer(at uint32, s *verbs.Send, flags uint32) uint32 {
	b := q.block(at)
	opcode, used := uint32(opcodeSend), segmentSize
	if s.Op == verbs.OpWrite {
		be.PutUint64(b[16:], s.Remote.Addr)
		be.PutUint64(b[24:], uint64(s.Remote.Key)<<32)
		opcode, used = opcodeWrite, 2*segmentSize
	}
	switch size := len(s.Data); {
	case size == 0: // To the adapter a length of 0 would mean 2 GiB.
	case s.Inline:
		be.PutUint32(b[used:], inlineMark|uint32(size))
		start := int(at&q.blockMask)*blockSize + used + 4
		if n := copy(q.sendRing[start:], s.Data); n < size {
			copy(q.sendRing, s.Data[n:])
		}
		used += 4 + size
	default:
		putData((*[segmentSize]byte)(b[used:]), abi.Addr(s.Data), uint32(size), s.Key)
		used += segmentSize
	}
	putControl(b, at, opcode, q.number, uint32(used+segmentSize-1)/segmentSize, flags, 0)
	return uint32(used+blockSize-1) / blockSize
}

// putGrant writes the entry that binds a free window to its buffer and to this queue pair.
func (q *qp) putGrant(at uint32, w *provider.Window, flags uint32) uint32 {
	const listSize = segmentsPerBlock // one buffer, padded
	b := q.block(at)
	putControl(b, at, opcodeUMR, q.number, grantBlocks*segmentsPerBlock, flags, w.Key)
	putUMR(b, umrCheckFree, listSize, maskLength|maskStart|maskAccess)
	w.Key = w.NextKey()

	key := q.block(at + 1)
	key[0], key[2] = 0, keyRemoteWrite
	be.PutUint32(key[4:], q.number<<8|w.Key&0xff)
	be.PutUint64(key[16:], w.Addr)
	be.PutUint64(key[24:], uint64(w.Length))

	list := q.block(at + 2)
	*list = block{}
	putData((*[segmentSize]byte)(list[:]), w.Addr, w.Length, w.RegionKey)
	return grantBlocks
}

// putRevoke writes the entry that frees a window.
func (q *qp) putRevoke(at uint32, w *provider.Window, flags uint32) uint32 {
	b := q.block(at)
	putControl(b, at, opcodeUMR, q.number, revokeBlocks*segmentsPerBlock, flags, w.Key)
	putUMR(b, umrCheckQP, 0, 0)

	key := q.block(at + 1)
	key[0] = keyFree
	be.PutUint32(key[4:], keyNoQP)
	return revokeBlocks
}

func putUMR(b *block, check uint8, listSize uint16, mask uint64) {
	clear(b[segmentSize:])
	b[16] = umrInline | umrOffset | check
	be.PutUint16(b[20:], listSize)
	be.PutUint64(b[24:], maskFree|maskKey|maskQP|mask)
}
