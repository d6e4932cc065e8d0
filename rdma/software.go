package rdma

import (
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/rdma/internal/roce"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// SoftwareDevices lists the network interfaces on which RoCE can run in software,
// each as a Device with the driver "udp" and one port. That port has the
// addresses that no RDMA device has. It needs no privilege and sends nothing.
func SoftwareDevices() ([]Device, error) {
	nics, err := hostnet.Interfaces()
	var devices []Device
	for _, nic := range nics {
		port := Port{Number: 1, State: "down", LinkLayer: "Ethernet", MTU: rocewire.PathMTU(nic.MTU), Interfaces: []string{nic.Name}}
		if nic.Up {
			port.State = "active"
		}
		for _, a := range nic.Addrs {
			if a.Addr().Is4() && roce.CheckInterface(nic.Name, a.Addr()) == nil {
				port.Addrs = append(port.Addrs, a.Addr())
			}
		}
		if len(port.Addrs) > 0 {
			devices = append(devices, Device{Name: nic.Name, Driver: UDP.String(), Node: verbs.AnyNode, Ports: []Port{port}})
		}
	}
	return devices, err
}

// softwarePortsToCheck is portsToCheck for v, which is UDP or XDP.
func (v Verbs) softwarePortsToCheck(name string) ([]CheckResult, error) {
	devices, err := SoftwareDevices()
	if err != nil {
		return nil, err
	}
	devices = slices.DeleteFunc(devices, func(d Device) bool {
		return name != "" && d.Name != name || name == "" && v == XDP && d.Ports[0].Addrs[0].IsLoopback()
	})
	if len(devices) == 0 {
		detail := "no interface can carry RoCE in software"
		if name != "" {
			detail = fmt.Sprintf("no interface named %q can carry RoCE in software", name)
		}
		return nil, &verbs.HostError{Kind: verbs.ErrNoDevice, Detail: detail, Cure: "it needs Ethernet, and an IPv4 address that no RDMA device has"}
	}
	for i := range devices {
		devices[i].Driver = v.String()
	}
	return portsToCheck(devices, name)
}
