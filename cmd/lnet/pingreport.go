package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/doctor"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/ping"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/targets"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// narrate prints each ping of a series as it ends.
func narrate(cmd *cobra.Command, endless bool) ping.Progress {
	return func(s *ping.Series, roundTrip time.Duration, dialled bool, err error) {
		w, name := cmd.OutOrStdout(), seriesName(s)
		switch {
		case err != nil && (s.OK() || endless):
			fmt.Fprintf(w, "%s: ping %d failed: %s\n", name, s.Sent, reasonOf(err))
		case err != nil: // if none is answered, the command's error gives the reason
			fmt.Fprintf(w, "%s: ping %d failed%s\n", name, s.Sent, atStage(err))
		case dialled:
			fmt.Fprintf(w, "%s: connected in %s to %s\n", name, units.Duration(roundTrip), describeNode(s))
		default:
			fmt.Fprintf(w, "%s: ping %d answered in %s\n", name, s.Sent, units.Duration(roundTrip))
		}
	}
}

func atStage(err error) string {
	if failed, ok := errors.AsType[*transport.Error](err); ok {
		return fmt.Sprintf(" (%s)", failed.Stage)
	}
	return ""
}

func targetName(id wire.ProcessID) string { return targets.Target{ProcessID: id}.String() }

func seriesName(s *ping.Series) string {
	return targets.Target{ProcessID: s.Target, Name: s.Name}.String()
}

// describeNode lists the NIDs and the traits of the node that answered.
func describeNode(s *ping.Series) string {
	var nids, traits []string
	for _, ni := range s.Answer.NIs {
		if ni.Status == wire.StatusUp {
			nids = append(nids, ni.NID.String())
		} else {
			nids = append(nids, ni.NID.String()+"[down]")
		}
	}
	if s.MultiRail() {
		traits = append(traits, "Multi-Rail")
	}
	if s.Answer.Features&wire.FeatureRoutingDisabled == 0 {
		traits = append(traits, "router")
	}
	if s.Answer.Native {
		traits = append(traits, "lnetgo")
	}
	text := cmp.Or(strings.Join(nids, ","), wire.LoopbackNID().String())
	if len(traits) > 0 {
		text += " (" + strings.Join(traits, ", ") + ")"
	}
	return text
}

// report prints the results, and returns the error that the command ends with.
func (p *pingCommand) report(cmd *cobra.Command, results []*ping.Result) error {
	w := bufio.NewWriter(cmd.OutOrStdout())
	switch {
	case p.json:
		_ = printJSON(w, pingDocument(results)) // Flush reports it
	case p.ping.AllPaths:
		printPaths(w, results, p.failures)
	case len(results) > 1:
		printSweep(w, results, p.quiet, p.failures)
	case results[0].Sent > 0:
		printSummary(w, &results[0].Series)
	}
	inSoftware := func(r *ping.Result) bool { return r.Verbs != "" && r.Verbs != rdma.Kernel.String() }
	if i := slices.IndexFunc(results, inSoftware); i >= 0 && !p.json {
		fmt.Fprintf(w, "o2ib ran on RoCE in software (verbs: %s)\n", results[i].Verbs)
	}
	flushErr, err := w.Flush(), pingVerdict(results)
	if dead := ping.DeadRails(results); dead > 0 && (len(results) > 1 || p.ping.AllPaths) {
		rails := "nodes that answered have " + units.Plural(dead, "dead rail")
		if err == nil {
			fmt.Fprintln(cmd.ErrOrStderr(), rails)
		} else {
			err = fmt.Errorf("%w; %s", err, rails)
		}
	}
	return errors.Join(err, flushErr)
}

func pingVerdict(results []*ping.Result) error {
	var silent []*ping.Series
	status, paths, deadPaths, untried := exitFailure, 0, 0, 0
	for _, r := range results {
		if r.Sent == 0 && r.Err == nil && len(results) > 1 {
			untried++
		} else if !r.OK() {
			silent = append(silent, &r.Series)
			status = max(status, statusOf(r.Err))
		}
		for _, path := range r.Paths {
			if path.Local.IsValid() {
				if paths++; !path.OK() {
					deadPaths++
				}
			}
		}
	}
	for _, s := range silent {
		if len(silent) == 1 && untried == 0 || status != exitFailure && statusOf(s.Err) == status {
			return withStatus(status, fmt.Errorf("%s: %s", seriesName(s), lossReason(s)))
		}
	}
	switch {
	case untried > 0:
		return fmt.Errorf("interrupted: of %d NIDs, %d did not answer and %d were not tried to the end", len(results), len(silent), untried)
	case len(silent) > 0:
		return fmt.Errorf("%d of %d NIDs did not answer", len(silent), len(results))
	case deadPaths > 0:
		return fmt.Errorf("%d of %d paths did not answer", deadPaths, paths)
	}
	return nil
}

