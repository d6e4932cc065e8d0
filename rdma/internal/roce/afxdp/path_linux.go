package afxdp

import (
	"cmp"
	"net/netip"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
)

const (
	// A frame is sent from a slot of two chunks.
	txSlots  = 512
	slotSize = 2 * chunkSize
	// headSize is the part of a long frame that its first chunk holds.
	headSize = 128
	// kickEvery is how many frames gather before the kernel is told of them.
	kickEvery = 16
	// neighbourLife is how long a MAC address is used before the kernel is asked again.
	neighbourLife = time.Second
)

// sender is the one transmit ring of a link. A path holds mu from Add to Flush.
type sender struct {
	mu      sync.Mutex
	socket  *socket
	base    int            // of the first slot in the socket's memory
	free    []int          // slots; the one used last is still in the cache
	pending [txSlots]uint8 // chunks that the kernel has
	frames  int            // since the last kick
	icrc    rocewire.ICRC
}

func (s *sender) init(socket *socket, base int) {
	s.socket, s.base = socket, base
	for slot := range txSlots {
		s.free = append(s.free, slot)
	}
}

// frameStart returns where in the socket's memory a slot holds a frame of that size.
// A frame that needs both chunks has little more than its headers in the first. A kernel
// that copies it then allocates one page for it, and otherwise three.
func (s *sender) frameStart(slot, size int) int {
	at := s.base + slot*slotSize
	if size > chunkSize {
		at += chunkSize - headSize
	}
	return at
}

// post gives the kernel the frame of that size in a slot.
func (s *sender) post(slot, size int) {
	at := s.frameStart(slot, size)
	if s.pending[slot] = 1; size > chunkSize {
		head := chunkSize - at%chunkSize
		*s.socket.tx.advance() = unix.XDPDesc{Addr: uint64(at), Len: uint32(head), Options: unix.XDP_PKT_CONTD}
		at, size, s.pending[slot] = at+head, size-head, 2
	}
	*s.socket.tx.advance() = unix.XDPDesc{Addr: uint64(at), Len: uint32(size)}
	if s.frames++; s.frames == kickEvery {
		s.kick()
	}
}

// kick sends what is posted, and takes back the slots that have been sent.
// Without zero copy, one call sends only some of the ring.
func (s *sender) kick() {
	tx, done := &s.socket.tx, &s.socket.done
	tx.producer.Store(tx.next)
	for before := tx.consumer.Load(); before != tx.next && tx.needsWakeUp(); {
		s.socket.kick(unix.SYS_SENDTO)
		after := tx.consumer.Load()
		if after == before {
			break
		}
		before = after
	}
	for end := done.producer.Load(); done.next != end; {
		slot := (int(*done.advance()) - s.base) / slotSize
		if s.pending[slot]--; s.pending[slot] == 0 {
			s.free = append(s.free, slot)
		}
	}
	done.consumer.Store(done.next)
	s.frames = 0
}

// A route is the way that the packets of one batch take.
type route uint8

const (
	undecided route = iota
	byRing
	bySocket
)

type path struct {
	packet.Path // a UDP socket, which holds the source port
	link        *Link
	nextHop     [4]byte
	header      [headers]byte
	envelope    rocewire.Envelope
	hasMAC      bool
	askedAt     time.Time

	route        route
	sent, unsent int
}

