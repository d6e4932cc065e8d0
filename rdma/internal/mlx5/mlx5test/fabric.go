//go:build linux && (amd64 || arm64)

package mlx5test

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/host"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A Fabric is hosts on one switch.
type Fabric struct {
	t testing.TB

	mu     sync.Mutex // guards the whole model
	hosts  []*Host
	qps    map[uint32]*qp // numbers are unique in the fabric
	lastQP uint32
}

// NewFabric returns an empty fabric, which reports faults to t.
func NewFabric(t testing.TB) *Fabric {
	return &Fabric{t: t, qps: map[uint32]*qp{}, lastQP: 0xabcc}
}

func (f *Fabric) fault(format string, args ...any) {
	f.t.Errorf("model adapter: "+format, args...)
}

// A Generation is an age of the kernel's interface.
type Generation int

// The generations, newest first.
const (
	Current     Generation = iota // native methods and dynamic UARs, as since Linux 5.8
	WrappedOnly                   // commands inside an ioctl, and static UARs, as in Linux 5.0
	WriteOnly                     // no ioctl at all, as in Linux 4.18
)

// Options vary a host. The zero value is a current kernel with RoCE.
type Options struct {
	Generation  Generation
	InfiniBand  bool
	CQEVersion0 bool // completions have no user index
	NoWindows   bool // the adapter has no memory windows
	// RefusesBinds fails every bind of a window, and RefusesAtomicMask those that name the atomic bit.
	RefusesBinds, RefusesAtomicMask bool
	Memlock                         uint64 // a limit on pinned bytes
	Driver                          uint32 // the id of some other driver
	UARsTaken                       uint32 // by other programs
	// Unprivileged refuses ports below 1024.
	Unprivileged bool
	// LoseConfirmations drops the last message of each handshake towards this host.
	LoseConfirmations bool
}

// A Host is a kernel with one adapter of one port.
type Host struct {
	*Fabric
	Options
	addrs    []netip.Addr
	lid      uint16
	down     bool
	removed  bool
	pinned   uint64
	contexts []*Context
	keys     map[uint32]*key // by the key's high 24 bits
	lastKey  uint32
	lastCQ   uint32
	lastUAR  uint32
	ids      []*cmID
	lastPort uint16

	failing    map[uint32]error // by command
	routeError syscall.Errno
}

// Host adds a host with some addresses.
func (f *Fabric) Host(o Options, addrs ...netip.Addr) *Host {
	f.mu.Lock()
	defer f.mu.Unlock()
	h := &Host{
		Fabric: f, Options: o, addrs: addrs, lid: uint16(0x101 + len(f.hosts)), keys: map[uint32]*key{},
		lastKey: 0x11, lastCQ: 0x76, lastUAR: 0x40 + o.UARsTaken, lastPort: 40000, failing: map[uint32]error{},
	}
	f.hosts = append(f.hosts, h)
	return h
}

func (f *Fabric) hostAt(a netip.Addr) *Host {
	for _, h := range f.hosts {
		if !h.removed && slices.Contains(h.addrs, a) {
			return h
		}
	}
	return nil
}

func (h *Host) reaches(peer *Host) bool {
	return peer != nil && !h.down && !h.removed && !peer.down && !peer.removed
}

// Stack opens a Stack on the host, which the end of the test closes.
func (h *Host) Stack() verbs.Stack {
	s, err := host.OpenOn(h)
	if err != nil {
		h.t.Fatal(err)
	}
	h.t.Cleanup(func() {
		if err := s.Close(); err != nil {
			h.t.Errorf("close the stack: %v", err)
		}
	})
	return s
}

func (h *Host) guid() [8]byte { return [8]byte{0x0c, 0x42, 0xa1, 6: byte(h.lid >> 8), byte(h.lid)} }

// Devices implements kernel.Kernel.
func (h *Host) Devices() ([]kernel.Device, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.removed {
		return nil, nil
	}
	d := kernel.Device{
		Name: "mlx5_0", Index: uint32(h.lid), GUID: h.guid(), DriverID: cmp.Or(h.Driver, abi.DriverMLX5), Driver: "mlx5", Uverbs: "uverbs0",
	}
	if h.Driver != 0 {
		d.Driver = fmt.Sprint("driver", h.Driver)
	}
	return []kernel.Device{d}, nil
}

