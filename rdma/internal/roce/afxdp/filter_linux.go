package afxdp

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/rocewire"
)

// Where things are in an Ethernet frame without a VLAN tag or IP options.
const (
	etherType = 12
	ipStart   = 14
	udpStart  = ipStart + rocewire.IPv4Size
	headers   = udpStart + rocewire.UDPSize
)

// A filter is the XDP program that steers our packets to our sockets. It is
// attached by a BPF link, which never replaces another program, and which the
// kernel removes when the process ends in any way.
type filter struct {
	sockets *ebpf.Map // by receive queue
	link    link.Link
	generic bool // the driver cannot run it, so the kernel does
}

// instructions take UDP to port 4791 of addr, if it is no longer than a RoCE packet.
// A veth shows segmented sends whole, and those are for the UDP socket.
func instructions(addr netip.Addr, sockets *ebpf.Map) asm.Instructions {
	const (
		data, dataEnd, queue = 0, 4, 16 // in struct xdp_md
		xdpPass              = 2
		fragmentBits         = 0x3fff
	)
	field := func(at int16, size asm.Size) asm.Instructions {
		load := asm.Instructions{asm.LoadMem(asm.R4, asm.R2, at, size)}
		if size == asm.Byte {
			return load
		}
		return append(load, asm.HostTo(asm.BE, asm.R4, size))
	}
	program := asm.Instructions{
		asm.LoadMem(asm.R2, asm.R1, data, asm.Word),
		asm.LoadMem(asm.R3, asm.R1, dataEnd, asm.Word),
		asm.Mov.Reg(asm.R4, asm.R2),
		asm.Add.Imm(asm.R4, headers),
		asm.JGT.Reg(asm.R4, asm.R3, "pass"),
	}
	for _, want := range []struct {
		at    int16
		size  asm.Size
		value uint32
	}{
		{etherType, asm.Half, unix.ETH_P_IP},
		{ipStart, asm.Byte, 0x45},
		{ipStart + 9, asm.Byte, unix.IPPROTO_UDP},
		{ipStart + 16, asm.Word, binary.BigEndian.Uint32(addr.AsSlice())},
		{udpStart + 2, asm.Half, rocewire.Port},
	} {
		program = append(append(program, field(want.at, want.size)...), asm.JNE.Imm32(asm.R4, int32(want.value), "pass"))
	}
	program = append(append(program, field(ipStart+6, asm.Half)...), asm.JSet.Imm(asm.R4, fragmentBits, "pass"))
	program = append(append(program, field(ipStart+2, asm.Half)...), asm.JGT.Imm(asm.R4, maxFrame-ipStart, "pass"))
	return append(program,
		asm.LoadMem(asm.R2, asm.R1, queue, asm.Word),
		asm.LoadMapPtr(asm.R1, sockets.FD()),
		asm.Mov.Imm(asm.R3, xdpPass), // for a queue that has no socket
		asm.FnRedirectMap.Call(),
		asm.Return(),
		asm.Mov.Imm(asm.R0, xdpPass).WithSymbol("pass"),
		asm.Return(),
	)
}

// attachFilter takes nothing until sockets are added. fragments says that a frame
// of the interface may not fit one page.
func attachFilter(index int, addr netip.Addr, queues int, fragments bool) (_ *filter, err error) {
	f := new(filter)
	f.sockets, err = ebpf.NewMap(&ebpf.MapSpec{Name: "lnetgo_roce", Type: ebpf.XSKMap, KeySize: 4, ValueSize: 4, MaxEntries: uint32(queues)})
	if err != nil {
		return nil, err
	}
	spec := &ebpf.ProgramSpec{Name: "lnetgo_roce", Type: ebpf.XDP, AttachType: ebpf.AttachXDP, Instructions: instructions(addr, f.sockets)}
	if fragments {
		spec.Flags = unix.BPF_F_XDP_HAS_FRAGS
	}
	program, err := ebpf.NewProgram(spec)
	if err != nil {
		return nil, errors.Join(err, f.sockets.Close())
	}
	defer func() { _ = program.Close() }() // the link holds it
	f.link, err = link.AttachXDP(link.XDPOptions{Program: program, Interface: index, Flags: link.XDPDriverMode})
	if f.generic = err != nil && !isTaken(err); f.generic {
		f.link, err = link.AttachXDP(link.XDPOptions{Program: program, Interface: index, Flags: link.XDPGenericMode})
	}
	if err != nil {
		return nil, errors.Join(err, f.sockets.Close())
	}
	return f, nil
}

func isTaken(err error) bool { return errors.Is(err, unix.EBUSY) || errors.Is(err, unix.EEXIST) }

func (f *filter) add(queue, socket int) error { return f.sockets.Put(uint32(queue), uint32(socket)) }

func (f *filter) close() error { return errors.Join(f.link.Close(), f.sockets.Close()) }
