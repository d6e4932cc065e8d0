package afxdp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/udp"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const (
	maxFrame = headers + rocewire.MaxPacket
	// receiveBatch is small, so that an ACK does not wait for the frames behind its request.
	receiveBatch = 16
	// rxChunks is how many chunks each queue receives into. It is halved on a card with manyQueues.
	rxChunks   = 4096
	manyQueues = 8
	// pageMTU is the largest MTU whose frames every driver keeps in one page.
	pageMTU = 3000
)

var be = binary.BigEndian

// A Link is a packet.Link on one AF_XDP socket for each receive queue.
type Link struct {
	*udp.Link
	config  packet.Config
	mac     [6]byte
	filter  *filter
	sockets []*socket
	sender  sender
	busy    *busyPoller // or nil

	paths     atomic.Int32 // those that are open and send by the ring
	needsMore atomic.Bool  // the first chunks may not hold what peers can send

	// Receive has these to itself.
	first  int // the socket to read first
	batch  []packet.Datagram
	joined [receiveBatch][maxFrame]byte // frames that came in two chunks
}

// Open is a packet.Opener.
func Open(config packet.Config) (packet.Link, error) {
	nic := config.Interface
	mac, _ := net.ParseMAC(hostnet.Attribute(hostnet.Sysfs, "class/net", nic.Name, "address"))
	if nic.Loopback || len(mac) != 6 {
		return nil, &verbs.HostError{Kind: verbs.ErrNoDevice, Detail: "AF_XDP needs an Ethernet interface, and " + nic.Name + " is none", Cure: useUDP}
	}
	sockets, err := udp.NewLink(config)
	if err != nil {
		return nil, err
	}
	l := &Link{Link: sockets, config: config, mac: [6]byte(mac)}
	if err := l.open(); err != nil {
		_ = l.Close()
		return nil, explain(nic, err)
	}
	return l, nil
}

func (l *Link) open() (err error) {
	nic := l.config.Interface
	queues, _ := filepath.Glob(filepath.Join(hostnet.Sysfs, "class/net", nic.Name, "queues/rx-*"))
	count := max(1, len(queues))
	if l.filter, err = attachFilter(nic.Index, l.config.Addr, count, nic.MTU > pageMTU); err != nil {
		return err
	}
	c := socketConfig{index: nic.Index, rxChunks: rxChunks, txChunks: 2 * txSlots, node: hostnet.NUMANode(nic.Name)}
	if count >= manyQueues {
		c.rxChunks /= 2
	}
	if nic.MTU > pageMTU {
		c.flags |= unix.XDP_USE_SG
	}
	if l.filter.generic {
		c.flags |= unix.XDP_COPY // otherwise the kernel takes zero copy where the driver offers it
	}
	for c.queue = range count {
		s, err := openSocket(c)
		if err != nil {
			return err
		}
		l.sockets = append(l.sockets, s)
		if err := errors.Join(l.Watch(s.fd), l.filter.add(c.queue, s.fd)); err != nil {
			return err
		}
		c.txChunks = 1 // only the first sends
	}
	l.sender.init(l.sockets[0], c.rxChunks*chunkSize)
	l.config.Counters.ZeroCopy.Store(l.sockets[0].zeroCopy())
	if runtime.GOMAXPROCS(0) > 1 && !l.filter.generic && isVeth(l.Socket(), nic.Name) {
		l.busy, _ = openBusyPoller(nic.Index) // it only saves time
	}
	return nil
}

const useUDP = "use --verbs udp"

func explain(nic hostnet.Interface, err error) error {
	e := &verbs.HostError{Kind: verbs.ErrNoDevice, Detail: fmt.Sprintf("AF_XDP does not work on %s: %v", nic.Name, err), Cure: useUDP}
	switch {
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EACCES):
		e.Kind, e.Detail = verbs.ErrPrivilege, "AF_XDP on "+nic.Name+" needs privilege"
		e.Cure = "run as root, grant CAP_BPF, CAP_NET_ADMIN, CAP_NET_RAW and CAP_IPC_LOCK, or " + useUDP
	case isTaken(err):
		e.Kind, e.Detail = verbs.ErrAddrInUse, nic.Name+" has another XDP program or socket, which is left alone"
		e.Cure = fmt.Sprintf("`ip link show %s` names it; end that, or %s", nic.Name, useUDP)
	case errors.Is(err, unix.ENOBUFS):
		e.Kind, e.Detail = verbs.ErrMemlock, "AF_XDP cannot pin the rings of "+nic.Name
		e.Cure = "raise `ulimit -l`, grant CAP_IPC_LOCK, or " + useUDP
	case errors.Is(err, unix.EINVAL) && nic.MTU > pageMTU:
		e.Cure = fmt.Sprintf("an MTU above %d needs Linux 6.6; %s", pageMTU, useUDP)
	}
	return e
}

