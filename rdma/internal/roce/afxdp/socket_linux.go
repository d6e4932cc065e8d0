package afxdp

import (
	"errors"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/mem"
)

const (
	// chunkSize is the unit of a socket's memory. A longer frame takes two chunks.
	chunkSize = 4096
	// spareChunks hold the messages beside one connection's transfers, even if it has 256 credits.
	spareChunks = 256
)

// A ring is shared with the kernel. One side produces entries and the other consumes them.
type ring[T any] struct {
	mapping                   []byte
	producer, consumer, flags *atomic.Uint32
	entries                   []T
	// next is our index, which is published in batches.
	next uint32
}

func (r *ring[T]) open(fd int, page int64, at unix.XDPRingOffset, size int) (err error) {
	var entry T
	r.mapping, err = unix.Mmap(fd, page, int(at.Desc)+size*int(unsafe.Sizeof(entry)), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	word := func(offset uint64) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&r.mapping[offset])) }
	r.producer, r.consumer, r.flags = word(at.Producer), word(at.Consumer), word(at.Flags)
	r.entries = unsafe.Slice((*T)(unsafe.Pointer(&r.mapping[at.Desc])), size)
	return nil
}

// advance returns the entry at our index, and moves on.
func (r *ring[T]) advance() *T {
	r.next++
	return &r.entries[(r.next-1)&uint32(len(r.entries)-1)]
}

func (r *ring[T]) needsWakeUp() bool { return r.flags.Load()&unix.XDP_RING_NEED_WAKEUP != 0 }

// A socket serves one queue of the interface. Its memory has the chunks to receive
// into, and then those to send from.
type socket struct {
	fd         int
	memory     *mem.Pages
	fill, done ring[uint64]
	rx, tx     ring[unix.XDPDesc]
	inUse      int // how many of the chunks to receive into have been given to the kernel
}

// The numbers of chunks are powers of two.
type socketConfig struct {
	index, queue       int
	rxChunks, txChunks int
	flags              uint16
	node               int
}

func openSocket(c socketConfig) (_ *socket, err error) {
	s := new(socket)
	if s.fd, err = unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0); err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	defer func() {
		if err != nil {
			_ = s.close()
		}
	}()
	if s.memory, err = mem.Alloc((c.rxChunks+c.txChunks)*chunkSize, c.node); err != nil {
		return nil, err
	}
	if err = s.openRings(c); err != nil {
		return nil, err
	}
	s.useChunks(c.firstChunks())
	s.fill.producer.Store(s.fill.next)
	_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, c.txChunks*chunkSize) // it bounds copies in flight

	// The kernel frees the queue of a socket that has just closed in the background.
	for try := 0; ; try++ {
		err = unix.Bind(s.fd, &unix.SockaddrXDP{Flags: c.flags | unix.XDP_USE_NEED_WAKEUP, Ifindex: uint32(c.index), QueueID: uint32(c.queue)})
		if err != unix.EBUSY || try == 200 {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	if s.zeroCopy() { // the host's own traffic needs chunks too
		s.useChunks(c.rxChunks)
		s.fill.producer.Store(s.fill.next)
	}
	return s, os.NewSyscallError("bind", err)
}

// firstChunks returns how many chunks to receive into while there is one connection with long
// frames. The kernel takes them in turn, so the fewer there are, the likelier each is to be in
// the cache. Such frames bring 2 KiB a chunk, so the link's capacity takes a quarter of them.
func (c socketConfig) firstChunks() int {
	if c.flags&unix.XDP_USE_SG == 0 {
		return c.rxChunks
	}
	return c.rxChunks/4 + spareChunks
}

// useChunks adds to the fill ring until count chunks are in use. The caller publishes them.
func (s *socket) useChunks(count int) {
	for ; s.inUse < count; s.inUse++ {
		*s.fill.advance() = uint64(s.inUse * chunkSize)
	}
}

func (s *socket) openRings(c socketConfig) error {
	memory := s.memory.Bytes()
	registration := unix.XDPUmemReg{Addr: uint64(uintptr(unsafe.Pointer(&memory[0]))), Len: uint64(len(memory)), Size: chunkSize}
	if _, _, errno := unix.Syscall6(unix.SYS_SETSOCKOPT, uintptr(s.fd), unix.SOL_XDP, unix.XDP_UMEM_REG,
		uintptr(unsafe.Pointer(&registration)), unsafe.Sizeof(registration), 0); errno != 0 {
		return os.NewSyscallError("setsockopt XDP_UMEM_REG", errno)
	}
	// With zero copy the card receives all of the queue's traffic into our chunks, the host's
	// own too. Only half of them can wait for us, so that it goes on while we are stopped.
	waiting := c.rxChunks / 2
	for option, size := range map[int]int{
		unix.XDP_UMEM_FILL_RING: c.rxChunks, unix.XDP_RX_RING: waiting, unix.XDP_UMEM_COMPLETION_RING: c.txChunks, unix.XDP_TX_RING: c.txChunks,
	} {
		if err := unix.SetsockoptInt(s.fd, unix.SOL_XDP, option, size); err != nil {
			return os.NewSyscallError("setsockopt", err)
		}
	}
	at, err := getOption[unix.XDPMmapOffsets](s.fd, unix.XDP_MMAP_OFFSETS)
	if err != nil {
		return err
	}
	return errors.Join(
		s.fill.open(s.fd, unix.XDP_UMEM_PGOFF_FILL_RING, at.Fr, c.rxChunks), s.rx.open(s.fd, unix.XDP_PGOFF_RX_RING, at.Rx, waiting),
		s.done.open(s.fd, unix.XDP_UMEM_PGOFF_COMPLETION_RING, at.Cr, c.txChunks), s.tx.open(s.fd, unix.XDP_PGOFF_TX_RING, at.Tx, c.txChunks),
	)
}

func getOption[T any](fd, name int) (value T, err error) {
	size := uint32(unsafe.Sizeof(value))
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_XDP, uintptr(name),
		uintptr(unsafe.Pointer(&value)), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		err = os.NewSyscallError("getsockopt", errno)
	}
	return value, err
}

func (s *socket) zeroCopy() bool {
	options, _ := getOption[uint32](s.fd, unix.XDP_OPTIONS)
	return options&unix.XDP_OPTIONS_ZEROCOPY != 0
}

func (s *socket) dropped() uint64 {
	count, _ := getOption[unix.XDPStatistics](s.fd, unix.XDP_STATISTICS)
	return count.Rx_dropped + count.Rx_ring_full
}

// kick makes the kernel look at a ring. The call is SYS_SENDTO or SYS_RECVFROM.
func (s *socket) kick(call uintptr) {
	_, _, _ = unix.RawSyscall6(call, uintptr(s.fd), 0, 0, unix.MSG_DONTWAIT, 0, 0)
}

func (s *socket) close() (err error) {
	for _, mapping := range [][]byte{s.fill.mapping, s.done.mapping, s.rx.mapping, s.tx.mapping} {
		if mapping != nil {
			err = errors.Join(err, unix.Munmap(mapping))
		}
	}
	if err = errors.Join(err, unix.Close(s.fd)); s.memory != nil {
		err = errors.Join(err, s.memory.Close())
	}
	return err
}
