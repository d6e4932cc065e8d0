package verbs

import (
	"errors"
	"fmt"
)

// Faults of this host. They come wrapped in a *HostError.
var (
	ErrNoDevice          = errors.New("no RDMA device")
	ErrUnsupportedDriver = errors.New("unsupported RDMA driver")
	ErrMemlock           = errors.New("locked-memory limit too low")
	ErrPrivilege         = errors.New("permission denied")
	ErrAddrInUse         = errors.New("address already in use")
)

// The advice for ErrMemlock, and for ErrPrivilege on a port below 1024. The kernel
// honours the capability only in the host's user namespace.
const (
	MemlockCure = "raise it with 'ulimit -l unlimited', memlock in /etc/security/limits.conf, LimitMEMLOCK=infinity in a systemd unit, " +
		"or 'srun --propagate=NONE' if Slurm has copied it from the login node"
	LowPortCure = "grant CAP_NET_BIND_SERVICE on the host, which root in a rootless container lacks, or use a port above 1023 on both ends"
)

// A HostError is a fault that the user of this host can mend.
type HostError struct {
	Kind   error  // one of the errors above
	Detail string // what was tried or found
	Cure   string // what to do about it
}

func (e *HostError) Error() string {
	text := e.Kind.Error()
	if e.Detail != "" {
		text += ": " + e.Detail
	}
	if e.Cure != "" {
		text += "; " + e.Cure
	}
	return text
}

func (e *HostError) Unwrap() error { return e.Kind }

// NoDevices returns the error for a host without any RDMA device.
func NoDevices() error {
	return &HostError{Kind: ErrNoDevice, Detail: "this host has none",
		Cure: "load the adapter's driver (mlx5_ib), or make a Soft-RoCE device with 'rdma link add rxe0 type rxe netdev INTERFACE'; " +
			"--verbs udp needs no device"}
}

// Failures to connect, one for each rdma_cm event. They come wrapped in a *ConnError.
var (
	ErrAddr        = errors.New("address resolution failed")
	ErrRoute       = errors.New("route resolution failed")
	ErrUnreachable = errors.New("no answer from the peer's connection manager")
	ErrConnect     = errors.New("connection setup failed")
	ErrRejected    = errors.New("connection rejected")
)

// Reasons that a connection manager gives for a reject.
const (
	ReasonTimeout    = 4  // the peer gave up
	ReasonNoListener = 8  // nothing listens on the port
	ReasonStale      = 10 // it remembers an older connection of this queue pair
	ReasonBadMTU     = 26 // its link cannot carry our packets
	ReasonConsumer   = 28 // the program refused; see the private data
)

// A ConnError is a failure to set up a connection.
type ConnError struct {
	Kind   error  // one of the errors above
	Cause  error  // the kernel's errno, or nil
	Reason int    // for ErrRejected
	Data   []byte // for ErrRejected: private data, padded to MaxRejectData
}

func (e *ConnError) Error() string {
	switch {
	case e.Cause != nil:
		return fmt.Sprintf("%v: %v", e.Kind, e.Cause)
	case e.Kind != ErrRejected:
		return e.Kind.Error()
	case e.Reason == ReasonNoListener:
		return e.Kind.Error() + ": nothing listens on that port"
	}
	return fmt.Sprintf("%v (connection manager reason %d)", e.Kind, e.Reason)
}

func (e *ConnError) Unwrap() []error {
	if e.Cause == nil {
		return []error{e.Kind}
	}
	return []error{e.Kind, e.Cause}
}

// Other errors, which may be wrapped too.
var (
	ErrClosed       = errors.New("use of a closed RDMA object")
	ErrDisconnected = errors.New("disconnected")
	ErrDeviceGone   = errors.New("the RDMA device failed or was removed")
	ErrQueuePair    = errors.New("the adapter stopped the queue pair")
	ErrOverrun      = errors.New("completion queue overrun")
	ErrQueueFull    = errors.New("work queue is full")
	ErrBadRequest   = errors.New("invalid work request")
)
