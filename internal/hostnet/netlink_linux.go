package hostnet

import (
	"errors"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// dumpAttempts bounds the repeats of a listing that a change interrupted.
const dumpAttempts = 10

func listInterfaces() (list List, err error) {
	for range dumpAttempts {
		if list, err = dumpInterfaces(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return list, err
}

// linkRequest stands in for netlink.LinkList, which also asks about every virtual
// function. For each of those mlx5 runs a firmware command under the RTNL lock,
// and from about 222 of them the reply overflows.
func linkRequest() *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP)
	request.AddData(nl.NewIfInfomsg(unix.AF_UNSPEC))
	return request
}

// linkAt asks about one interface, and not its addresses. A host can have thousands.
func linkAt(index int) (Interface, error) {
	request, header := nl.NewNetlinkRequest(unix.RTM_GETLINK, 0), nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(index)
	request.AddData(header)
	links, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil {
		return Interface{}, err
	} else if len(links) == 0 {
		return Interface{}, unix.ENODEV
	}
	return parseLink(links[0])
}

func dumpInterfaces() (List, error) {
	links, err := linkRequest().Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil {
		return nil, err
	}
	list := make(List, len(links))
	byIndex := make(map[int]*Interface, len(links))
	for at, message := range links {
		if list[at], err = parseLink(message); err != nil {
			return nil, err
		}
		byIndex[list[at].Index] = &list[at]
	}
	addrs, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return nil, err
	}
	for _, a := range addrs {
		holder := byIndex[a.LinkIndex]
		if holder == nil || a.IPNet == nil {
			continue
		}
		addr, ok := netip.AddrFromSlice(a.IP)
		if !ok {
			continue // it is of another family than IP
		}
		if a.Label == holder.Name {
			a.Label = ""
		}
		bits, _ := a.Mask.Size()
		holder.Addrs = append(holder.Addrs, Addr{netip.PrefixFrom(addr.Unmap(), bits), a.Label})
	}
	return list, nil
}

func parseLink(message []byte) (Interface, error) {
	// Unlike IFF_RUNNING, IFF_LOWER_UP does not lag behind the carrier.
	const up = unix.IFF_UP | unix.IFF_LOWER_UP
	header := nl.DeserializeIfInfomsg(message)
	i := Interface{
		Index: int(header.Index), Enabled: header.Flags&unix.IFF_UP != 0,
		Up: header.Flags&up == up, Loopback: header.Flags&unix.IFF_LOOPBACK != 0,
	}
	attributes, err := nl.ParseRouteAttr(message[header.Len():])
	for _, a := range attributes {
		switch a.Attr.Type {
		case unix.IFLA_IFNAME:
			i.Name = unix.ByteSliceToString(a.Value)
		case unix.IFLA_MTU:
			i.MTU = int(nl.NativeEndian().Uint32(a.Value))
		}
	}
	return i, err
}

// RouteFrom is "ip route get PEER from SOURCE".
func RouteFrom(source, peer netip.Addr) (Route, error) {
	routes, err := netlink.RouteGetWithOptions(peer.AsSlice(), &netlink.RouteGetOptions{SrcAddr: source.AsSlice()})
	if err != nil {
		return Route{}, err
	} else if len(routes) == 0 {
		return Route{}, errors.ErrUnsupported
	}
	device, err := linkAt(routes[0].LinkIndex)
	if err != nil {
		return Route{}, err
	}
	gateway, _ := netip.AddrFromSlice(routes[0].Gw)
	return Route{Device: device.Name, Index: device.Index, Gateway: gateway.Unmap(), Local: routes[0].Type == unix.RTN_LOCAL}, nil
}
