//go:build linux && (amd64 || arm64)

package host

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/mlx5"
	"github.com/lnetgo/lnetgo/rdma/internal/provider"
	"github.com/lnetgo/lnetgo/rdma/internal/rxe"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// providers is by driver id.
var providers = map[uint32]provider.Open{
	abi.DriverMLX5: mlx5.Open,
	abi.DriverRXE:  rxe.Open,
}

type device struct {
	stack    *stack
	entry    kernel.Device
	x        *uverbs.Context
	provider provider.Device
	limits   provider.Limits
	memlock  uint64      // the limit when the device was opened
	gone     atomic.Bool // it failed or was removed
	removed  atomic.Bool
	release  func() error  // closes the provider and the context, once
	stopped  chan struct{} // readEvents has returned
	deferred deferred

	mu  sync.Mutex
	cqs map[uint64]*cq // by tag; nil once closed

	watchMu  sync.Mutex // held while watchers run
	watchers map[uint64]func(verbs.Event)
}

func (s *stack) openDevice(entry kernel.Device) (*device, error) {
	if err := Unsupported(entry); err != nil {
		return nil, err
	}
	file, err := s.kernel.Open(entry)
	if err != nil {
		return nil, err
	}
	d := &device{
		stack: s, entry: entry, x: uverbs.New(file, entry.DriverID), stopped: make(chan struct{}),
		cqs: map[uint64]*cq{}, watchers: map[uint64]func(verbs.Event){},
	}
	if d.provider, err = providers[entry.DriverID](d.x, entry.Node); err != nil {
		return nil, fmt.Errorf("open %s: %w", entry.Name, errors.Join(err, d.x.Close()))
	}
	d.limits, d.memlock = d.provider.Limits(), s.kernel.MemlockLimit()
	d.release = sync.OnceValue(func() error { return errors.Join(d.provider.Close(), d.x.Close()) })
	go d.readEvents()
	return d, nil
}

func (d *device) Info() verbs.DeviceInfo {
	info := verbs.DeviceInfo{
		Name: d.entry.Name, Driver: d.entry.Driver, Node: d.entry.Node, Vectors: d.x.Vectors, PageSize: os.Getpagesize(),
		MaxSends: d.limits.MaxSends, MaxRecvs: d.limits.MaxRecvs, MaxInline: d.limits.MaxInline, MaxCQ: d.limits.MaxCQ,
	}
	if d.memlock != kernel.Unlimited {
		info.MaxLocked = int64(d.memlock)
	}
	return info
}

func (d *device) PortActive(port int) (bool, error) {
	if d.gone.Load() {
		return false, verbs.ErrDeviceGone
	}
	p, err := d.x.QueryPort(port)
	return p.State >= abi.PortActive, err
}

// MTUs returns the MTU of each port by number, which only an open device tells.
// It is empty for one that cannot be opened.
func MTUs(k kernel.Kernel, entry kernel.Device) map[int]int {
	d, err := (&stack{kernel: k}).openDevice(entry)
	if err != nil {
		return nil
	}
	defer func() { _ = d.close() }()
	mtus := map[int]int{}
	for port := 1; port <= int(d.x.Attr.PhysPortCnt); port++ {
		if p, err := d.x.QueryPort(port); err == nil && p.ActiveMTU > 0 {
			mtus[port] = 128 << p.ActiveMTU
		}
	}
	return mtus
}

func (d *device) Watch(f func(verbs.Event)) (stop func()) {
	tag := d.stack.tags.Add(1)
	d.watchMu.Lock()
	defer d.watchMu.Unlock()
	d.watchers[tag] = f
	return func() {
		d.watchMu.Lock()
		defer d.watchMu.Unlock()
		delete(d.watchers, tag)
	}
}

func (d *device) announce(e verbs.Event) {
	d.watchMu.Lock()
	defer d.watchMu.Unlock()
	for _, f := range d.watchers {
		f(e)
	}
}

var qpFaults = map[uint32]string{
	abi.EventQPFatal:   "it met a fatal error",
	abi.EventQPRequest: "the peer sent an invalid request",
	abi.EventQPAccess:  "the peer tried to reach memory that it may not",
}

