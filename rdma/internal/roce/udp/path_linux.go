package udp

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
)

const (
	// The kernel's limits on one segmented send.
	maxSegments = 64
	maxDatagram = 1<<16 - 1 - rocewire.IPv4Size - rocewire.UDPSize

	sendBatch = 32
	// lowestPort begins the source ports that RoCE uses by convention.
	lowestPort = 0xc000
)

// sender is what the paths of a link share.
type sender struct {
	counters      *packet.Counters
	cannotSegment atomic.Bool // the kernel has refused a segmented send
}

// A batch holds the datagrams of one sendmmsg. Each is a run of packets of one
// size, but for a shorter last one, which the kernel or the card cuts apart.
type batch struct {
	buffer [maxDatagram + 2*rocewire.MaxPacket]byte
	used   int
	count  int
	runs   [sendBatch]run
	icrc   rocewire.ICRC

	messages [sendBatch]mmsghdr
	pieces   [sendBatch]unix.Iovec
	controls [sendBatch]intControl
}

type run struct {
	start, size      int
	segment, packets int
	open             bool // another packet may join
	alone            bool
	checksum         bool
}

// batches are held only from Add to Flush, so that an idle path costs little memory.
var batches = sync.Pool{New: func() any { return new(batch) }}

type path struct {
	*sender
	fd        int
	to        unix.RawSockaddrInet4
	envelope  rocewire.Envelope
	checksums bool // the socket adds a UDP checksum
	batch     *batch
	unsent    int // packets since the socket was found full
}

// NewPath implements packet.Link.
func (l *Link) NewPath(to netip.Addr, class uint8) (packet.Path, error) {
	p, err := l.newPath(class)
	if err != nil {
		return nil, err
	}
	p.aim(to)
	return p, nil
}

func (l *Link) newPath(class uint8) (*path, error) {
	p := &path{sender: &l.sender, envelope: rocewire.Envelope{Src: l.config.Addr.As4(), Flags: rocewire.DontFragment}}
	var err error = unix.EADDRINUSE
	for try := 0; try < 1000 && errors.Is(err, unix.EADDRINUSE); try++ {
		p.envelope.SrcPort = lowestPort | uint16(rand.Uint32())
		p.fd, err = bound(l.config.Addr, int(p.envelope.SrcPort))
	}
	if err != nil {
		return nil, err
	}
	growBuffer(p.fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, sendBuffer)
	if unix.SetsockoptInt(p.fd, unix.IPPROTO_UDP, unix.UDP_SEGMENT, 0) != nil {
		p.cannotSegment.Store(true) // a kernel before 4.18 would ignore the request
	}
	err = errors.Join(
		setOption(p.fd, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO),
		setOption(p.fd, unix.IPPROTO_IP, unix.IP_TOS, int(class)),
		setOption(p.fd, unix.SOL_SOCKET, unix.SO_NO_CHECK, 1),
		setOption(p.fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0), // nothing reads it
	)
	if err != nil {
		_ = p.Close()
		return nil, err
	}
	return p, nil
}

func (p *path) aim(to netip.Addr) {
	p.envelope.Dst = to.As4()
	p.to = unix.RawSockaddrInet4{Family: unix.AF_INET, Port: swap(rocewire.Port), Addr: to.As4()}
}

func (p *path) Port() uint16 { return p.envelope.SrcPort }

func (p *path) Start(mtu int) (segments int) {
	if p.cannotSegment.Load() {
		return 1
	}
	return min(maxSegments, maxDatagram/(rocewire.BTHSize+mtu+rocewire.ICRCSize))
}

func (p *path) Close() error { return unix.Close(p.fd) }

