// Package packet is the seam between the RoCE stack and the ways in which a host
// lets it send and receive packets.
package packet

import (
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/rocewire"
)

// Config describes the Link to open.
type Config struct {
	Addr      netip.Addr
	Interface hostnet.Interface // the one that has Addr
	Counters  *Counters
	// Returned is called, from a goroutine of the Link's, for an ICMP error about
	// a packet of SendControl. It gets as much of the packet as the error quotes.
	Returned func(to netip.Addr, packet []byte, cause syscall.Errno)
}

// Counters count what a Link has carried.
type Counters struct {
	Sent       atomic.Uint64 // packets
	SendErrors atomic.Uint64 // sends that the host refused, whose packets are lost

	// These are of packets that did not pass through the kernel's network stack.
	BypassSent, BypassReceived atomic.Uint64
	ZeroCopy                   atomic.Bool // the card reads and writes our memory itself
}

// An Opener takes UDP port 4791 of an address. It fails with a *verbs.HostError
// if the user can mend the cause.
type Opener func(Config) (Link, error)

// XDP opens a Link on AF_XDP. It is nil unless the program imports package rdma/xdp.
var XDP Opener

// A Link carries the packets of one local address. It is safe for concurrent use,
// except that Receive and Wait each have one caller at a time.
type Link interface {
	// Receive returns what has arrived, and whether more may be waiting. It never
	// blocks. The datagrams are valid until its next call.
	Receive() (batch []Datagram, more bool)
	// Wait parks the goroutine until something may have arrived, or Interrupt.
	Wait()
	// Interrupt makes the current Wait return, or else the next one.
	Interrupt()

	// RouteMTU returns the IP MTU of the route to a peer, and sends nothing.
	RouteMTU(to netip.Addr) (int, error)
	// NewPath returns a way to a peer, for one queue pair.
	NewPath(to netip.Addr, class uint8) (Path, error)
	// SendControl sends one packet that belongs to no Path. It may be lost.
	SendControl(to netip.Addr, h *rocewire.Header, payload []byte)

	// Privileged reports whether the process may bind ports below 1024.
	Privileged() bool
	// Capacity returns about how many bytes of payload can wait for Receive.
	Capacity() int
	// Dropped returns how many datagrams have found no room to wait in.
	Dropped() uint64

	// Close releases the port. Its Paths are closed, and no other call is under way.
	Close() error
}

// A Datagram is one packet, or several that the kernel has kept together.
type Datagram struct {
	Data []byte
	// Segment is the size of each packet but the last, which may be shorter.
	Segment int
	// Envelope has the first packet's IP id only if KnowsID is set.
	Envelope rocewire.Envelope
	KnowsID  bool
	Class    uint8 // the IP header's DSCP and ECN
}

// A Path sends to one peer from one UDP source port, by which switches choose a
// route. It has one caller at a time, and is an rc.Output.
type Path interface {
	Add(h *rocewire.Header, payload []byte, alone bool) (joined bool)
	Flush() (unsent int)
	// Start takes the path MTU once the two ends have agreed on it, and returns how many
	// full packets can join in one send.
	Start(mtu int) (segments int)
	// Port returns the source port, which is from 0xc000 up.
	Port() uint16
	Close() error
}
