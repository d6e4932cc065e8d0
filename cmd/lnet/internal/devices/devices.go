// Package devices gathers what "lnet devices" reports: this host's network
// interfaces and RDMA devices with their NIDs, and the results of a self-check.
package devices

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/wire"
)

// A Report lists what this host has.
type Report struct {
	Interfaces []Interface `json:"interfaces"`
	Devices    []Device    `json:"rdma_devices"`
	Memlock    *uint64     `json:"memlock_bytes"` // null without a limit
}

// An Interface is a network interface.
type Interface struct {
	Name string     `json:"name"`
	Up   bool       `json:"up"`
	MTU  int        `json:"mtu"`
	NIDs []wire.NID `json:"nids"`
	// Software lists the o2ib NIDs that it gives by RoCE in software, which no kernel can use.
	Software []wire.NID `json:"software_nids"`
}

// A Device is an RDMA device.
type Device struct {
	Name        string `json:"name"`
	Driver      string `json:"driver"`
	Firmware    string `json:"firmware"`
	Board       string `json:"board"`
	Node        int    `json:"numa_node"`
	Unsupported string `json:"unsupported,omitempty"`
	Ports       []Port `json:"ports"`
}

// A Port is one port of a Device.
type Port struct {
	Port          int               `json:"port"`
	State         string            `json:"state"`
	LinkLayer     string            `json:"link_layer"`
	BitsPerSecond uint64            `json:"bits_per_second"`
	MTU           int               `json:"mtu"`
	Interfaces    []string          `json:"interfaces"`
	NIDs          []wire.NID        `json:"nids"`
	Errors        map[string]uint64 `json:"errors"`
	Counters      map[string]uint64 `json:"counters"`
}

// List reports on the whole host or, given a name, on that RDMA device alone.
func List(name string) (Report, error) {
	devices, err := rdma.Devices()
	if err != nil && (name != "" || !errors.Is(err, errors.ErrUnsupported)) {
		return Report{}, err
	}
	if name == "" {
		nics, err := hostnet.Interfaces()
		r := Describe(nics, devices)
		return r, cmp.Or(err, r.addSoftware())
	}
	if devices = slices.DeleteFunc(devices, func(d rdma.Device) bool { return d.Name != name }); len(devices) == 0 {
		return Report{}, fmt.Errorf("no RDMA device is named %q; 'lnet devices' lists them", name)
	}
	return Describe(nil, devices), nil
}

func (r *Report) addSoftware() error {
	devices, err := rdma.SoftwareDevices()
	for _, d := range devices {
		if i := slices.IndexFunc(r.Interfaces, func(nic Interface) bool { return nic.Name == d.Name }); i >= 0 {
			r.Interfaces[i].Software = describeDevice(d).Ports[0].NIDs
		}
	}
	return err
}

// memlockLimit returns nil if there is no limit.
func memlockLimit() *uint64 {
	if limit, limited := rdma.MemlockLimit(); limited {
		return &limit
	}
	return nil
}

// Describe gives the interfaces and devices their NIDs on the nets tcp and o2ib.
func Describe(links hostnet.List, devices []rdma.Device) Report {
	r := Report{Interfaces: []Interface{}, Devices: []Device{}, Memlock: memlockLimit()}
	overRDMA := map[netip.Addr]wire.NID{}
	for _, d := range devices {
		device := describeDevice(d)
		for _, p := range device.Ports {
			for _, nid := range p.NIDs {
				overRDMA[nid.Addr()] = nid
			}
		}
		r.Devices = append(r.Devices, device)
	}
	for _, link := range links {
		nic := Interface{Name: link.Name, Up: link.Up, MTU: link.MTU, NIDs: []wire.NID{}, Software: []wire.NID{}}
		for _, a := range link.Addrs {
			addr := a.Addr()
			if addr.Is4() || addr.IsGlobalUnicast() || addr.IsLoopback() {
				nic.NIDs = append(nic.NIDs, wire.NIDFromAddr(wire.MakeNet(wire.TCP, 0), addr))
			}
			if nid, ok := overRDMA[addr]; ok {
				nic.NIDs = append(nic.NIDs, nid)
			}
		}
		r.Interfaces = append(r.Interfaces, nic)
	}
	return r
}

func describeDevice(d rdma.Device) Device {
	r := Device{Name: d.Name, Driver: d.Driver, Firmware: d.Firmware, Board: d.Board, Node: d.Node, Ports: []Port{}}
	if d.Unsupported != nil {
		r.Unsupported = d.Unsupported.Error()
	}
	for _, p := range d.Ports {
		port := Port{
			Port: p.Number, State: p.State, LinkLayer: p.LinkLayer, BitsPerSecond: p.BitsPerSecond, MTU: p.MTU,
			Interfaces: append([]string{}, p.Interfaces...), NIDs: []wire.NID{}, Errors: p.Errors(), Counters: p.Counters,
		}
		for _, addr := range p.Addrs {
			if d.Unsupported == nil {
				port.NIDs = append(port.NIDs, wire.NIDFromAddr(wire.MakeNet(wire.O2IB, 0), addr))
			}
		}
		r.Ports = append(r.Ports, port)
	}
	return r
}
