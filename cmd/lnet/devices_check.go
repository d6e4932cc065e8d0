package main

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/devices"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/rdma"
)

func (d *devicesCommand) runCheck(cmd *cobra.Command, device string) error {
	ctx, cancel := context.WithTimeoutCause(cmd.Context(), d.timeout, fmt.Errorf("the timeout of %v passed", d.timeout))
	defer cancel()
	reports, err := devices.Check(ctx, d.verbs, device, cmd.Root().Version)
	switch {
	case len(reports) == 0:
		return withStatus(exitHost, err)
	case d.json:
		return cmp.Or(printJSON(cmd.OutOrStdout(), map[string]any{"results": reports}), err)
	}
	for _, r := range reports {
		printCheck(cmd.OutOrStdout(), r)
	}
	return err
}

// printCheck always gives the versions: a pass on new hardware is worth reporting too.
func printCheck(w io.Writer, r devices.CheckReport) {
	if r.Verbs == rdma.Kernel.String() {
		fmt.Fprintf(w, "%s port %d at %s\n", r.Device, r.Port, r.Address)
	} else {
		fmt.Fprintf(w, "%s at %s, by RoCE in software\n", r.Device, r.Address)
	}
	for _, s := range r.Steps {
		if s.Error != "" {
			fmt.Fprintf(w, "  FAILED  %s: %s\n", s.Name, s.Error)
		} else {
			fmt.Fprintf(w, "  ok      %s (%s)\n", s.Name, units.Duration(s.Took))
		}
	}
	fmt.Fprintf(w, "  driver %s, firmware %s, board %s, %s\n  kernel %s, lnet %s, locked memory limit %s\n",
		r.Driver, cmp.Or(r.Firmware, "-"), cmp.Or(r.Board, "-"), r.Link, r.Kernel, r.Version, memlockText(r.Memlock))
}