func printSummary(w io.Writer, s *ping.Series) {
	fmt.Fprintf(w, "%s: %d sent, %d received, %.3g%% loss", seriesName(s), s.Sent, s.Received, 100*float64(s.Sent-s.Received)/float64(s.Sent))
	if s.OK() {
		fmt.Fprintf(w, "; min %s, p50 %s, p99 %s, max %s", units.Duration(s.Fastest),
			units.Duration(s.Percentile(50)), units.Duration(s.Percentile(99)), units.Duration(s.Slowest))
	}
	fmt.Fprintln(w, retransmissions(s, "; "))
}

// retransmissions is empty if there were none. They show the loss that TCP and RDMA hide.
func retransmissions(s *ping.Series, before string) string {
	if s.Packets.Retransmits == 0 {
		return ""
	}
	return fmt.Sprintf("%s%d of %d packets retransmitted", before, s.Packets.Retransmits, s.Packets.Packets)
}

func newTable(w io.Writer, heading string) *tabwriter.Writer {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, heading)
	return table
}

// pingCells returns the columns that both tables have.
func pingCells(s *ping.Series) string {
	median, slowest := "-", "-"
	if s.OK() {
		median, slowest = units.Duration(s.Percentile(50)), units.Duration(s.Slowest)
	}
	return fmt.Sprintf("%s\t%d/%d\t%s\t%s", seriesName(s), s.Received, s.Sent, median, slowest)
}

func printSweep(w io.Writer, results []*ping.Result, quiet, onlyFailures bool) {
	table := newTable(w, "NID\tANSWERED\tP50\tMAX\tRESULT")
	defer table.Flush()
	for _, r := range results {
		if onlyFailures && r.Flawless() {
			continue
		}
		if r.OK() {
			fmt.Fprintf(table, "%s\t%s%s\n", pingCells(&r.Series), describeNode(&r.Series), retransmissions(&r.Series, "; "))
		} else if !quiet && r.Err != nil {
			fmt.Fprintf(table, "%s\t%s\n", pingCells(&r.Series), lossReason(&r.Series))
		}
	}
}

// printPaths has a column for the gateway only if some path is routed.
func printPaths(w io.Writer, results []*ping.Result, onlyFailures bool) {
	var paths []*ping.Series
	for _, r := range results {
		paths = append(paths, r.Paths...)
	}
	if onlyFailures {
		paths = slices.DeleteFunc(paths, func(s *ping.Series) bool { return s.Err == nil && s.Packets.Retransmits == 0 })
	}
	from := "FROM"
	routed := slices.ContainsFunc(paths, func(s *ping.Series) bool { return s.Gateway.IsValid() })
	if routed {
		from += "\tVIA"
	}
	table := newTable(w, from+"\tTO\tANSWERED\tP50\tMAX\tRESULT")
	defer table.Flush()
	for _, path := range paths {
		from, result := nidOrDash(path.Local), cmp.Or(lossReason(path), "ok"+retransmissions(path, "; "))
		if routed {
			from += "\t" + nidOrDash(path.Gateway)
		}
		if !path.Local.IsValid() {
			result = "not tried: " + result
		}
		fmt.Fprintf(table, "%s\t%s\t%s\n", from, pingCells(path), result)
	}
}

func nidOrDash(nid wire.NID) string {
	if !nid.IsValid() {
		return "-"
	}
	return nid.String()
}

// lossReason says in one line why pings were lost, or is empty if none was.
func lossReason(s *ping.Series) string {
	switch {
	case s.Err != nil:
		return doctor.Explain(s.Err, s.Local)
	case s.Sent == 0:
		return "interrupted"
	}
	return ""
}

// reasonOf returns an error's stage, cause and cure, without its target.
func reasonOf(err error) string { return doctor.Explain(err, wire.NID{}) }
