package benchnode

import (
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/wire"
)

// portReader returns what reads the counters of the RDMA ports under nids, or nil
// if none is on o2ib.
func portReader(nids []wire.NID) func() []bench.Port {
	nids = slices.DeleteFunc(nids, func(nid wire.NID) bool { return nid.Net().Type() != wire.O2IB })
	if len(nids) == 0 {
		return nil
	}
	return func() (ports []bench.Port) {
		devices, _ := rdma.Devices() // a result without counters is still a result
		for _, device := range devices {
			for _, port := range device.Ports {
				if i := slices.IndexFunc(nids, func(nid wire.NID) bool { return slices.Contains(port.Addrs, nid.Addr()) }); i >= 0 {
					ports = append(ports, benchPort(device, port, nids[i]))
				}
			}
		}
		return ports
	}
}

func benchPort(device rdma.Device, port rdma.Port, nid wire.NID) bench.Port {
	const bytesPerUnit = 4
	p := bench.Port{
		Name: fmt.Sprintf("%s/%d (%s)", device.Name, port.Number, nid), Counters: port.Counters,
		SentBytes: bytesPerUnit * port.Counters["port_xmit_data"], ReceivedBytes: bytesPerUnit * port.Counters["port_rcv_data"],
	}
	delete(p.Counters, "port_xmit_data")
	delete(p.Counters, "port_rcv_data")
	if device.Driver != "rxe" { // Soft-RoCE's rate is made up
		p.LineRate = float64(port.BitsPerSecond) / 8
	}
	return p
}