func (p *path) Add(h *rocewire.Header, payload []byte, alone bool) (joined bool) {
	if p.batch == nil {
		p.batch = batches.Get().(*batch)
	}
	b, size := p.batch, h.Size(len(payload))
	alone = alone || p.cannotSegment.Load()
	r := &b.runs[max(b.count-1, 0)]
	joined = b.count > 0 && r.open && !alone && size <= r.segment && r.packets < maxSegments &&
		r.size+size <= maxDatagram && b.used+size <= len(b.buffer)
	if !joined {
		// A new run should have room to grow long.
		if b.count == sendBatch || b.used > len(b.buffer)/2 {
			p.send()
		}
		r = &b.runs[b.count]
		*r = run{start: b.used, segment: size, alone: alone}
		b.count++
	}
	p.envelope.ID = uint16(r.packets)
	b.icrc.Encode(&p.envelope, h, b.buffer[b.used:], payload)
	r.size, r.packets, r.open = r.size+size, r.packets+1, !alone && size == r.segment
	b.used += size
	return joined
}

func (p *path) Flush() (unsent int) {
	if p.batch != nil {
		p.send()
		batches.Put(p.batch)
	}
	unsent, p.unsent, p.batch = p.unsent, 0, nil
	return unsent
}

// send empties the batch. A lone packet has no UDP checksum, as RoCE recommends,
// but the kernel segments nothing without one. A packet that merely found no run to
// join is sent like the one before it: a receiver that merges packets holds back
// only those with a checksum, so one without would overtake them.
func (p *path) send() {
	b, checksum := p.batch, p.checksums
	for i := range b.count {
		r := &b.runs[i]
		checksum = r.packets > 1 || checksum && !r.alone
		r.checksum = checksum
		p.describe(i)
	}
	for next := 0; next < b.count; {
		first, end := &b.runs[next], next+1
		for end < b.count && b.runs[end].checksum == first.checksum {
			end++
		}
		if p.unsent > 0 {
			p.unsent += b.packetsIn(next, end)
			next = end
			continue
		}
		p.setChecksums(first.checksum)
		n, _, errno := unix.RawSyscall6(unix.SYS_SENDMMSG, uintptr(p.fd), uintptr(unsafe.Pointer(&b.messages[next])), uintptr(end-next), unix.MSG_DONTWAIT, 0, 0)
		switch errno {
		case 0:
			end = next + int(n)
			p.counters.Sent.Add(uint64(b.packetsIn(next, end)))
		case unix.EAGAIN:
			p.unsent = b.packetsIn(next, end)
		default: // the packets are lost, as they could be on the way
			if p.counters.SendErrors.Add(1); first.packets > 1 && errno == unix.EIO {
				p.cannotSegment.Store(true)
			}
			end = next + 1
		}
		next = end
	}
	b.used, b.count = 0, 0
}

func (p *path) describe(i int) {
	b := p.batch
	r, m := &b.runs[i], &b.messages[i]
	b.pieces[i].Base = &b.buffer[r.start]
	b.pieces[i].SetLen(r.size)
	m.Msghdr = unix.Msghdr{Name: (*byte)(unsafe.Pointer(&p.to)), Namelen: unix.SizeofSockaddrInet4, Iov: &b.pieces[i], Iovlen: 1}
	if r.packets > 1 {
		c := &b.controls[i]
		c.Level, c.Type = unix.IPPROTO_UDP, unix.UDP_SEGMENT
		c.SetLen(unix.CmsgLen(2))
		binary.NativeEndian.PutUint16(c.value[:], uint16(r.segment))
		m.Control = (*byte)(unsafe.Pointer(c))
		m.SetControllen(unix.CmsgSpace(2))
	}
}

func (b *batch) packetsIn(from, to int) (packets int) {
	for _, r := range b.runs[from:to] {
		packets += r.packets
	}
	return packets
}

func (p *path) setChecksums(on bool) {
	if on == p.checksums {
		return
	}
	noCheck := int32(1)
	if p.checksums = on; on {
		noCheck = 0
	}
	_, _, _ = unix.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(p.fd), unix.SOL_SOCKET, unix.SO_NO_CHECK, uintptr(unsafe.Pointer(&noCheck)), 4, 0)
}
