//go:build linux && (amd64 || arm64)

package mlx5test

import (
	"os"
	"slices"
	"syscall"
	"unsafe"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
)

// A Process is how the model reaches the program that opened the device.
type Process interface {
	// Memory returns n bytes at an address of the program.
	Memory(addr uint64, n int) []byte
	// NewPipe returns the program's descriptor for a new pipe, and its other end.
	NewPipe() (fd uint32, w *os.File, err error)
}

type thisProcess struct{}

// Memory turns a number into a pointer, as a kernel does. Inlined, that crashes the compiler.
//
//go:noinline
func (thisProcess) Memory(addr uint64, n int) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), n)
}

func (thisProcess) NewPipe() (uint32, *os.File, error) {
	var p [2]int
	if err := syscall.Pipe2(p[:], syscall.O_CLOEXEC); err != nil {
		return 0, nil, err
	}
	return uint32(p[0]), os.NewFile(uintptr(p[1]), "model events"), nil
}

// A Context is an open uverbs node. It is a kernel.File.
type Context struct {
	host    *Host
	process Process
	// Manual makes the adapter wait for Step, as it must for another process.
	// Set it before the first call.
	Manual bool

	created    bool
	dynamic    bool   // it allocates its own UARs
	registers  uint32 // the static ones
	cqeVersion uint8
	events     *os.File
	pipes      map[uint32]*os.File
	uars       []*uar
	lastHandle uint32
	pd         uint32
	regions    map[uint32]*key
	windows    map[uint32]*key
	cqs        map[uint32]*cq
	qps        map[uint32]*qp
	trace      []string
}

// Open implements kernel.Kernel.
func (h *Host) Open(kernel.Device) (kernel.File, error) { return h.OpenFor(nil), nil }

