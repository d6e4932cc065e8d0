//go:build linux && (amd64 || arm64)

package uverbs

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A Context is an open device with one protection domain. Once Init has
// returned, it is safe for concurrent use.
type Context struct {
	// These are set by Init.
	Attr    abi.QueryDeviceResp
	Vectors int
	Events  *os.File // each read gives one abi.AsyncEvent
	// OptionalAccess says that the kernel knows abi.AccessRelaxed. Before Linux 5.6 it refuses it.
	OptionalAccess bool

	driver    uint32
	writeOnly bool // the kernel has no ioctl that we can use
	pd        uint32
	spare     chan *Call

	mu     sync.RWMutex // held for reading across each system call
	file   kernel.File
	closed bool
}

// New takes over a file. The provider for its driver then calls Init.
func New(f kernel.File, driverID uint32) *Context {
	x := &Context{file: f, driver: driverID, spare: make(chan *Call, 32)}
	// A kernel that can wrap commands finds this one's request too short.
	probe := x.Begin(abi.ObjectDevice, abi.MethodInvokeWrite)
	defer x.End(probe)
	probe.Const(abi.AttrWriteCmd, abi.CmdQueryDevice)
	x.writeOnly = x.Do(probe) != syscall.ENOSPC
	return x
}

// Init creates the kernel's context and the protection domain, each with its driver data.
func (x *Context) Init(context, pd Driver) error {
	if err := x.getContext(context); err != nil {
		return failed("create a device context", err)
	}
	if err := x.command(abi.CmdQueryDevice, abi.Bytes(&abi.Query{}), abi.Bytes(&x.Attr), Driver{}); err != nil {
		return failed("query the device", err)
	}
	return failed("create a protection domain", x.command(abi.CmdAllocPD, abi.Bytes(&abi.Query{}), abi.Bytes(&x.pd), pd))
}

func (x *Context) getContext(d Driver) error {
	var resp abi.GetContextResp
	c := x.Begin(abi.ObjectDevice, abi.MethodGetContext)
	defer x.End(c)
	vectors := c.Out(abi.AttrContextVectors, 4)
	support := c.Out(abi.AttrContextSupport, 8)
	err := x.doWith(c, d)
	switch err {
	case nil:
		// The first event file becomes the default of every later object.
		events := x.Begin(abi.ObjectAsyncEvent, abi.MethodAsyncEventAlloc)
		defer x.End(events)
		fd := events.Object(abi.AttrAsyncEventFD, 0)
		err = x.Do(events)
		resp.AsyncFD, resp.NumCompVectors = uint32(*fd), *abi.At[uint32](vectors)
		x.OptionalAccess = *abi.At[uint64](support)&abi.CoreOptionalAccess != 0
	case ErrNoMethod:
		err = x.command(abi.CmdGetContext, abi.Bytes(&abi.Query{}), abi.Bytes(&resp), d)
	}
	if err != nil {
		return err
	}
	x.Vectors = max(1, int(resp.NumCompVectors))
	x.Events, err = pollable(resp.AsyncFD, "RDMA device events")
	return err
}

// pollable hands an event file to Go's poller.
func pollable(fd uint32, name string) (*os.File, error) {
	if err := syscall.SetNonblock(int(fd), true); err != nil {
		return nil, errors.Join(err, syscall.Close(int(fd)))
	}
	return os.NewFile(uintptr(fd), name), nil
}

// Map maps a ring or a page of registers.
func (x *Context) Map(offset int64, size int, writeOnly bool) (m kernel.Mapping, err error) {
	err = x.enter(&Call{}, func() error {
		m, err = x.file.Map(offset, size, writeOnly)
		return err
	})
	return m, failed("map device memory", err)
}

// QueryPort describes a port.
func (x *Context) QueryPort(port int) (resp abi.QueryPortResp, err error) {
	err = x.command(abi.CmdQueryPort, abi.Bytes(&abi.QueryPort{PortNum: uint8(port)}), abi.Bytes(&resp), Driver{})
	return resp, failed("query the port", err)
}

// Register pins b, which requests will name by addresses from iova on. The two
// must have the same offset in a page.
func (x *Context) Register(b []byte, iova uint64, access uint32) (mr abi.RegMRResp, err error) {
	req := abi.RegMR{Start: abi.Addr(b), Length: uint64(len(b)), IOVA: iova, PDHandle: x.pd, AccessFlags: access}
	err = x.command(abi.CmdRegMR, abi.Bytes(&req), abi.Bytes(&mr), Driver{})
	return mr, failed("register memory", err)
}

// Deregister undoes Register.
func (x *Context) Deregister(handle uint32) error {
	return destroyed("deregister memory", x.command(abi.CmdDeregMR, abi.Bytes(&abi.DeregMR{Handle: handle}), nil, Driver{}))
}

// AllocWindow makes an unbound memory window of type 2.
func (x *Context) AllocWindow() (mw abi.AllocMWResp, err error) {
	err = x.command(abi.CmdAllocMW, abi.Bytes(&abi.AllocMW{PDHandle: x.pd, MWType: abi.WindowType2}), abi.Bytes(&mw), Driver{})
	return mw, failed("create a memory window", err)
}

// FreeWindow undoes AllocWindow, bound or not.
func (x *Context) FreeWindow(handle uint32) error {
	// Libraries pad this request to eight bytes, and so may a kernel's own copy.
	req := struct {
		abi.DeallocMW
		_ uint32
	}{DeallocMW: abi.DeallocMW{Handle: handle}}
	return destroyed("destroy a memory window", x.command(abi.CmdDeallocMW, abi.Bytes(&req), nil, Driver{}))
}

// Close makes the kernel destroy all objects, once the last mapping is gone too.
func (x *Context) Close() error {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.closed {
		return nil
	}
	x.closed = true
	err := x.file.Close()
	if x.Events != nil {
		err = errors.Join(err, x.Events.Close())
	}
	return err
}

func failed(step string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", step, err)
}

// destroyed wraps the error of a destructor. An object goes with its context or its
// device, so the loss of either counts as success.
func destroyed(step string, err error) error {
	if err == verbs.ErrClosed || err == verbs.ErrDeviceGone {
		return nil
	}
	return failed(step, err)
}