func (d *device) readEvents() {
	defer close(d.stopped)
	var e abi.AsyncEvent
	for {
		if _, err := d.x.Events.Read(abi.Bytes(&e)); err != nil {
			if !errors.Is(err, os.ErrClosed) { // The kernel ends the file when the device goes.
				d.deviceLost(verbs.DeviceRemoved)
			}
			return
		}
		switch e.EventType {
		case abi.EventPortActive:
			d.sendDeferred()
			d.announce(verbs.Event{Kind: verbs.PortUp, Port: int(e.Element)})
		case abi.EventPortError:
			d.announce(verbs.Event{Kind: verbs.PortDown, Port: int(e.Element)})
		case abi.EventDeviceFatal:
			d.deviceLost(verbs.DeviceFatal)
		case abi.EventCQError:
			for _, c := range d.queues() {
				if c.tag == e.Element {
					c.fail(verbs.ErrOverrun)
				}
			}
		case abi.EventEstablished:
			if c, ok := d.stack.endpoint(e.Element).(*conn); ok {
				c.confirmed()
			}
		case abi.EventQPFatal, abi.EventQPRequest, abi.EventQPAccess:
			if c, ok := d.stack.endpoint(e.Element).(*conn); ok {
				c.end(fmt.Errorf("%w: %s", verbs.ErrQueuePair, qpFaults[e.EventType]))
			}
		}
	}
}

// deviceLost fails everything on the device. Its objects stay until their owners close them.
func (d *device) deviceLost(why verbs.EventKind) {
	d.gone.Store(true)
	for _, e := range d.stack.all() {
		e.deviceLost(d)
	}
	for _, c := range d.queues() {
		c.fail(verbs.ErrDeviceGone)
	}
	if why == verbs.DeviceFatal && !d.removed.Load() || why == verbs.DeviceRemoved && !d.removed.Swap(true) {
		d.announce(verbs.Event{Kind: why})
	}
	_ = d.releaseIfUnused()
}

// releaseIfUnused lets go of a lost device once its last queue is closed. A driver
// that cannot take a device from its users, such as rxe, waits for this.
func (d *device) releaseIfUnused() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.gone.Load() || len(d.cqs) > 0 {
		return nil
	}
	return d.release()
}

func (d *device) queues() []*cq {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Values(d.cqs))
}

// close is called once, when the connections are closed. Regions go with the context.
func (d *device) close() (err error) {
	d.mu.Lock()
	cqs := d.cqs
	d.cqs = nil
	d.mu.Unlock()
	for _, c := range cqs {
		err = errors.Join(err, c.Close())
	}
	err = errors.Join(err, d.release())
	<-d.stopped
	return err
}

type region struct {
	device *device
	mr     abi.RegMRResp

	mu     sync.Mutex
	closed bool
}

func (d *device) Register(b []byte, a verbs.Access) (verbs.Region, error) {
	if len(b) == 0 {
		return nil, provider.BadBuffer(b)
	}
	if d.gone.Load() {
		return nil, verbs.ErrDeviceGone
	}
	access := uint32(abi.AccessLocalWrite)
	if d.limits.Windows {
		access |= abi.AccessWindowBind
	}
	if d.limits.Relaxed {
		access |= abi.AccessRelaxed
	}
	if a == verbs.RemoteWrite {
		access |= abi.AccessRemoteWrite
	}
	mr, err := d.register(b, abi.Addr(b), access)
	if err != nil {
		return nil, err
	}
	return &region{device: d, mr: mr}, nil
}

func (d *device) register(b []byte, iova uint64, access uint32) (mr abi.RegMRResp, err error) {
	err = d.pin(len(b), func() error {
		mr, err = d.x.Register(b, iova, access)
		return err
	})
	return mr, err
}

func (r *region) Key() uint32 { return r.mr.Lkey }

func (r *region) Remote(b []byte) verbs.Remote {
	return verbs.Remote{Addr: abi.Addr(b), Key: r.mr.Rkey}
}

func (r *region) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil
	}
	err := r.device.x.Deregister(r.mr.Handle)
	r.closed = err == nil
	return err
}
