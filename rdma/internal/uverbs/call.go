//go:build linux && (amd64 || arm64)

package uverbs

import (
	"fmt"
	"syscall"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A Call is one ioctl under construction. Whatever its attributes point to is
// inside it, and it lives on the heap, so that the addresses, which the
// collector cannot see, stay good for as long as the Call itself is in use.
type Call struct {
	header        abi.IoctlHeader
	attrs         [12]abi.Attr
	space         [64]uint64
	used          int  // words of space
	brief         bool // the kernel will not sleep
	queriesDevice bool
}

// reserve returns n zeroed bytes of the call's own memory, 8-byte aligned.
func (c *Call) reserve(n int) []byte {
	b := abi.Bytes(&c.space)[8*c.used:][:n]
	c.used += (n + 7) / 8
	clear(b)
	return b
}

func (c *Call) add(id uint16, size int, data uint64) *abi.Attr {
	a := &c.attrs[c.header.NumAttrs]
	c.header.NumAttrs++
	*a = abi.Attr{ID: id, Len: uint16(size), Flags: abi.AttrMandatory, Data: data}
	return a
}

// In adds a copy of b as an input, unless b is empty.
func (c *Call) In(id uint16, b []byte) {
	switch {
	case len(b) > 8:
		own := c.reserve(len(b))
		copy(own, b)
		c.add(id, len(b), abi.Addr(own))
	case len(b) > 0: // A short input travels in place of the pointer.
		copy(abi.Bytes(&c.add(id, len(b), 0).Data), b)
	}
}

// Out adds an output of n bytes, unless n is 0, and returns where it will be.
func (c *Call) Out(id uint16, n int) []byte {
	b := c.reserve(n)
	if n > 0 {
		c.add(id, n, abi.Addr(b))
	}
	return b
}

// Const adds a constant.
func (c *Call) Const(id uint16, value uint64) { c.add(id, 8, value) }

// Object adds a handle or a file descriptor. The kernel stores a new one in the result.
func (c *Call) Object(id uint16, handle uint32) *uint64 { return &c.add(id, 0, uint64(handle)).Data }

// Begin starts a call of a method. End gives it back once its outputs are read.
func (x *Context) Begin(object, method uint16) (c *Call) {
	select {
	case c = <-x.spare:
	default:
		c = new(Call)
	}
	c.header = abi.IoctlHeader{ObjectID: object, MethodID: method, DriverID: x.driver}
	c.used, c.brief, c.queriesDevice = 0, false, false
	return c
}

// End keeps a call for reuse.
func (x *Context) End(c *Call) {
	select {
	case x.spare <- c:
	default:
	}
}

// ErrNoMethod is how the kernel refuses a method or an attribute that it lacks.
const ErrNoMethod = syscall.EPROTONOSUPPORT

// Do makes a call.
func (x *Context) Do(c *Call) error {
	if x.writeOnly {
		return ErrNoMethod
	}
	size := abi.Size[abi.IoctlHeader]() + int(c.header.NumAttrs)*abi.Size[abi.Attr]()
	c.header.Length = uint16(size)
	return x.enter(c, func() error {
		if file, ok := x.file.(kernel.BriefFile); ok && c.brief {
			return file.BriefIoctl(abi.Bytes(c)[:size])
		}
		return x.file.Ioctl(abi.Bytes(c)[:size])
	})
}

// enter makes the system call of c, unless the context is closed.
func (x *Context) enter(c *Call, call func() error) error {
	err := verbs.ErrClosed
	x.mu.RLock()
	if !x.closed {
		err = call()
	}
	x.mu.RUnlock()
	if err == syscall.EIO {
		return x.explainEIO(c.queriesDevice)
	}
	return err
}

// explainEIO tells a removed device, which answers everything with EIO, from a
// command that the firmware has failed. The kernel answers QUERY_DEVICE by itself.
func (x *Context) explainEIO(fromQuery bool) error {
	if fromQuery || x.command(abi.CmdQueryDevice, abi.Bytes(&abi.Query{}), abi.Bytes(&abi.QueryDeviceResp{}), Driver{}) == verbs.ErrDeviceGone {
		return verbs.ErrDeviceGone
	}
	return fmt.Errorf("%w: the firmware failed the command, and only the kernel's log (dmesg) has its syndrome", syscall.EIO)
}

// Driver is the data that a command passes to and from the device's driver.
type Driver struct{ In, Out []byte }

// doWith makes a call with driver data.
func (x *Context) doWith(c *Call, d Driver) error {
	c.In(abi.AttrDriverIn, d.In)
	out := c.Out(abi.AttrDriverOut, len(d.Out))
	err := x.Do(c)
	copy(d.Out, out)
	return err
}

// command runs a command of the write interface. A request that has a response
// starts with room for its address. Nothing is allocated.
func (x *Context) command(number uint32, request, response []byte, d Driver) error {
	c := x.Begin(abi.ObjectDevice, abi.MethodInvokeWrite)
	defer x.End(c)
	c.queriesDevice = number == abi.CmdQueryDevice
	if x.writeOnly {
		return x.write(c, number, request, response, d)
	}
	// Soft-RoCE's doorbell transmits, but no more than the peer has room for.
	c.brief = number == abi.CmdReqNotifyCQ || number == abi.CmdPostSend
	c.Const(abi.AttrWriteCmd, uint64(number))
	c.In(abi.AttrCoreIn, request)
	out := c.Out(abi.AttrCoreOut, len(response))
	err := x.doWith(c, d)
	copy(response, out)
	return err
}

// write sends a command as it was done before the ioctl: the driver data
// directly follows the request and the response. It uses c only for its memory.
func (x *Context) write(c *Call, number uint32, request, response []byte, d Driver) error {
	start := abi.Size[abi.CmdHeader]()
	in := c.reserve(start + len(request) + len(d.In))
	out := c.reserve(len(response) + len(d.Out))
	*abi.At[abi.CmdHeader](in) = abi.CmdHeader{Command: number, InWords: uint16(len(in) / 4), OutWords: uint16(len(out) / 4)}
	copy(in[start:], request)
	copy(in[start+len(request):], d.In)
	if len(response) > 0 {
		abi.At[abi.Query](in[start:]).Response = abi.Addr(out)
	}
	err := x.enter(c, func() error { return x.file.Write(in) })
	copy(response, out)
	copy(d.Out, out[len(response):])
	return err
}
