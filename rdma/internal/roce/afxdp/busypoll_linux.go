package afxdp

import (
	"cmp"
	"encoding/binary"
	"errors"
	"os"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
)

const (
	// busyPollTime is how long one poll lasts, and so about the most that it delays a packet.
	busyPollTime = 20 * time.Microsecond
	// busyPollAhead is how much of a write must still be due, so that the write outlasts a poll.
	busyPollAhead = 64 << 10
)

// A busyPoller runs a veth's receive path (its NAPI) on the caller's core. A veth has no
// interrupt, so the sender's core otherwise makes the receiver's two copies as well as its own.
//
// It is an io_uring that carries nothing. SO_BUSY_POLL and epoll poll only the NAPI of a
// socket, and a veth gives an AF_XDP socket none.
type busyPoller struct {
	fd      int
	timeout unix.Timespec
	wait    struct{ signals, _, timeout uint64 } // struct io_uring_getevents_arg

	due        int  // bytes of the latest RDMA write; a guess when several peers write
	worthwhile bool // a write is arriving, and much of it is due
}

func isVeth(socket int, name string) bool {
	info, err := unix.IoctlGetEthtoolDrvinfo(socket, name)
	return err == nil && unix.ByteSliceToString(info.Driver[:]) == "veth"
}

// openBusyPoller needs Linux 6.13.
func openBusyPoller(index int) (*busyPoller, error) {
	ids, err := napiIDs(index)
	if len(ids) == 0 {
		return nil, cmp.Or(err, errors.New("the interface has no NAPI"))
	}
	var params [15]uint64 // struct io_uring_params
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, 1, uintptr(unsafe.Pointer(&params)), 0)
	if errno != 0 {
		return nil, os.NewSyscallError("io_uring_setup", errno)
	}
	p := &busyPoller{fd: int(fd), timeout: unix.NsecToTimespec(int64(busyPollTime))}
	p.wait.timeout = uint64(uintptr(unsafe.Pointer(&p.timeout)))

	const chooseTracking, addID, static = 0, 1, 1
	err = p.register(chooseTracking, static)
	for _, id := range ids {
		err = errors.Join(err, p.register(addID, id))
	}
	if err != nil {
		return nil, errors.Join(err, p.close())
	}
	return p, nil
}

// napiIDs returns the ids of an interface's NAPIs.
func napiIDs(index int) (ids []uint32, err error) {
	const napiGet, attrIndex, attrID = 11, 1, 2
	name := nl.NewRtAttr(unix.CTRL_ATTR_FAMILY_NAME, nl.ZeroTerminated("netdev"))
	family, err := ask(unix.GENL_ID_CTRL, unix.CTRL_CMD_GETFAMILY, 0, name, unix.CTRL_ATTR_FAMILY_ID)
	if len(family) == 0 {
		return nil, err
	}
	values, err := ask(binary.NativeEndian.Uint16(family[0]), napiGet, unix.NLM_F_DUMP, nl.NewRtAttr(attrIndex, nl.Uint32Attr(uint32(index))), attrID)
	for _, id := range values {
		ids = append(ids, binary.NativeEndian.Uint32(id))
	}
	return ids, err
}

// ask sends a generic netlink request, and returns one attribute of each answer.
func ask(family uint16, command uint8, flags int, about *nl.RtAttr, wanted uint16) (values [][]byte, err error) {
	request := nl.NewNetlinkRequest(int(family), flags)
	// nl.Genlmsg leaves stray bytes in the header's reserved field, which the kernel refuses.
	request.AddRawData(append([]byte{command, 1, 0, 0}, about.Serialize()...))
	answers, err := request.Execute(unix.NETLINK_GENERIC, 0)
	for _, answer := range answers {
		attrs, _ := nl.ParseRouteAttrAsMap(answer[unix.GENL_HDRLEN:])
		if attr, ok := attrs[wanted]; ok {
			values = append(values, attr.Value)
		}
	}
	return values, err
}

func (p *busyPoller) register(op uint8, param uint32) error {
	const registerNAPI = 27
	napi := struct { // struct io_uring_napi
		microseconds uint32
		_, op        uint8
		param, _     uint32
	}{microseconds: uint32(busyPollTime / time.Microsecond), op: op, param: param}
	if _, _, errno := unix.Syscall6(unix.SYS_IO_URING_REGISTER, uintptr(p.fd), registerNAPI, uintptr(unsafe.Pointer(&napi)), 1, 0, 0); errno != 0 {
		return os.NewSyscallError("io_uring_register", errno)
	}
	return nil
}

// watch follows the writes in a batch. One without any ends the polling, since the writer may have stalled or died.
func (p *busyPoller) watch(batch []packet.Datagram) {
	writing := false
	for i := range batch {
		var h rocewire.Header
		payload, err := h.Decode(batch[i].Data, len(batch[i].Data))
		switch {
		case err != nil:
		case h.Opcode == rocewire.WriteFirst:
			p.due, writing = int(h.Length)-len(payload), true
		case h.Opcode == rocewire.WriteMiddle:
			p.due, writing = p.due-len(payload), true
		case h.Opcode == rocewire.WriteLast:
			p.due = 0
		}
	}
	p.worthwhile = writing && p.due >= busyPollAhead
}

// poll waits for a completion, of which there is never one, until the timeout.
func (p *busyPoller) poll() {
	const getEvents, extendedArg = 1, 8
	_, _, _ = unix.RawSyscall6(unix.SYS_IO_URING_ENTER, uintptr(p.fd), 0, 1, getEvents|extendedArg, uintptr(unsafe.Pointer(&p.wait)), unsafe.Sizeof(p.wait))
}

func (p *busyPoller) close() error { return unix.Close(p.fd) }
