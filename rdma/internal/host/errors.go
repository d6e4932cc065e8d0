//go:build linux && (amd64 || arm64)

package host

import (
	"fmt"
	"net/netip"
	"syscall"

	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/kernel"
	"github.com/lnetgo/lnetgo/rdma/internal/rdmacm"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

func wrap(step string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", step, err)
}

func noDeviceAt(a netip.Addr) error {
	return &verbs.HostError{Kind: verbs.ErrNoDevice, Detail: fmt.Sprintf("none has the address %v", a),
		Cure: "use the IPv4 address of an IPoIB or RoCE interface that is up ('lnet devices' lists them)"}
}

// Unsupported returns the error for a device whose driver has no provider, or nil.
func Unsupported(d kernel.Device) error {
	if providers[d.DriverID] != nil {
		return nil
	}
	return &verbs.HostError{Kind: verbs.ErrUnsupportedDriver, Detail: fmt.Sprintf("%s is driven by %s", d.Name, d.Driver),
		Cure: "use an mlx5 adapter (ConnectX-4 or later), Soft-RoCE (rxe), or a tcp network"}
}

func needsPrivilege(port uint16) error {
	return &verbs.HostError{Kind: verbs.ErrPrivilege, Detail: fmt.Sprintf("RDMA port %d is below 1024", port),
		Cure: verbs.LowPortCure}
}

// bindError explains why an id could not take a local address.
func (s *stack) bindError(local netip.AddrPort, err error) error {
	switch err {
	case syscall.EACCES:
		return needsPrivilege(local.Port())
	case syscall.ENODEV, syscall.ENOENT:
		return noDeviceAt(local.Addr())
	case syscall.EADDRNOTAVAIL: // not our address, or a wildcard listener has the port
		if local.Port() == 0 {
			return noDeviceAt(local.Addr())
		}
		if _, err := s.locate(local.Addr()); err != nil {
			return err
		}
		fallthrough
	case syscall.EADDRINUSE:
		return &verbs.HostError{Kind: verbs.ErrAddrInUse, Detail: fmt.Sprintf("RDMA address %v is taken", local),
			Cure: "'rdma resource show cm_id' names its owner"}
	}
	return fmt.Errorf("bind to %v: %w", local, err)
}

var failures = map[uint32]error{
	abi.CMEventAddrError:    verbs.ErrAddr,
	abi.CMEventRouteError:   verbs.ErrRoute,
	abi.CMEventConnectError: verbs.ErrConnect,
	abi.CMEventUnreachable:  verbs.ErrUnreachable,
}

// eventError returns the end that an event brings to a connection, or nil.
func eventError(e rdmacm.Event) error {
	switch e.Kind {
	case abi.CMEventRejected:
		return &verbs.ConnError{Kind: verbs.ErrRejected, Reason: int(e.Status), Data: padded(e.Data, verbs.MaxRejectData)}
	case abi.CMEventDisconnected:
		return verbs.ErrDisconnected
	case abi.CMEventDeviceRemoval:
		return verbs.ErrDeviceGone
	}
	kind := failures[e.Kind]
	if kind == nil {
		return nil
	}
	err := &verbs.ConnError{Kind: kind}
	if e.Status < 0 {
		err.Cause = syscall.Errno(-e.Status)
	}
	return err
}

func padded(data []byte, size int) []byte {
	b := make([]byte, size)
	copy(b, data)
	return b
}

func checkData(data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("%w: %d bytes of private data, where %d fit", verbs.ErrBadRequest, len(data), limit)
	}
	return nil
}

func checkRange(what string, n, least, most int) error {
	if n < least || n > most {
		return fmt.Errorf("%w: %d %s, where the device allows %d to %d", verbs.ErrBadRequest, n, what, least, most)
	}
	return nil
}
