//go:build linux && (amd64 || arm64)

package kernel

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// refine adds what only netlink knows: each device's index and, since Linux
// 5.3, its driver id. Without an answer the findings of sysfs stand.
func refine(devices []Device) {
	messages, _ := ask(abi.NetlinkGet, unix.NLM_F_DUMP)
	for _, m := range messages {
		found := parse(m)
		for i := range devices {
			d := &devices[i]
			if d.Name != found.text(abi.NetlinkName) {
				continue
			}
			d.Index = found.number(abi.NetlinkIndex)
			answer, err := ask(abi.NetlinkGetChardev, 0, indexOf(*d),
				nl.NewRtAttr(abi.NetlinkChardevType, nl.ZeroTerminated("uverbs")))
			if err != nil || len(answer) == 0 {
				continue
			}
			switch id := parse(answer[0]).number(abi.NetlinkDriverID); id {
			case abi.DriverUnknown:
			case abi.DriverRXE:
				d.DriverID, d.Driver = id, "rxe"
			case abi.DriverMLX5:
				d.DriverID, d.Driver = id, "mlx5"
			case abi.DriverSIW:
				d.DriverID, d.Driver = id, "siw"
			default:
				d.DriverID = id
			}
		}
	}
}

// loadCM asks for the connection manager's character device, which makes the kernel
// load rdma_ucm on behalf of any user.
func loadCM() {
	_, _ = ask(abi.NetlinkGetChardev, 0, nl.NewRtAttr(abi.NetlinkChardevType, nl.ZeroTerminated("rdma_cm")))
}

// Endpoints implements Kernel.
func (Linux) Endpoints(d Device) ([]verbs.Endpoint, error) {
	if d.Index == NoIndex {
		return nil, fmt.Errorf("list the users of %s: RDMA netlink does not answer: %w", d.Name, errors.ErrUnsupported)
	}
	messages, err := ask(abi.NetlinkGetCMIDs, unix.NLM_F_DUMP, indexOf(d))
	if err != nil {
		return nil, fmt.Errorf("list the users of %s: %w", d.Name, err)
	}
	var all []verbs.Endpoint
	for _, m := range messages {
		all = append(all, parseEndpoints(m)...)
	}
	for i := range all {
		all[i].PID = processOf(all[i].PID)
	}
	return all, nil
}

// processOf returns a thread's process. The kernel names the thread that made an id.
func processOf(thread int) int {
	_, rest, _ := strings.Cut(hostnet.Attribute("/proc", strconv.Itoa(thread)+"/status"), "\nTgid:")
	process := thread
	_, _ = fmt.Sscan(rest, &process)
	return process
}

func parseEndpoints(message []byte) (found []verbs.Endpoint) {
	for _, entry := range parse(parse(message).value(abi.NetlinkCMIDs)) {
		if entry.kind != abi.NetlinkCMID {
			continue
		}
		id := parse(entry.data)
		e := verbs.Endpoint{
			Local:     id.address(abi.NetlinkSource),
			Remote:    id.address(abi.NetlinkDestination),
			Listening: id.number(abi.NetlinkState) == abi.CMStateListen,
			Module:    id.text(abi.NetlinkModule),
			PID:       int(id.number(abi.NetlinkPID)),
		}
		if e.Remote.Port() == 0 { // A bound id has the family set and nothing else.
			e.Remote = netip.AddrPort{}
		}
		if id.number(abi.NetlinkPortSpace) == abi.PortSpaceTCP && e.Local.IsValid() {
			found = append(found, e)
		}
	}
	return found
}

func indexOf(d Device) *nl.RtAttr { return nl.NewRtAttr(abi.NetlinkIndex, nl.Uint32Attr(d.Index)) }

func ask(command, flags int, attrs ...*nl.RtAttr) ([][]byte, error) {
	request := nl.NewNetlinkRequest(abi.NetlinkClient<<10|command, flags)
	for _, a := range attrs {
		request.AddData(a)
	}
	return request.Execute(unix.NETLINK_RDMA, 0)
}

type attribute struct {
	kind uint16
	data []byte
}

// attributes answers with zero values for what is missing or malformed.
type attributes []attribute

func parse(b []byte) (list attributes) {
	for len(b) >= unix.NLA_HDRLEN {
		size := int(binary.NativeEndian.Uint16(b))
		if size < unix.NLA_HDRLEN || size > len(b) {
			break
		}
		list = append(list, attribute{binary.NativeEndian.Uint16(b[2:]) &^ unix.NLA_F_NESTED, b[unix.NLA_HDRLEN:size]})
		b = b[min(len(b), (size+3)&^3):]
	}
	return list
}

func (list attributes) value(kind uint16) []byte {
	for _, a := range list {
		if a.kind == kind {
			return a.data
		}
	}
	return nil
}

func (list attributes) text(kind uint16) string { return unix.ByteSliceToString(list.value(kind)) }

func (list attributes) number(kind uint16) (n uint32) {
	copy(abi.Bytes(&n), list.value(kind))
	return n
}

func (list attributes) address(kind uint16) netip.AddrPort {
	var s abi.Sockaddr
	copy(abi.Bytes(&s), list.value(kind))
	return s.AddrPort()
}