// Receive implements packet.Link.
func (l *Link) Receive() ([]packet.Datagram, bool) {
	passed, more := l.Link.Receive()
	more = l.receiveFrames() || more
	if l.busy != nil {
		if len(l.batch)+len(passed) == 0 && l.busy.worthwhile {
			l.busy.poll()
			more = l.receiveFrames() || more
		}
		l.busy.watch(l.batch)
	}
	if len(l.batch) > 0 {
		l.config.Counters.BypassReceived.Add(uint64(len(l.batch)))
	}
	l.batch = append(l.batch, passed...)
	return l.batch, more
}

// receiveFrames starts a new batch, and reports whether a socket has more.
func (l *Link) receiveFrames() (more bool) {
	l.batch = l.batch[:0]
	l.first = (l.first + 1) % len(l.sockets)
	for i := range l.sockets {
		more = l.receiveFrom(l.sockets[(l.first+i)%len(l.sockets)]) || more
	}
	return more
}

// receiveFrom adds to the batch, and reports whether s has more. The chunks that
// it takes go back to the kernel only in its next call, when they have been read.
func (l *Link) receiveFrom(s *socket) (more bool) {
	if l.needsMore.Load() {
		s.useChunks(len(s.fill.entries))
	}
	if s.fill.producer.Load() != s.fill.next {
		s.fill.producer.Store(s.fill.next)
	}
	if s.fill.needsWakeUp() {
		s.kick(unix.SYS_RECVFROM)
	}
	end := s.rx.producer.Load()
	if s.rx.next == end {
		return false
	}
	for s.rx.next != end && len(l.batch) < receiveBatch {
		l.batch = append(l.batch, parse(s.takeFrame(end, l.joined[len(l.batch)][:])))
	}
	s.rx.consumer.Store(s.rx.next)
	return s.rx.next != end
}

// takeFrame takes the next frame of the receive ring, whose entries stop at end. The
// parts of a long frame are joined where they lie if their chunks are adjacent, as
// they mostly are, and otherwise in spare, which cuts off what no RoCE packet has.
func (s *socket) takeFrame(end uint32, spare []byte) []byte {
	memory := s.memory.Bytes()
	d := s.takeChunk()
	frame, inPlace := memory[d.Addr:][:d.Len], true
	for d.Options&unix.XDP_PKT_CONTD != 0 && s.rx.next != end {
		neighbour := d.Addr/chunkSize + 1
		if d = s.takeChunk(); inPlace && d.Addr/chunkSize != neighbour {
			frame, inPlace = spare[:copy(spare, frame)], false
		}
		added := copy(frame[len(frame):cap(frame)], memory[d.Addr:][:d.Len])
		frame = frame[:len(frame)+added]
	}
	return frame
}

func (s *socket) takeChunk() unix.XDPDesc {
	d := *s.rx.advance()
	*s.fill.advance() = d.Addr &^ (chunkSize - 1)
	return d
}

// parse reads a frame that the filter has taken. One whose lengths do not fit gives
// an empty datagram. The ICRC covers what the two checksums would.
func parse(frame []byte) (d packet.Datagram) {
	if len(frame) < headers {
		return d
	}
	ip, size := frame[ipStart:], int(be.Uint16(frame[udpStart+4:]))-rocewire.UDPSize
	if size < 0 || size > len(frame)-headers {
		return d
	}
	return packet.Datagram{
		Data: frame[headers:][:size], Segment: size, KnowsID: true, Class: ip[1],
		Envelope: rocewire.Envelope{
			Src: [4]byte(ip[12:]), Dst: [4]byte(ip[16:]), SrcPort: be.Uint16(frame[udpStart:]), ID: be.Uint16(ip[4:]), Flags: be.Uint16(ip[6:]),
		},
	}
}

// Capacity implements packet.Link. All that is invited may come to one queue, in packets of 1 KiB.
func (l *Link) Capacity() int { return len(l.sockets[0].rx.entries) * 1024 }

// Dropped implements packet.Link.
func (l *Link) Dropped() uint64 {
	count := l.Link.Dropped()
	for _, s := range l.sockets {
		count += s.dropped()
	}
	return count
}

// Close implements packet.Link.
func (l *Link) Close() (err error) {
	if l.filter != nil {
		err = l.filter.close()
	}
	if l.busy != nil {
		err = errors.Join(err, l.busy.close())
	}
	for _, s := range l.sockets {
		err = errors.Join(err, s.close())
	}
	return errors.Join(err, l.Link.Close())
}