// OpenFor opens the device for a process, or with nil for this one.
func (h *Host) OpenFor(p Process) *Context {
	if p == nil {
		p = thisProcess{}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	c := &Context{
		host: h, process: p, pipes: map[uint32]*os.File{},
		regions: map[uint32]*key{}, windows: map[uint32]*key{}, cqs: map[uint32]*cq{}, qps: map[uint32]*qp{},
	}
	h.contexts = append(h.contexts, c)
	return c
}

// Close implements kernel.File.
func (c *Context) Close() error {
	c.host.mu.Lock()
	defer c.host.mu.Unlock()
	c.release()
	return nil
}

func (c *Context) release() {
	for handle := range c.qps {
		_ = c.destroyQP(handle)
	}
	for handle := range c.cqs {
		_ = c.destroyCQ(handle)
	}
	for _, keys := range []map[uint32]*key{c.regions, c.windows} {
		for handle := range keys {
			_ = c.destroyKey(keys, handle)
		}
	}
	for _, w := range c.pipes {
		_ = w.Close()
	}
	c.host.contexts = slices.DeleteFunc(c.host.contexts, func(other *Context) bool { return other == c })
}

func (c *Context) newHandle() uint32 {
	c.lastHandle++
	return c.lastHandle
}

func (c *Context) newPipe() (uint32, *os.File, error) {
	fd, w, err := c.process.NewPipe()
	if err == nil {
		if old := c.pipes[fd]; old != nil { // the program has closed it, or the number would differ
			_ = old.Close()
		}
		c.pipes[fd] = w
	}
	return fd, w, err
}

func (c *Context) raise(event uint32, element uint64) {
	if c.events != nil {
		_, _ = c.events.Write(abi.Bytes(&abi.AsyncEvent{Element: element, EventType: event}))
	}
}

// A request is a command, by whichever way it came.
type request struct {
	in, out             []byte
	driverIn, driverOut []byte
}

// read returns the start of b as a T, padded with zeros as the kernel does.
func read[T any](b []byte) (v T) {
	copy(abi.Bytes(&v), b)
	return v
}

// Write implements kernel.File.
func (c *Context) Write(b []byte) error {
	c.host.mu.Lock()
	defer c.host.mu.Unlock()
	header := read[abi.CmdHeader](b)
	command, ok := commands[header.Command]
	body := b[abi.Size[abi.CmdHeader]():]
	switch {
	case c.host.removed:
		return syscall.EIO
	case !ok:
		return syscall.EOPNOTSUPP
	case int(header.InWords)*4 != len(b):
		return syscall.EINVAL
	case len(body) < command.in || int(header.OutWords)*4 < command.out:
		return syscall.ENOSPC
	}
	r := request{in: body[:command.in], driverIn: body[command.in:]}
	if command.out > 0 {
		out := c.process.Memory(read[uint64](body), int(header.OutWords)*4)
		r.out, r.driverOut = out[:command.out], out[command.out:]
	}
	return c.run(header.Command, r)
}

// attrs are those of one ioctl.
type attrs struct {
	process Process
	list    []abi.Attr
}

func (a attrs) find(id uint16) *abi.Attr {
	for i := range a.list {
		if a.list[i].ID == id {
			return &a.list[i]
		}
	}
	return nil
}

func (a attrs) has(ids ...uint16) bool {
	return !slices.ContainsFunc(ids, func(id uint16) bool { return a.find(id) == nil })
}

func (a attrs) in(id uint16) []byte {
	if attr := a.find(id); attr != nil && attr.Len <= 8 {
		return abi.Bytes(&attr.Data)[:attr.Len]
	}
	return a.out(id)
}

func (a attrs) out(id uint16) []byte {
	if attr := a.find(id); attr != nil && attr.Len > 0 {
		return a.process.Memory(attr.Data, int(attr.Len))
	}
	return nil
}

func (a attrs) handle(id uint16) uint32 { return uint32(a.find(id).Data) }

// Ioctl implements kernel.File.
func (c *Context) Ioctl(b []byte) error {
	c.host.mu.Lock()
	defer c.host.mu.Unlock()
	header, start := read[abi.IoctlHeader](b), abi.Size[abi.IoctlHeader]()
	switch {
	case c.host.Generation == WriteOnly:
		return syscall.ENOTTY
	case c.host.removed:
		return syscall.EIO
	case int(header.Length) != start+int(header.NumAttrs)*abi.Size[abi.Attr](), header.DriverID != abi.DriverMLX5:
		return syscall.EINVAL
	}
	a := attrs{c.process, unsafe.Slice(abi.At[abi.Attr](b[start:]), header.NumAttrs)}
	var r request
	if header.ObjectID < 0x1000 { // the driver's own objects give these ids other meanings
		r.driverIn, r.driverOut = a.in(abi.AttrDriverIn), a.out(abi.AttrDriverOut)
	}
	if header.ObjectID != abi.ObjectDevice || header.MethodID != abi.MethodInvokeWrite {
		if c.host.Generation != Current {
			return syscall.EPROTONOSUPPORT
		}
		return c.native([2]uint16{header.ObjectID, header.MethodID}, a, r)
	}
	number := read[uint32](a.in(abi.AttrWriteCmd))
	command, ok := commands[number]
	r.in, r.out = a.in(abi.AttrCoreIn), a.out(abi.AttrCoreOut)
	switch {
	case !ok:
		return syscall.EOPNOTSUPP
	case len(r.in) < command.in || len(r.out) < command.out:
		return syscall.ENOSPC
	}
	return c.run(number, r)
}

// native runs a method of an object. Those that it lacks have a command to fall back on.
func (c *Context) native(method [2]uint16, a attrs, r request) (err error) {
	switch method {
	case [2]uint16{abi.ObjectDevice, abi.MethodGetContext}:
		copy(a.out(abi.AttrContextVectors), abi.Bytes(new(uint32(vectors))))
		copy(a.out(abi.AttrContextSupport), abi.Bytes(new(uint64(abi.CoreOptionalAccess))))
		return c.create(r)

	case [2]uint16{abi.ObjectAsyncEvent, abi.MethodAsyncEventAlloc}:
		var fd uint32
		fd, c.events, err = c.newPipe()
		a.find(abi.AttrAsyncEventFD).Data = uint64(fd)
		return err

	case [2]uint16{abi.MLX5ObjectUAR, abi.MLX5MethodUARAlloc}:
		if !a.has(abi.MLX5AttrUARHandle, abi.MLX5AttrUARType, abi.MLX5AttrUAROffset, abi.MLX5AttrUARLength, abi.MLX5AttrUARPage) {
			return syscall.EINVAL
		}
		u := c.newUAR(int64(9<<8+len(c.uars)) * int64(pageSize))
		c.note("UAR of type %d", read[uint64](a.in(abi.MLX5AttrUARType)))
		a.find(abi.MLX5AttrUARHandle).Data = uint64(c.newHandle())
		copy(a.out(abi.MLX5AttrUAROffset), abi.Bytes(&u.offset))
		copy(a.out(abi.MLX5AttrUARLength), abi.Bytes(new(uint32(pageSize))))
		copy(a.out(abi.MLX5AttrUARPage), abi.Bytes(&u.id))
		return nil

	case [2]uint16{abi.ObjectCQ, abi.MethodCQCreate}:
		if !a.has(abi.AttrCQHandle, abi.AttrCQEntries, abi.AttrCQUserHandle, abi.AttrCQChannel, abi.AttrCQVector, abi.AttrCQEntriesOut) {
			return syscall.EINVAL
		}
		var resp abi.CreateCQResp
		r.out, r.in = abi.Bytes(&resp), abi.Bytes(&abi.CreateCQ{
			UserHandle: read[uint64](a.in(abi.AttrCQUserHandle)), CQE: read[uint32](a.in(abi.AttrCQEntries)),
			CompVector: read[uint32](a.in(abi.AttrCQVector)), CompChannel: int32(a.handle(abi.AttrCQChannel)),
		})
		err = c.run(abi.CmdCreateCQ, r)
		a.find(abi.AttrCQHandle).Data = uint64(resp.Handle)
		copy(a.out(abi.AttrCQEntriesOut), abi.Bytes(&resp.CQE))
		return err

	case [2]uint16{abi.ObjectQP, abi.MethodQPCreate}:
		if !a.has(abi.AttrQPHandle, abi.AttrQPPD, abi.AttrQPSendCQ, abi.AttrQPRecvCQ, abi.AttrQPUserHandle,
			abi.AttrQPCaps, abi.AttrQPType, abi.AttrQPCapsOut, abi.AttrQPNumberOut) {
			return syscall.EINVAL
		}
		var resp abi.CreateQPResp
		r.out, r.in = abi.Bytes(&resp), abi.Bytes(&abi.CreateQP{
			UserHandle: read[uint64](a.in(abi.AttrQPUserHandle)), PDHandle: a.handle(abi.AttrQPPD),
			SendCQHandle: a.handle(abi.AttrQPSendCQ), RecvCQHandle: a.handle(abi.AttrQPRecvCQ),
			Caps: read[abi.QPCaps](a.in(abi.AttrQPCaps)), QPType: read[uint8](a.in(abi.AttrQPType)),
		})
		err = c.run(abi.CmdCreateQP, r)
		a.find(abi.AttrQPHandle).Data = uint64(resp.Handle)
		copy(a.out(abi.AttrQPCapsOut), abi.Bytes(&resp.Caps))
		copy(a.out(abi.AttrQPNumberOut), abi.Bytes(&resp.QPN))
		return err
	}
	return syscall.EPROTONOSUPPORT
}
