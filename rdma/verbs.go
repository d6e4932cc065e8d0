package rdma

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/host"
	"github.com/lnetgo/lnetgo/rdma/internal/roce"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/udp"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// Verbs says what carries an o2ib interface.
type Verbs uint8

// The kinds of Verbs.
const (
	// Auto is Kernel where the address has an RDMA device, and UDP on an Ethernet
	// or loopback interface that has none.
	Auto Verbs = iota
	// Kernel is an RDMA device: an adapter, or Soft-RoCE.
	Kernel
	// UDP is RoCE v2 in software, on UDP sockets. A client needs no privilege.
	UDP
	// XDP is RoCE v2 in software, on AF_XDP. The program must import package rdma/xdp.
	XDP
)

var verbsNames = []string{Auto: "auto", Kernel: "kernel", UDP: "udp", XDP: "xdp"}

// ParseVerbs reads "auto", "kernel", "udp" or "xdp".
func ParseVerbs(text string) (Verbs, error) {
	i := slices.Index(verbsNames, text)
	if i < 0 {
		return Auto, fmt.Errorf("%s is not auto, kernel, udp or xdp", escape.Quote(text))
	}
	return Verbs(i), nil
}

func (v Verbs) String() string {
	if int(v) < len(verbsNames) {
		return verbsNames[v]
	}
	return fmt.Sprintf("Verbs(%d)", uint8(v))
}

// InSoftware reports whether v is UDP or XDP.
func (v Verbs) InSoftware() bool { return v == UDP || v == XDP }

// For returns v or, if that is Auto, what it stands for at a local address.
func (v Verbs) For(local netip.Addr) Verbs {
	if v != Auto {
		return v
	}
	if runtime.GOOS != "linux" {
		return Kernel
	}
	// Where neither can have the address, the choice decides which of them says why.
	if _, err := roce.Interface(local); err != nil && roce.HostHasDevices() {
		return Kernel
	}
	return UDP
}

// open returns a stack of verbs other than Auto. class is for accepted connections.
func (v Verbs) open(class uint8) (verbs.Stack, error) {
	switch {
	case v == UDP:
		return roce.New(roce.Options{Driver: v.String(), Open: udp.Open, Class: class}), nil
	case v == XDP && packet.XDP != nil:
		return roce.New(roce.Options{Driver: v.String(), Open: packet.XDP, Class: class}), nil
	case v == XDP:
		return nil, &lnd.Error{Stage: lnd.StageOpen, Err: fmt.Errorf("this program has no AF_XDP: %w", errors.ErrUnsupported),
			Cure: "import github.com/lnetgo/lnetgo/rdma/xdp, or use rdma.UDP"}
	}
	stack, err := host.Open()
	if errors.Is(err, errors.ErrUnsupported) {
		return nil, &lnd.Error{Stage: lnd.StageOpen, Err: err, Cure: "use a tcp NID"}
	}
	return stack, err
}

// verbsOf returns the name of the verbs that a device belongs to.
func verbsOf(device verbs.Device) string {
	if _, ok := device.(verbs.SoftwareDevice); ok {
		return device.Info().Driver
	}
	return Kernel.String()
}
