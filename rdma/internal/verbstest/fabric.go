// Package verbstest is a model of package verbs: hosts with one adapter each, on
// a fabric inside the process. It needs no device, and works under synctest.
//
// It is stricter than an adapter. A wrong key, a write out of bounds, a send with
// no receive posted, an overrun queue, a buffer that changes or is deregistered
// while the adapter has it, objects closed out of order and objects never closed
// each fail the test, unless it calls [Fabric.Expect]. The methods of [Host]
// script the faults of a real network.
package verbstest

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// How long the model tries before it gives up on a host that is cut off.
const (
	RetryTime       = 15 * time.Second // a request: RetriesExceeded
	UnreachableTime = 70 * time.Second // a connection request: ErrUnreachable
)

// A Mistake is a kind of thing that a correct program and its peer never do.
type Mistake string

// The kinds of Mistake.
const (
	BadLocalAccess  Mistake = "bad local access"
	BadRemoteAccess Mistake = "bad remote access"
	NotReady        Mistake = "receiver not ready"
	Misuse          Mistake = "misuse"
)

// A Fabric joins hosts. Requests take effect during the call that posts them.
type Fabric struct {
	t testing.TB

	// mu guards everything in the package.
	mu       sync.Mutex
	hosts    map[netip.Addr]*Host
	changed  chan struct{} // closed and replaced when a host is cut off or healed
	serial   uint32        // of keys and queue pairs
	expected []Mistake
	mistakes map[Mistake]int
}

// NewFabric returns an empty fabric, which looks for leaks when the test ends.
func NewFabric(t testing.TB) *Fabric {
	f := &Fabric{t: t, hosts: map[netip.Addr]*Host{}, changed: make(chan struct{}), mistakes: map[Mistake]int{}}
	t.Cleanup(func() {
		defer f.lock()()
		for addr, h := range f.hosts {
			if h.stats.Objects != 0 {
				t.Errorf("verbstest: %s has %d objects that were never closed, and %d bytes registered", addr, h.stats.Objects, h.stats.Locked)
			}
		}
	})
	return f
}

func (f *Fabric) lock() (unlock func()) {
	f.mu.Lock()
	return f.mu.Unlock
}

// Expect lets those mistakes pass. They still have an adapter's consequences.
func (f *Fabric) Expect(kinds ...Mistake) {
	defer f.lock()()
	f.expected = append(f.expected, kinds...)
}

// Count returns how often a mistake was made.
func (f *Fabric) Count(kind Mistake) int {
	defer f.lock()()
	return f.mistakes[kind]
}

func (f *Fabric) mistake(kind Mistake, format string, args ...any) {
	f.mistakes[kind]++
	if !slices.Contains(f.expected, kind) {
		f.t.Errorf("verbstest: %s: %s", kind, fmt.Sprintf(format, args...))
	}
}

func (f *Fabric) nextSerial() uint32 {
	f.serial++
	return f.serial
}

// Host returns the host with that address, and adds it if it is new. It has
// privilege, and no limit on locked memory. Hosts in different /16 networks have
// no route to each other.
func (f *Fabric) Host(addr netip.Addr) *Host {
	defer f.lock()()
	if f.hosts[addr] == nil {
		f.hosts[addr] = &Host{fabric: f, addr: addr, nextPort: 32768, memlock: -1}
	}
	return f.hosts[addr]
}

// Open is Host(addr).Open, in the form of a constructor.
func (f *Fabric) Open(addr netip.Addr) (verbs.Stack, error) { return f.Host(addr).Open(), nil }

// A Host has one address, on one adapter at a time.
type Host struct {
	fabric   *Fabric
	addr     netip.Addr
	stacks   []*stack
	bindings []*binding
	conns    []*conn
	nextPort uint16
	pageSize int
	adapter  int // counts the failovers
	stats    Stats

	memlock                                                int
	unprivileged, cut, down, gone, slow, stalling, pinning bool
}

// Stats are a host's counters and present levels.
type Stats struct {
	Objects     int // of every kind, that are open
	Locked      int // bytes registered
	OpenWindows int
	Requests    int // connection requests sent
	Doorbells   int
	Sends       int // OpSend requests
	Writes      int // OpWrite requests
	Signalled   int // send requests that asked for a completion
	Polls       int
	Vectors     []int       // of every completion queue made
	Nodes       []int       // wished for by every Alloc
	LastRoute   verbs.Route // given to Resolve
}

