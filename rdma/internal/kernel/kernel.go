//go:build linux && (amd64 || arm64)

package kernel

import "github.com/lnetgo/lnetgo/rdma/internal/verbs"

// A Kernel is the RDMA subsystem of one host.
type Kernel interface {
	// Devices lists the devices, by name.
	Devices() ([]Device, error)
	// Open opens a device's uverbs node.
	Open(Device) (File, error)
	// OpenCM opens the connection manager's node.
	OpenCM() (CM, error)
	// Endpoints lists a device's IPv4 rdma_cm ids in the TCP port space.
	Endpoints(Device) ([]verbs.Endpoint, error)
	// MemlockLimit returns how many bytes may be pinned, or Unlimited.
	MemlockLimit() uint64
	// PinnedBytes returns how much of that limit the process has used, if it can tell.
	PinnedBytes() (bytes uint64, known bool)
}

// Unlimited is the MemlockLimit of a process that has none.
const Unlimited = ^uint64(0)

// NoIndex is the Index of a device when the kernel does not tell it.
const NoIndex = ^uint32(0)

// A Device is what is known of an adapter without opening it.
type Device struct {
	Name     string
	Index    uint32
	GUID     [8]byte
	GID      [16]byte // the first of port 1
	DriverID uint32
	Driver   string // the kernel driver's name, for messages
	Uverbs   string // its node in /dev/infiniband, or "" if ib_uverbs is not loaded
	Node     int    // NUMA node, or verbs.AnyNode
}

// A File is an open uverbs node. Failures are a bare syscall.Errno.
// Close must not overlap another method.
type File interface {
	Ioctl(call []byte) error
	Write(command []byte) error
	Map(offset int64, size int, writeOnly bool) (Mapping, error)
	Close() error
}

// A BriefFile is a File with a cheaper Ioctl for calls that never sleep. It does not
// tell the scheduler, which would wake its monitor thread and perhaps another.
type BriefFile interface {
	BriefIoctl(call []byte) error
}

// A Mapping is memory or registers of a device.
type Mapping struct {
	Bytes []byte
	Unmap func() error
	// Trap is nil for real registers. A model cannot see a store to its page, so
	// it asks to be told of each, with the offset and the eight bytes as stored.
	Trap func(offset int, value uint64)
}

// A CM is an open connection manager node, safe for concurrent use.
// Failures are a bare syscall.Errno, or verbs.ErrClosed.
type CM interface {
	Write(command []byte) error
	// Await writes a command that fetches an event, waiting until there is one.
	Await(command []byte) error
	Close() error
}
