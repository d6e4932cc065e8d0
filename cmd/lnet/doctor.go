package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/doctor"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/wire"
)

type doctorCommand struct {
	*nodeFlags
	netNumbers []uint16
}

func newDoctorCommand() *cobra.Command {
	d := doctorCommand{netNumbers: []uint16{0, 1, 2, 3, 4, 5, 6, 7}}
	cmd := &cobra.Command{
		Use:   "doctor [NID]",
		Short: "Find out why a peer cannot be reached",
		Long: `Doctor checks this host, then walks each stage of reaching NID, and ends with the
likely cause and the cure. It exits 0 unless a stage fails.

It is safe beside a live mount: it contacts only NID, the NIDs that it lists and
the gateways to it, and never makes a peer dial back. A peer that turns its NID
down is asked for other network numbers, and logs an error for each wrong one.`,
		Example: `  lnet doctor
  lnet doctor 192.0.2.1@tcp
  lnet doctor --config /etc/lnet.conf 198.51.100.1@o2ib`,
		Args: operands(0, 1, ""),
		RunE: d.run,
	}
	d.nodeFlags = addNodeFlags(cmd, oneShot, pingTimeout, "the bound on the whole run")
	nets := parsedFlag(&d.netNumbers, "LIST", parseNetNumbers)
	nets.standard = "0-7"
	cmd.Flags().Var(nets, "nets", "network numbers to try on a peer that turns its NID down, or none")
	return cmd
}

func parseNetNumbers(text string) (numbers []uint16, err error) {
	if text == "none" {
		return nil, nil
	}
	pattern, err := wire.ParsePattern("tcp[" + text + "]")
	if err != nil {
		return nil, errors.New("write numbers and ranges up to 65535, such as 0-15,100, or none")
	}
	for n := range math.MaxUint16 + 1 {
		if pattern.MatchNID(wire.NIDFromAddr(wire.MakeNet(wire.TCP, uint16(n)), netip.IPv4Unspecified())) {
			numbers = append(numbers, uint16(n))
		}
	}
	return numbers, nil
}

func (d *doctorCommand) options(cmd *cobra.Command, args []string) (o doctor.Options, err error) {
	if len(args) > 0 {
		target, err := oneTarget(cmd, d.timeout, args[0])
		if o.Target = target.ProcessID; err != nil {
			return o, err
		} else if o.Target.NID == wire.LoopbackNID() {
			return o, usagef("%s leads to no other node; without a NID, doctor checks this host", args[0])
		}
	}
	p, nis, err := plan.ForDiagnosis(d.nodeFlags.options(cmd))
	if err != nil {
		return o, err
	}
	o.NIs, o.Routes, o.Drivers, o.NetNumbers, o.Timeout, o.Logger = nis, p.Routes, p.Drivers, d.netNumbers, d.timeout, p.Logger
	return o, nil
}

func (d *doctorCommand) run(cmd *cobra.Command, args []string) error {
	o, err := d.options(cmd, args)
	if err != nil {
		return err
	}
	w := cmd.OutOrStdout()
	text := doctorText{w: w, colour: isTerminal(w) && os.Getenv("NO_COLOR") == ""}
	if !d.json {
		o.OnStep = text.printStep
	}
	report := doctor.Run(cmd.Context(), o)
	if !d.json {
		text.printVerdict(o.Target, report)
	} else if err := printJSON(w, doctorDocument(o.Target, report)); err != nil {
		return err
	}
	switch failure, failed := report.Failure(); {
	case !failed:
		return nil
	case failure.Local:
		return quietly(exitHost)
	}
	return quietly(exitFailure)
}

type doctorText struct {
	w      io.Writer
	colour bool
}

func (t doctorText) paint(outcome doctor.Outcome, text string) string {
	code, ok := map[doctor.Outcome]string{doctor.Passed: "32", doctor.Warned: "33", doctor.Failed: "1;31"}[outcome]
	if !ok || !t.colour {
		return text
	}
	return "\x1b[" + code + "m" + text + "\x1b[0m"
}

func (t doctorText) printStep(s doctor.Step) {
	mark, took := s.Outcome.String(), "-"
	if s.Outcome == doctor.Failed {
		mark = strings.ToUpper(mark)
	}
	if s.Took > 0 {
		took = units.Duration(s.Took)
	}
	fmt.Fprintf(t.w, "%s  %-11s %8s  %s\n", t.paint(s.Outcome, fmt.Sprintf("%-4s", mark)), s.Stage, took, s.Detail)
}

// printVerdict puts the gravest last, where the eye is.
func (t doctorText) printVerdict(target wire.ProcessID, r *doctor.Report) {
	for _, severity := range []doctor.Outcome{doctor.Noted, doctor.Warned, doctor.Failed} {
		for _, f := range r.Findings {
			if f.Severity == severity {
				t.printFinding(f)
			}
		}
	}
	if _, failed := r.Failure(); failed {
		return
	}
	verdict := "This host is ready for LNet"
	if target.NID.IsValid() {
		verdict = targetName(target) + " can be reached"
	}
	if len(r.Findings) > 0 && r.Findings[0].Severity == doctor.Warned {
		fmt.Fprintf(t.w, "\n%s, but see above.\n", verdict)
	} else {
		fmt.Fprintf(t.w, "\n%s, and nothing is amiss.\n", verdict)
	}
}

func (t doctorText) printFinding(f doctor.Finding) {
	label := map[doctor.Outcome]string{doctor.Noted: "Note:", doctor.Warned: "Warning:", doctor.Failed: "Cause:"}[f.Severity]
	fmt.Fprintf(t.w, "\n%s %s\n", t.paint(f.Severity, fmt.Sprintf("%-8s", label)), f.Hedged())
	if f.Cure != "" {
		fmt.Fprintf(t.w, "%-8s %s\n", "Cure:", f.Cure)
	}
}

type doctorJSON struct {
	NID      string        `json:"nid"`
	OK       bool          `json:"ok"`
	Steps    []stepJSON    `json:"steps"`
	Findings []findingJSON `json:"findings"`
}

type stepJSON struct {
	Stage  string  `json:"stage"`
	Status string  `json:"status"`
	Time   float64 `json:"time_us"`
	Detail string  `json:"detail"`
}

type findingJSON struct {
	Code     doctor.Code `json:"code"`
	Severity string      `json:"severity"`
	Likely   bool        `json:"likely"`
	Cause    string      `json:"cause"`
	Cure     string      `json:"cure"`
}

func doctorDocument(target wire.ProcessID, r *doctor.Report) doctorJSON {
	_, failed := r.Failure()
	j := doctorJSON{OK: !failed, Steps: []stepJSON{}, Findings: []findingJSON{}}
	if target.NID.IsValid() {
		j.NID = targetName(target)
	}
	for _, s := range r.Steps {
		j.Steps = append(j.Steps, stepJSON{s.Stage, s.Outcome.String(), units.Microseconds(s.Took), s.Detail})
	}
	for _, f := range r.Findings {
		j.Findings = append(j.Findings, findingJSON{f.Code, f.Severity.String(), f.Likely, f.Cause, f.Cure})
	}
	return j
}
