package udp

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/rocewire"
)

// control is the socket that sends the connection manager's messages to all
// peers, and hears the ICMP errors that they cause.
type control struct {
	file *os.File
	done chan struct{} // closed when the goroutine that reads errors has ended

	mu       sync.Mutex
	fd       int
	envelope rocewire.Envelope
	icrc     rocewire.ICRC
	buffer   [rocewire.MaxPacket]byte
}

func (l *Link) openControl() (*control, error) {
	p, err := l.newPath(0)
	if err != nil {
		return nil, err
	}
	growBuffer(p.fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, sendBuffer) // errors wait in it
	c := &control{file: os.NewFile(uintptr(p.fd), "udp"), done: make(chan struct{}), fd: p.fd, envelope: p.envelope}
	raw, err := c.file.SyscallConn()
	if err = errors.Join(err, setOption(c.fd, unix.IPPROTO_IP, unix.IP_RECVERR, 1)); err != nil {
		_ = c.file.Close()
		return nil, err
	}
	go func() {
		defer close(c.done)
		// A write-wait wakes for errors too, and unlike a read-wait it never fails for one.
		_ = raw.Write(func(uintptr) bool {
			for c.readError(l.config.Returned) {
			}
			return false
		})
	}()
	return c, nil
}

// readError passes on one error, and reports whether there was any.
func (c *control) readError(returned func(netip.Addr, []byte, syscall.Errno)) bool {
	var quoted [512]byte
	var oob [128]byte
	n, oobn, _, to, err := unix.Recvmsg(c.fd, quoted[:], oob[:], unix.MSG_ERRQUEUE)
	if err != nil {
		return false
	}
	messages, _ := unix.ParseSocketControlMessage(oob[:oobn])
	for _, m := range messages {
		if to, ok := to.(*unix.SockaddrInet4); ok && m.Header.Type == unix.IP_RECVERR && len(m.Data) >= 4 {
			returned(netip.AddrFrom4(to.Addr), quoted[:n], syscall.Errno(binary.NativeEndian.Uint32(m.Data)))
		}
	}
	return true
}

// SendControl implements packet.Link.
func (l *Link) SendControl(to netip.Addr, h *rocewire.Header, payload []byte) {
	c := l.control
	c.mu.Lock()
	defer c.mu.Unlock()
	c.envelope.Dst = to.As4()
	packet := c.icrc.Encode(&c.envelope, h, c.buffer[:], payload)
	// A send can fail with the ICMP error of an earlier one, to any peer.
	for range 3 {
		if unix.Sendto(c.fd, packet, 0, &unix.SockaddrInet4{Addr: to.As4(), Port: rocewire.Port}) == nil {
			l.config.Counters.Sent.Add(1)
			return
		}
	}
	// Packets that wait for the ARP replies of dead hosts can fill the socket, and
	// must not make a live host look dead. This one gets a socket of its own.
	p, err := l.NewPath(to, 0)
	if err != nil {
		l.config.Counters.SendErrors.Add(1)
		return
	}
	p.Add(h, payload, true)
	p.Flush()
	_ = p.Close()
}

func (c *control) close() error {
	err := c.file.Close()
	<-c.done
	return err
}
