package verbs

// A Device is an open adapter with one protection domain.
type Device interface {
	Info() DeviceInfo

	// PortActive reports whether a port, counted from 1, can carry traffic now.
	PortActive(port int) (bool, error)

	// Watch calls f for each event until stop returns. Calls come one at a time
	// from another goroutine; f must not block, nor call stop.
	Watch(f func(Event)) (stop func())

	// Register pins b, a part of some Memory, until the Region is closed. The
	// same bytes may be registered on many devices. It may fail with ErrMemlock.
	Register(b []byte, a Access) (Region, error)

	// NewCQ makes a completion queue of at least that many entries, whose
	// interrupts go to vector modulo DeviceInfo.Vectors. The caller sees to it
	// that it has room for every request outstanding on its queue pairs, since
	// even unsignalled ones complete when flushed. It may fail with ErrMemlock.
	NewCQ(entries, vector int) (CQ, error)
}

// A QueuePinner is a Device whose queues count against the limit on locked memory.
type QueuePinner interface {
	// QueueBytes returns how much a queue pair and its completion queue pin.
	QueueBytes(config QPConfig, cqEntries int) int
}

// DeviceInfo describes a device and its limits.
type DeviceInfo struct {
	Name      string // such as "mlx5_0"
	Driver    string // "mlx5" or "rxe"
	Node      int    // NUMA node, or AnyNode
	Vectors   int    // completion vectors, at least 1
	MaxSends  int    // for QPConfig.Sends
	MaxRecvs  int    // for QPConfig.Recvs
	MaxInline int    // for QPConfig.Inline
	MaxCQ     int    // entries of one completion queue
	PageSize  int    // the unit in which it pins memory, or 0 if it pins none
	MaxLocked int64  // bytes that this process may register in all, or 0 without a limit
}

// An Event is a change in a device. Faults of a queue pair come through
// Conn.Done instead, and those of a completion queue through its methods.
type Event struct {
	Kind EventKind
	Port int // for PortUp and PortDown
}

// EventKind says what happened to a device.
type EventKind uint8

// After DeviceFatal or DeviceRemoved every Conn, Listener and CQ of the device
// fails with ErrDeviceGone, and outstanding requests may never complete.
const (
	PortUp EventKind = iota + 1
	PortDown
	DeviceFatal
	DeviceRemoved
	// AddressChanged says that the address of a Listener or a reserved port on this
	// device is moving, as when a bond fails over. Stack.Device shows the new place
	// a little later.
	AddressChanged
)

// Memory is a range of pages outside the Go heap.
type Memory interface {
	// Bytes returns the memory, with the length that was asked for.
	Bytes() []byte
	// Close unmaps it. Close its regions first; touching it afterwards crashes.
	Close() error
}

// Access says what a peer may do to a Region. It can never read one.
type Access uint8

const (
	// Local memory is sent from and received into. A peer writes to it only
	// through a Window.
	Local Access = iota
	// RemoteWrite memory is also open to writes, for as long as it is
	// registered, from every peer on the device that has or guesses its key.
	RemoteWrite
)

// A Region is memory registered on one device.
type Region interface {
	// Key is what a Send or Recv names it by.
	Key() uint32
	// Remote says how a peer writes to b, a part of a RemoteWrite region.
	Remote(b []byte) Remote
	// Close unpins it. No request may be using it, and no window be open on it.
	Close() error
}

// Remote is the target of an RDMA write. Both fields are opaque, except that
// an offset can be added to Addr.
type Remote struct {
	Addr uint64
	Key  uint32
}