// MemlockLimit implements kernel.Kernel.
func (h *Host) MemlockLimit() uint64 { return cmp.Or(h.Memlock, kernel.Unlimited) }

// PinnedBytes implements kernel.Kernel.
func (h *Host) PinnedBytes() (uint64, bool) { return h.Live().Pinned, true }

// FailCommand makes the firmware fail a uverbs command with an errno, or with nil no longer.
func (h *Host) FailCommand(command uint32, errno error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failing[command] = errno
}

// FailRoutes makes the resolution of routes fail as a subnet manager's query does.
func (h *Host) FailRoutes(errno syscall.Errno) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.routeError = errno
}

// SetLink takes the port down or up.
func (h *Host) SetLink(up bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.down = !up
	event := uint32(abi.EventPortError)
	if up {
		event = abi.EventPortActive
	}
	for _, c := range h.contexts {
		c.raise(event, 1)
	}
}

// Remove unplugs the adapter. Nothing that is outstanding on it completes.
func (h *Host) Remove() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, id := range h.ids {
		id.post(abi.CMEventDeviceRemoval, 0, nil)
		id.hangUp()
	}
	h.removed = true
	for _, c := range slices.Clone(h.contexts) {
		c.raise(abi.EventDeviceFatal, 0)
		c.release()
	}
}

// Live counts what exists on a host.
type Live struct {
	QPs, CQs, Regions, Windows, IDs int
	Pinned                          uint64
}

// Live returns the present counts.
func (h *Host) Live() Live {
	h.mu.Lock()
	defer h.mu.Unlock()
	l := Live{IDs: len(h.ids), Pinned: h.pinned}
	for _, c := range h.contexts {
		l.QPs += len(c.qps)
		l.CQs += len(c.cqs)
		l.Regions += len(c.regions)
		l.Windows += len(c.windows)
	}
	return l
}

// Progress tells how far the counters of a host's present queues have run.
type Progress struct {
	SendBlocks, Recvs, Completions uint32 // the most of any one queue
}

// Progress returns the present counts.
func (h *Host) Progress() (p Progress) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, c := range h.contexts {
		for _, q := range c.qps {
			p.SendBlocks, p.Recvs = max(p.SendBlocks, q.executed), max(p.Recvs, q.received)
		}
		for _, q := range c.cqs {
			p.Completions = max(p.Completions, q.produced)
		}
	}
	return p
}

// Tuning is how a host's present objects were set up for speed.
type Tuning struct {
	Vectors        []int   // of the completion queues, sorted
	TrafficClasses []uint8 // of the queue pairs, sorted
	RelaxedRegions int
}

// Tuning returns the present settings.
func (h *Host) Tuning() (t Tuning) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, c := range h.contexts {
		for _, q := range c.cqs {
			t.Vectors = append(t.Vectors, int(q.vector))
		}
		for _, q := range c.qps {
			t.TrafficClasses = append(t.TrafficClasses, q.path.TrafficClass)
		}
		for _, k := range c.regions {
			if k.access&abi.AccessRelaxed != 0 {
				t.RelaxedRegions++
			}
		}
	}
	slices.Sort(t.Vectors)
	slices.Sort(t.TrafficClasses)
	return t
}

// QPs returns the numbers of the host's queue pairs, oldest first.
func (h *Host) QPs() (numbers []uint32) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for number, q := range h.qps {
		if q.context.host == h {
			numbers = append(numbers, number)
		}
	}
	slices.Sort(numbers)
	return numbers
}

// FailNext makes a queue pair's next send entry fail with a syndrome.
func (f *Fabric) FailNext(qp uint32, syndrome uint8) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.qps[qp].failNext = syndrome
}

// Misreport writes a successful completion that belongs to no request into a queue
// pair's completion queue, in the name of any queue pair.
func (f *Fabric) Misreport(qp, inNameOf uint32, receive bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	q := f.qps[qp]
	e := completion{kind: cqeSend, qp: inNameOf, index: q.index, counter: uint16(q.executed + 7)}
	if receive {
		e.kind = cqeRecv
	}
	q.sendCQ.add(e)
}
