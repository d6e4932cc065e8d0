package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/devices"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/rdma"
)

type devicesCommand struct {
	check, json bool
	timeout     time.Duration
	verbs       rdma.Verbs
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
as an access error.

An interface without an RDMA device carries o2ib by RoCE in software. To check
that, name the interface or give --verbs udp.`,
		Example: `  lnet devices
  lnet devices --check mlx5_0
  lnet devices --check eth0`,
		Args: operands(0, 1, ""),
		RunE: d.run,
	}
	fs := cmd.Flags()
	fs.BoolVar(&d.check, "check", false, "test the RDMA devices, or only DEVICE")
	fs.BoolVar(&d.json, "json", false, "print results as JSON")
	fs.Func("verbs", "what to check: `auto|kernel|udp|xdp` (auto)", func(text string) (err error) {
		d.verbs, err = rdma.ParseVerbs(text)
		return err
	})
	fs.Var(durationFlag(&d.timeout), "timeout", "the time limit for the whole check")
	return cmd
}

func (d *devicesCommand) run(cmd *cobra.Command, args []string) error {
	var name string
	if len(args) > 0 {
		name = args[0]
	}
	if d.check {
		return d.runCheck(cmd, name)
	}
	report, err := devices.List(name)
	if err != nil {
		return withStatus(exitHost, err)
	}
	if d.json {
		return printJSON(cmd.OutOrStdout(), report)
	}
	return printDevices(cmd.OutOrStdout(), report)
}

func printDevices(w io.Writer, r devices.Report) error {
	if len(r.Interfaces) > 0 {
		table := newTable(w, "INTERFACE\tSTATE\tMTU\tNIDS\tBY ROCE IN SOFTWARE")
		for _, nic := range r.Interfaces {
			state := "down"
			if nic.Up {
				state = "up"
			}
			fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%s\n", nic.Name, state, nic.MTU, cmp.Or(joinNIDs(nic.NIDs), "-"), cmp.Or(joinNIDs(nic.Software), "-"))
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
