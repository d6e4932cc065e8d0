package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/doctor"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/wire"
)

type doctorCommand struct {
	*nodeFlags
	netNumbers []uint16
}

func newDoctorCommand() *cobra.Command {
	d := doctorCommand{netNumbers: []uint16{0, 1, 2, 3, 4, 5, 6, 7}}
	cmd := &cobra.Command{
		Use:   "doctor [NID | MOUNT-SOURCE]",
		Short: "Find out why a peer cannot be reached, or whether this host can mount",
		Long: `Doctor checks this host, tests each stage of reaching NID, and ends with the likely
cause and the cure. It exits 0 unless a stage fails. Given a mount source, it also
asks the MGS for the file system, and pings each of its servers.

If this host has a kernel LNet, doctor checks that LNet's NIs, routes and ports. On
the kernel's o2ib networks it has the kernel ping, which tests less.

It is safe beside a live mount. It contacts only those nodes, the NIDs that they list
and the gateways to them. If a peer rejects its NID, doctor tries other network
numbers, and the peer logs an error for each wrong one.`,
		Example: `  lnet doctor
  lnet doctor 192.0.2.1@tcp
  lnet doctor mgs1@tcp:mgs2@tcp:/scratch
  lnet doctor --config /etc/lnet.conf 198.51.100.1@o2ib`,
		Args: operands(0, 1, ""),
		RunE: d.run,
	}
	d.nodeFlags = addNodeFlags(cmd, oneShot, pingTimeout, "the bound on the whole run")
	nets := parsedFlag(&d.netNumbers, "LIST", parseNetNumbers)
	nets.standard = "0-7"
	cmd.Flags().Var(nets, "nets", "network numbers to try on a peer that rejects its NID, or none")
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

// options also returns the target as the verdict names it.
func (d *doctorCommand) options(cmd *cobra.Command, args []string) (o doctor.Options, name string, err error) {
	start := time.Now()
	list, err := readTargets(cmd, d.timeout, args...)
	if err != nil {
		return o, "", err
	}
	switch nodes := list.Nodes(); {
	case len(nodes) == 0:
	case slices.Contains(list.NIDs(), wire.LoopbackNID()):
		return o, "", usagef("%s leads to no other node; without a NID, doctor checks this host", wire.LoopbackNID())
	case list.FileSystem != "":
		if err := ptlrpc.CheckFileSystemName(list.FileSystem); err != nil {
			return o, "", withStatus(exitUsage, err)
		}
		o.Target, o.MGS, o.FileSystem, name = nodes[0][0].ProcessID, nodes, list.FileSystem, "The file system "+list.FileSystem
	case len(nodes) > 1:
		return o, "", usagef("%q names %d nodes; give one or a mount source, or use 'lnet ping'", args[0], len(nodes))
	default:
		o.Target, name = nodes[0][0].ProcessID, nodes[0][0].String()
	}
	showNames(cmd, list.Targets)
	p, err := plan.ForDiagnosis(d.nodeFlags.options(cmd), o.FileSystem != "")
	if err != nil {
		return o, "", err
	}
	o.NIs, o.Routes, o.Drivers, o.Origin, o.Kernel, o.Unread = p.NIs, p.Routes, p.Drivers, p.Origin, p.Kernel, p.Unread
	o.NetNumbers, o.Timeout, o.Logger = d.netNumbers, max(d.timeout-time.Since(start).Truncate(100*time.Millisecond), time.Millisecond), p.Logger
	return o, name, nil
}

func (d *doctorCommand) run(cmd *cobra.Command, args []string) error {
	o, name, err := d.options(cmd, args)
	if err != nil {
		return err
	}
	w := cmd.OutOrStdout()
	text := doctorText{w: w, colour: isTerminal(w) && os.Getenv("NO_COLOR") == ""}
	if !d.json {
		o.OnStep = text.printStep
	}
	report := doctor.Run(cmd.Context(), o)
	if report.OnlyLNet {
		name = "The node"
	}
	if !d.json {
		text.printVerdict(name, report)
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
	fmt.Fprintf(t.w, "%s  %-12s %8s  %s\n", t.paint(s.Outcome, fmt.Sprintf("%-4s", mark)), s.Stage, took, s.Detail)
}

// printVerdict puts the gravest last, where the eye is.
func (t doctorText) printVerdict(name string, r *doctor.Report) {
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
	if name != "" {
		verdict = name + " can be reached"
	}
	if len(r.Findings) > 0 && r.Findings[0].Severity == doctor.Warned {
		fmt.Fprintf(t.w, "\n%s, but see above.\n", verdict)
	} else if len(r.Untested) > 0 {
		fmt.Fprintf(t.w, "\n%s.\n", verdict)
	} else {
		fmt.Fprintf(t.w, "\n%s, and nothing is amiss.\n", verdict)
	}
	if len(r.Untested) > 0 {
		fmt.Fprintf(t.w, "Not tested: %s.\n", strings.Join(r.Untested, "; "))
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
	Untested []string      `json:"untested"`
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
	j := doctorJSON{OK: !failed, Steps: []stepJSON{}, Findings: []findingJSON{}, Untested: append([]string{}, r.Untested...)}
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
