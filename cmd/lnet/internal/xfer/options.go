package xfer

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// DefaultTimeout is the silence that ends a transfer.
const DefaultTimeout = 30 * time.Second

const (
	tick = 100 * time.Millisecond
	// partingTime bounds the last words of a side that was interrupted, or has failed.
	partingTime = 500 * time.Millisecond
)

var errInterrupted = errors.New("interrupted")

// Options are the settings of either side. The zero value works.
type Options struct {
	// Timeout bounds the other side's silence, once a transfer has begun.
	Timeout time.Duration
	// Progress, if set, is called as the transfer begins and then ten times a
	// second. The size is -1 if it is unknown. It must not block.
	Progress func(bytes, size int64)
}

func (o *Options) timeout() time.Duration { return cmp.Or(o.Timeout, DefaultTimeout) }

func (o *Options) report(bytes, size int64) {
	if o.Progress != nil {
		o.Progress(bytes, size)
	}
}

// Result describes a transfer, as far as it went.
type Result struct {
	// Peer is the other side, and zero if no transfer began.
	Peer    wire.NID
	Bytes   int64
	Elapsed time.Duration
	// Digest is the stream's XXH64, if the transfer succeeded.
	Digest uint64
}

// silence measures the time since the last sign of life. It counts ticks, so the
// time for which this process was itself stopped is not held against its peer.
type silence time.Duration

func (s *silence) reset() { *s = 0 }

// exceeds counts a tick.
func (s *silence) exceeds(limit time.Duration) bool {
	*s += silence(tick)
	return time.Duration(*s) > limit
}

// windows are the numbers of chunks to try for, in turn. The first fills a long
// path. The others leave room for connections within the usual memlock limit of
// 8 MiB, on one RDMA interface and on two.
var windows = []int{48, 10, 5}

// allocate returns chunk buffers, registered if the limits allow it.
func allocate(node *transport.Node) (buffers [][]byte, free func()) {
	for _, count := range windows {
		if memory, err := node.Alloc(count * chunkSize); err == nil {
			// A failure to free leaves the memory to the end of the process.
			return slices.Collect(slices.Chunk(memory.Bytes(), chunkSize)), func() { _ = memory.Free() }
		}
	}
	return heapBuffers(windows[1]), func() {}
}

func heapBuffers(count int) [][]byte {
	return slices.Collect(slices.Chunk(make([]byte, count*chunkSize), chunkSize))
}
