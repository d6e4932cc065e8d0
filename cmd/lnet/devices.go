package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/wire"
)

type devicesCommand struct {
	check, json bool
	timeout     time.Duration
}

func newDevicesCommand() *cobra.Command {
	d := devicesCommand{timeout: 30 * time.Second}
	cmd := &cobra.Command{
		Use:   "devices [DEVICE]",
		Short: "List network interfaces and RDMA devices, or test a device",
		Long: `Devices lists this host's network interfaces and RDMA devices, with the NIDs that
they give on the nets tcp and o2ib, and the limit on locked memory.

With --check it tests each RDMA device against itself: two queue pairs exchange
sends and RDMA writes. That needs no second host and no privilege, and is safe
beside a live mount. One write is refused on purpose, which the adapter counts
as an access error.`,
		Example: `  lnet devices
  lnet devices --check mlx5_0`,
		Args: operands(0, 1, ""),
		RunE: d.run,
	}
	fs := cmd.Flags()
	fs.BoolVar(&d.check, "check", false, "test the RDMA devices, or only DEVICE")
	fs.BoolVar(&d.json, "json", false, "print results as JSON")
	fs.Var(durationFlag(&d.timeout), "timeout", "the bound on the whole check")
	return cmd
}

type devicesReport struct {
	Interfaces []interfaceReport `json:"interfaces"`
	Devices    []deviceReport    `json:"rdma_devices"`
	Memlock    *uint64           `json:"memlock_bytes"` // null without a limit
}

type interfaceReport struct {
	Name string     `json:"name"`
	Up   bool       `json:"up"`
	MTU  int        `json:"mtu"`
	NIDs []wire.NID `json:"nids"`
}

type deviceReport struct {
	Name        string       `json:"name"`
	Driver      string       `json:"driver"`
	Firmware    string       `json:"firmware"`
	Board       string       `json:"board"`
	Node        int          `json:"numa_node"`
	Unsupported string       `json:"unsupported,omitempty"`
	Ports       []portReport `json:"ports"`
}

type portReport struct {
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

func (d *devicesCommand) run(cmd *cobra.Command, args []string) error {
	var name string
	if len(args) > 0 {
		name = args[0]
	}
	if d.check {
		return d.runCheck(cmd, name)
	}
	devices, err := rdma.Devices()
	if err != nil && (name != "" || !errors.Is(err, errors.ErrUnsupported)) {
		return withStatus(exitHost, err)
	}
	links, err := net.Interfaces()
	if err != nil {
		return withStatus(exitHost, err)
	}
	if name != "" {
		if devices = slices.DeleteFunc(devices, func(d rdma.Device) bool { return d.Name != name }); len(devices) == 0 {
			return withStatus(exitHost, fmt.Errorf("no RDMA device is named %q; 'lnet devices' lists them", name))
		}
		links = nil
	}
	report := describeHost(links, devices)
	if d.json {
		return printJSON(cmd.OutOrStdout(), report)
	}
	return report.print(cmd.OutOrStdout())
}

func describeHost(links []net.Interface, devices []rdma.Device) devicesReport {
	r := devicesReport{Interfaces: []interfaceReport{}, Devices: []deviceReport{}}
	if limit, limited := rdma.MemlockLimit(); limited {
		r.Memlock = &limit
	}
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
		const working = net.FlagUp | net.FlagRunning
		nic := interfaceReport{Name: link.Name, Up: link.Flags&working == working, MTU: link.MTU, NIDs: []wire.NID{}}
		addrs, _ := link.Addrs() // an interface that has gone has none
		for _, a := range addrs {
			prefix, _ := netip.ParsePrefix(a.String())
			addr := prefix.Addr()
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

func describeDevice(d rdma.Device) deviceReport {
	r := deviceReport{Name: d.Name, Driver: d.Driver, Firmware: d.Firmware, Board: d.Board, Node: d.Node, Ports: []portReport{}}
	if d.Unsupported != nil {
		r.Unsupported = d.Unsupported.Error()
	}
	for _, p := range d.Ports {
		port := portReport{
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

func (r devicesReport) print(w io.Writer) error {
	if len(r.Interfaces) > 0 {
		table := newTable(w, "INTERFACE\tSTATE\tMTU\tNIDS")
		for _, nic := range r.Interfaces {
			state := "down"
			if nic.Up {
				state = "up"
			}
			fmt.Fprintf(table, "%s\t%s\t%d\t%s\n", nic.Name, state, nic.MTU, cmp.Or(joinNIDs(nic.NIDs), "-"))
		}
		table.Flush()
		fmt.Fprintln(w)
	}
	if len(r.Devices) == 0 {
		_, err := fmt.Fprintln(w, "no RDMA devices")
		return err
	}
	var notes []string
	table := newTable(w, "DEVICE\tPORT\tDRIVER\tFIRMWARE\tSTATE\tLINK\tRATE\tMTU\tNUMA\tINTERFACE\tNIDS")
	for _, d := range r.Devices {
		if d.Unsupported != "" {
			notes = append(notes, d.Unsupported)
		}
		for _, p := range d.Ports {
			fmt.Fprintf(table, "%s\t%d\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", d.Name, p.Port, d.Driver, cmp.Or(d.Firmware, "-"), p.State, p.LinkLayer,
				dashUnless(p.BitsPerSecond > 0, units.BitRate(float64(p.BitsPerSecond)/8)), dashUnless(p.MTU > 0, strconv.Itoa(p.MTU)),
				dashUnless(d.Node >= 0, strconv.Itoa(d.Node)), cmp.Or(strings.Join(p.Interfaces, ","), "-"), cmp.Or(joinNIDs(p.NIDs), "-"))
			notes = append(notes, fmt.Sprintf("%s port %d errors: %s", d.Name, p.Port, cmp.Or(joinCounters(p.Errors), "none")))
		}
	}
	table.Flush()
	_, err := fmt.Fprintf(w, "\n%s\nlocked memory limit: %s\n", strings.Join(notes, "\n"), memlockText(r.Memlock))
	return err
}

func dashUnless(known bool, text string) string {
	if known {
		return text
	}
	return "-"
}

func joinCounters(counters map[string]uint64) string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(counters)) {
		parts = append(parts, fmt.Sprintf("%s %d", name, counters[name]))
	}
	return strings.Join(parts, ", ")
}

func memlockText(limit *uint64) string {
	if limit == nil {
		return "none"
	}
	return units.Size(int64(*limit))
}
