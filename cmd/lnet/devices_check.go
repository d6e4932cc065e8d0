package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/netip"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/rdma"
)

type checkReport struct {
	Device   string       `json:"device"`
	Port     int          `json:"port"`
	Address  netip.Addr   `json:"address"`
	OK       bool         `json:"ok"`
	Steps    []stepReport `json:"steps"`
	Driver   string       `json:"driver"`
	Firmware string       `json:"firmware"`
	Board    string       `json:"board"`
	Link     string       `json:"link_layer"`
	Kernel   string       `json:"kernel"`
	Version  string       `json:"version"`
	Memlock  *uint64      `json:"memlock_bytes"`
}

type stepReport struct {
	Name    string  `json:"name"`
	Seconds float64 `json:"seconds"`
	Error   string  `json:"error,omitempty"`
}

func (d *devicesCommand) runCheck(cmd *cobra.Command, device string) error {
	ctx, cancel := context.WithTimeoutCause(cmd.Context(), d.timeout, fmt.Errorf("the timeout of %v passed", d.timeout))
	defer cancel()
	results, err := rdma.Check(ctx, device)
	if len(results) == 0 {
		return withStatus(exitHost, err)
	}
	var reports []checkReport
	for _, r := range results {
		report := describeCheck(r, cmd.Root().Version)
		if reports, err = append(reports, report), cmp.Or(err, r.Err()); !d.json {
			printCheck(cmd.OutOrStdout(), report, r.Steps)
		}
	}
	if d.json {
		err = cmp.Or(printJSON(cmd.OutOrStdout(), map[string]any{"results": reports}), err)
	}
	return err
}

func describeCheck(r rdma.CheckResult, version string) checkReport {
	report := checkReport{
		Device: r.Device.Name, Port: r.Port, Address: r.Addr, OK: r.Err() == nil,
		Driver: r.Device.Driver, Firmware: r.Device.Firmware, Board: r.Device.Board, Kernel: r.Kernel,
		Version: version + " " + runtime.Version(), Memlock: describeHost(nil, nil).Memlock,
	}
	for _, p := range r.Device.Ports {
		if p.Number == r.Port {
			report.Link = p.LinkLayer
		}
	}
	for _, s := range r.Steps {
		step := stepReport{Name: s.Name, Seconds: s.Took.Seconds()}
		if s.Err != nil {
			step.Error = s.Err.Error()
		}
		report.Steps = append(report.Steps, step)
	}
	return report
}

// printCheck always gives the versions: a pass on new hardware is worth reporting too.
func printCheck(w io.Writer, r checkReport, steps []rdma.CheckStep) {
	fmt.Fprintf(w, "%s port %d at %s\n", r.Device, r.Port, r.Address)
	for _, s := range steps {
		if s.Err != nil {
			fmt.Fprintf(w, "  FAILED  %s: %v\n", s.Name, s.Err)
		} else {
			fmt.Fprintf(w, "  ok      %s (%s)\n", s.Name, units.Duration(s.Took))
		}
	}
	fmt.Fprintf(w, "  driver %s, firmware %s, board %s, %s\n  kernel %s, lnet %s, locked memory limit %s\n",
		r.Driver, cmp.Or(r.Firmware, "-"), cmp.Or(r.Board, "-"), r.Link, r.Kernel, r.Version, memlockText(r.Memlock))
}
