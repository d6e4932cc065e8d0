package udp

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
)

const (
	receiveBatch = 32
	// mergedBatch keeps a batch of merged datagrams within the processor's cache.
	mergedBatch = 3
	// slotSize holds any datagram, and keeps the slots from sharing cache sets.
	slotSize = 1<<16 + 4160
)

// mmsghdr is the kernel's struct of that name.
type mmsghdr struct {
	unix.Msghdr
	length uint32
}

type receiver struct {
	fd       int
	limit    int // datagrams to ask for
	buffer   []byte
	messages [receiveBatch]mmsghdr
	pieces   [receiveBatch]unix.Iovec
	sources  [receiveBatch]unix.RawSockaddrInet4
	controls [receiveBatch][2]intControl // the class, and the size of merged packets
	batch    [receiveBatch]packet.Datagram
}

// intControl is a control message with a value of up to 8 bytes.
type intControl struct {
	unix.Cmsghdr
	value [8]byte
}

func (r *receiver) init(fd int, local netip.Addr) {
	r.fd, r.limit, r.buffer = fd, receiveBatch, make([]byte, receiveBatch*slotSize)
	for i := range r.messages {
		r.pieces[i].Base = &r.buffer[i*slotSize]
		r.pieces[i].SetLen(slotSize)
		r.messages[i].Msghdr = unix.Msghdr{
			Name: (*byte)(unsafe.Pointer(&r.sources[i])), Namelen: unix.SizeofSockaddrInet4,
			Iov: &r.pieces[i], Iovlen: 1, Control: (*byte)(unsafe.Pointer(&r.controls[i])),
		}
		r.messages[i].SetControllen(int(unsafe.Sizeof(r.controls[i])))
		r.batch[i].Envelope = rocewire.Envelope{Dst: local.As4(), Flags: rocewire.DontFragment}
	}
}

func (r *receiver) receive() (batch []packet.Datagram, more bool) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVMMSG, uintptr(r.fd), uintptr(unsafe.Pointer(&r.messages)), uintptr(r.limit), unix.MSG_DONTWAIT, 0, 0)
	if errno != 0 {
		return nil, false
	}
	batch, more, r.limit = r.batch[:n], int(n) == r.limit, receiveBatch
	for i := range batch {
		d, m := &batch[i], &r.messages[i]
		d.Data, d.Segment, d.Class = r.buffer[i*slotSize:][:m.length], int(m.length), 0
		d.Envelope.Src, d.Envelope.SrcPort = r.sources[i].Addr, swap(r.sources[i].Port)
		for j := range int(m.Controllen) / int(unsafe.Sizeof(intControl{})) {
			if c := &r.controls[i][j]; c.Level == unix.IPPROTO_UDP {
				d.Segment = int(binary.NativeEndian.Uint32(c.value[:]))
			} else {
				d.Class = c.value[0]
			}
		}
		if len(d.Data) > 4*rocewire.MaxPacket {
			r.limit = mergedBatch
		}
		m.SetControllen(int(unsafe.Sizeof(r.controls[i])))
	}
	return batch, more
}

// swap turns a port from the network's byte order to the host's, or back.
func swap(port uint16) uint16 {
	var b [2]byte
	binary.NativeEndian.PutUint16(b[:], port)
	return binary.BigEndian.Uint16(b[:])
}