// NewPath implements packet.Link.
func (l *Link) NewPath(to netip.Addr, class uint8) (packet.Path, error) {
	socket, err := l.Link.NewPath(to, class)
	if err != nil {
		return nil, err
	}
	from := l.config.Addr
	way, err := hostnet.RouteFrom(from, to)
	if err != nil || way.Local || way.Index != l.config.Interface.Index {
		l.needsMore.Store(true) // the peer's packets may still come this way
		return socket, nil
	}
	if l.paths.Add(1) > 1 {
		l.needsMore.Store(true)
	}
	p := &path{
		Path: socket, link: l, nextHop: cmp.Or(way.Gateway, to).As4(),
		envelope: rocewire.Envelope{Src: from.As4(), Dst: to.As4(), SrcPort: socket.Port(), Flags: rocewire.DontFragment},
	}
	const ttl = 64
	h := p.header[:]
	copy(h[6:], l.mac[:])
	be.PutUint16(h[etherType:], unix.ETH_P_IP)
	copy(h[ipStart:], []byte{0x45, class, 0, 0, 0, 0, rocewire.DontFragment >> 8, 0, ttl, unix.IPPROTO_UDP})
	copy(h[ipStart+12:], p.envelope.Src[:])
	copy(h[ipStart+16:], p.envelope.Dst[:])
	be.PutUint32(h[udpStart:], uint32(socket.Port())<<16|rocewire.Port)
	return p, nil
}

// askNeighbour reads the next hop's MAC address from the kernel's ARP table.
func (p *path) askNeighbour() {
	const complete = 2
	request := struct { // struct arpreq
		addr    unix.RawSockaddrInet4
		family  uint16
		mac     [14]byte
		flags   int32
		netmask unix.RawSockaddrInet4
		device  [unix.IFNAMSIZ]byte
	}{addr: unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: p.nextHop}}
	copy(request.device[:], p.link.config.Interface.Name)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(p.link.Socket()), unix.SIOCGARP, uintptr(unsafe.Pointer(&request)))
	p.hasMAC, p.askedAt = errno == 0 && request.flags&complete != 0, time.Now()
	copy(p.header[:6], request.mac[:])
}

// chooseRoute sends an ACK or a resend through the kernel now and then, since the
// kernel keeps an ARP entry true only while it uses the entry itself.
func (p *path) chooseRoute(alone bool) {
	refresh := alone && time.Since(p.askedAt) > neighbourLife
	if refresh || !p.hasMAC {
		p.askNeighbour()
	}
	if p.route = bySocket; p.hasMAC && !refresh {
		p.route = byRing
		p.link.sender.mu.Lock()
	}
}

func (p *path) Add(h *rocewire.Header, payload []byte, alone bool) (joined bool) {
	if p.route == undecided {
		p.chooseRoute(alone)
	}
	if p.route == bySocket {
		return p.Path.Add(h, payload, true)
	}
	s := &p.link.sender
	if len(s.free) == 0 && p.unsent == 0 {
		s.kick()
	}
	if len(s.free) == 0 || p.unsent > 0 {
		p.unsent++
		return false
	}
	slot := s.free[len(s.free)-1]
	s.free = s.free[:len(s.free)-1]
	size := headers + h.Size(len(payload))
	frame := s.socket.memory.Bytes()[s.frameStart(slot, size):][:size]
	encoded := s.icrc.Encode(&p.envelope, h, frame[headers:], payload)
	copy(frame, p.header[:])
	be.PutUint16(frame[ipStart+2:], uint16(headers-ipStart+len(encoded)))
	be.PutUint16(frame[ipStart+10:], checksum(frame[ipStart:udpStart]))
	be.PutUint16(frame[udpStart+4:], uint16(rocewire.UDPSize+len(encoded)))
	s.post(slot, size)
	p.sent++
	return false
}

func (p *path) Start(mtu int) (segments int) {
	if mtu < chunkSize/2 {
		p.link.needsMore.Store(true)
	}
	return 1
}

func (p *path) Flush() (unsent int) {
	if p.route == byRing {
		p.link.sender.kick()
		p.link.sender.mu.Unlock()
		p.link.config.Counters.Sent.Add(uint64(p.sent))
		p.link.config.Counters.BypassSent.Add(uint64(p.sent))
	}
	unsent = p.unsent + p.Path.Flush()
	p.route, p.sent, p.unsent = undecided, 0, 0
	return unsent
}

func (p *path) Close() error {
	p.link.paths.Add(-1)
	return p.Path.Close()
}

// checksum is that of an IPv4 header.
func checksum(header []byte) uint16 {
	var sum uint32
	for i := 0; i < len(header); i += 2 {
		sum += uint32(be.Uint16(header[i:]))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}
