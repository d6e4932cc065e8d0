package roce

import (
	"crypto/rand"
	"fmt"
	mathrand "math/rand/v2"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/cm"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/rc"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// adapters are those that are open. A UDP port is held by the process, so its
// nodes, which differ in their rdma_cm ports, must share one adapter for an address.
var adapters = struct {
	sync.Mutex
	open map[netip.Addr]*adapter
}{open: map[netip.Addr]*adapter{}}

// began is the moment from which the protocols count time.
var began = time.Now().Add(-time.Second)

func now() time.Duration { return time.Since(began) }

// An adapter is all that there is one of for a local address.
type adapter struct {
	addr     netip.Addr
	info     verbs.DeviceInfo
	check    addressCheck
	link     packet.Link
	reader   reader
	budget   budget
	counters counters
	users    int // guarded by adapters

	mu      sync.Mutex
	manager *cm.Manager
	timer   alarm
	ports   map[uint16]*listener
	conns   map[*conn]struct{}
	qps     map[uint32]*qp
	madPSN  uint32
	closed  bool
}

func acquireAdapter(addr netip.Addr, options Options) (*adapter, error) {
	adapters.Lock()
	defer adapters.Unlock()
	a := adapters.open[addr]
	if a == nil {
		var err error
		if a, err = openAdapter(addr, options); err != nil {
			return nil, err
		}
		adapters.open[addr] = a
	} else if a.info.Driver != options.Driver {
		return nil, &verbs.HostError{Kind: verbs.ErrAddrInUse, Cure: "use the same verbs for both, or a second address",
			Detail: fmt.Sprintf("this process has %s open with the verbs %s", addr, a.info.Driver)}
	}
	a.users++
	return a, nil
}

func openAdapter(addr netip.Addr, options Options) (*adapter, error) {
	nic, err := Interface(addr)
	if err != nil {
		return nil, err
	}
	const queueLimit = 1 << 14
	a := &adapter{
		addr: addr, ports: map[uint16]*listener{}, conns: map[*conn]struct{}{}, qps: map[uint32]*qp{},
		check: addressCheck{sysfs: hostnet.Sysfs, nic: nic.Name, addr: addr, next: now() + recheckTime},
		info: verbs.DeviceInfo{
			Name: nic.Name, Driver: options.Driver, Node: verbs.AnyNode, Vectors: 1,
			MaxSends: queueLimit, MaxRecvs: queueLimit, MaxInline: 256, MaxCQ: 4 * queueLimit,
		},
	}
	var seed [32]byte
	rand.Read(seed[:])
	a.manager = cm.New(addr, a, mathrand.New(mathrand.NewChaCha8(seed)))
	a.timer.init(a.tick)
	if a.link, err = options.Open(packet.Config{Addr: addr, Interface: nic, Counters: &a.counters.link, Returned: a.returned}); err != nil {
		return nil, err
	}
	a.budget.limit = a.link.Capacity()
	a.reader.start(a)
	return a, nil
}

func (a *adapter) release() error {
	adapters.Lock()
	defer adapters.Unlock()
	if a.users--; a.users > 0 {
		return nil
	}
	delete(adapters.open, a.addr)
	a.reader.stop()
	a.mu.Lock()
	a.closed = true
	a.timer.stop()
	a.mu.Unlock()
	return a.link.Close()
}

// unlock releases mu, after a call that may have moved the manager's deadline.
func (a *adapter) unlock() {
	if !a.closed {
		a.timer.setBy(a.manager.Deadline())
	}
	a.mu.Unlock()
}

func (a *adapter) tick() {
	a.mu.Lock()
	defer a.unlock()
	if a.timer.rang(); !a.closed {
		a.manager.Tick(now())
	}
}

// Send implements cm.Host.
func (a *adapter) Send(to netip.Addr, m *rocewire.CM) {
	var mad [rocewire.MADSize]byte
	m.Encode(&mad)
	a.madPSN = (a.madPSN + 1) & rocewire.Mask24
	a.link.SendControl(to, &rocewire.Header{
		Opcode: rocewire.Datagram, Migrated: true, PKey: rocewire.DefaultPKey, PSN: a.madPSN,
		DestQP: rocewire.CMQP, SrcQP: rocewire.CMQP, QKey: rocewire.CMQKey,
	}, mad[:])
}

// receiveMAD reports whether the packet held a CM message.
func (a *adapter) receiveMAD(from netip.Addr, h *rocewire.Header, mad []byte) bool {
	var m rocewire.CM
	if h.Opcode != rocewire.Datagram || h.QKey != rocewire.CMQKey || len(mad) != rocewire.MADSize || m.Decode(mad) != nil {
		return false
	}
	a.mu.Lock()
	defer a.unlock()
	a.manager.Receive(now(), from, &m)
	return true
}

// returned ends a dial whose request has come back in an ICMP error. That must
// quote the dial's random id, so that nobody can forge it unseen.
func (a *adapter) returned(to netip.Addr, quoted []byte, cause syscall.Errno) {
	var h rocewire.Header
	var m rocewire.CM
	mad, err := h.Decode(quoted, rocewire.Datagram.HeaderSize()+rocewire.MADSize+rocewire.ICRCSize)
	if err != nil || m.Decode(mad) != nil || m.Kind != rocewire.REQ {
		return
	}
	kind := verbs.ErrAddr
	if cause == syscall.ECONNREFUSED {
		kind = verbs.ErrUnreachable
	}
	a.mu.Lock()
	defer a.unlock()
	a.manager.Undeliverable(to, m.LocalID, &verbs.ConnError{Kind: kind, Cause: cause})
}

func (a *adapter) findQP(number uint32) *qp {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.qps[number]
}

func (a *adapter) endpoints() (all []verbs.Endpoint) {
	a.mu.Lock()
	defer a.mu.Unlock()
	pid := os.Getpid()
	for _, l := range a.ports {
		all = append(all, verbs.Endpoint{Local: l.addr, Listening: l.requests != nil, PID: pid})
	}
	for c := range a.conns {
		all = append(all, verbs.Endpoint{Local: c.local, Remote: c.remote, PID: pid})
	}
	return all
}

// An alarm calls a function no later than a deadline that keeps moving. It is left
// alone when the deadline moves back, so that a message seldom touches a timer.
// Its owner's lock guards it.
type alarm struct {
	timer *time.Timer
	at    time.Duration // 0 unless it is set
}

func (a *alarm) init(f func()) {
	a.timer = time.AfterFunc(time.Hour, f)
	a.stop()
}

func (a *alarm) setBy(deadline time.Duration) {
	if deadline != 0 && (a.at == 0 || deadline < a.at) {
		a.at = deadline
		a.timer.Reset(deadline - now())
	}
}

func (a *alarm) rang() { a.at = 0 }

func (a *alarm) stop() { a.timer.Stop() }

var (
	_ cm.Host = (*adapter)(nil)
	_ rc.Host = (*qp)(nil)
)