// The NUMA node and the number of completion vectors of every adapter.
const (
	Node    = 1
	Vectors = 4
)

// Stats returns the present figures.
func (h *Host) Stats() Stats {
	defer h.fabric.lock()()
	return h.stats
}

// SetMemlock limits the bytes that the host's stacks register between them.
func (h *Host) SetMemlock(limit int) { h.change(func() { h.memlock = limit }) }

// SetPageSize sets the page size that the adapter states. Call it before Open.
func (h *Host) SetPageSize(size int) { h.change(func() { h.pageSize = size }) }

// PinWindows makes the host's windows PinningWindows, as Soft-RoCE's are.
func (h *Host) PinWindows() { h.change(func() { h.pinning = true }) }

// DropPrivilege denies the ports below 1024.
func (h *Host) DropPrivilege() { h.change(func() { h.unprivileged = true }) }

// SetCut silently loses everything to and from the host, or stops doing so.
func (h *Host) SetCut(cut bool) { h.change(func() { h.cut = cut }) }

// HoldCompletions lets the host's send requests take effect, but not complete.
func (h *Host) HoldCompletions(hold bool) { h.change(func() { h.slow = hold }) }

// StallHandshakes makes the host never confirm a connection that a peer accepts.
func (h *Host) StallHandshakes() { h.change(func() { h.stalling = true }) }

// SetPort is SetCut with an event.
func (h *Host) SetPort(up bool) {
	h.change(func() {
		h.down = !up
		kind := verbs.PortDown
		if up {
			kind = verbs.PortUp
		}
		h.announce(verbs.Event{Kind: kind, Port: 1})
	})
}

// FailOver moves the address to another adapter, as a bond does. The event comes at
// once, and the move after the delay. Listeners and keys stay with the old adapter.
func (h *Host) FailOver(delay time.Duration) {
	h.change(func() { h.announce(verbs.Event{Kind: verbs.AddressChanged}) })
	time.Sleep(delay)
	h.change(func() { h.adapter, h.down = h.adapter+1, false })
}

// RemoveDevice makes the adapter vanish: nothing is flushed, and peers are not told.
func (h *Host) RemoveDevice() {
	h.change(func() {
		h.gone = true
		h.announce(verbs.Event{Kind: verbs.DeviceRemoved})
		for _, c := range h.conns {
			c.end(verbs.ErrDeviceGone)
			if c.qp != nil {
				c.qp.cq.Wake()
			}
		}
	})
}

// AddKernel gives a port to a listener that belongs to a kernel module.
func (h *Host) AddKernel(module string, port uint16) {
	h.change(func() { h.bindings = append(h.bindings, &binding{host: h, port: port, module: module}) })
}

// Inject adds a completion to the queue of the first connection to peer. If it
// names no queue pair, it gets that connection's.
func (h *Host) Inject(peer netip.Addr, done verbs.Completion) {
	h.change(func() {
		for _, c := range h.conns {
			if c.remote.Addr() == peer && c.qp != nil {
				if done.QP == 0 {
					done.QP = c.qp.number
				}
				c.qp.cq.push(entry{Completion: done})
				return
			}
		}
		h.fabric.t.Errorf("verbstest: %s has no connection to %s", h.addr, peer)
	})
}

// change applies f, and lets whatever was held up go on.
func (h *Host) change(f func()) {
	fabric := h.fabric
	defer fabric.lock()()
	f()
	close(fabric.changed)
	fabric.changed = make(chan struct{})
	for _, host := range fabric.hosts {
		for _, c := range host.conns {
			if c.qp != nil {
				c.qp.run()
			}
			c.passDisconnect()
		}
	}
}

func (h *Host) announce(e verbs.Event) {
	for _, s := range h.stacks {
		for _, w := range s.watchers {
			w <- e
		}
	}
}

func (h *Host) isolated() bool { return h.cut || h.down || h.gone }

func (h *Host) reaches(other *Host) bool { return other != nil && !h.isolated() && !other.isolated() }
