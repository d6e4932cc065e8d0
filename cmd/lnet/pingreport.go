package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// narrate prints each ping of a series as it ends.
func narrate(cmd *cobra.Command, s *series, endless bool) func(time.Duration, bool, error) {
	return func(roundTrip time.Duration, dialled bool, err error) {
		w, name := cmd.OutOrStdout(), targetName(s.target)
		switch {
		case err != nil && (s.ok() || endless):
			fmt.Fprintf(w, "%s: ping %d failed: %s\n", name, s.sent, reasonOf(err))
		case err != nil: // if none is answered, the command's error gives the reason
			fmt.Fprintf(w, "%s: ping %d failed%s\n", name, s.sent, atStage(err))
		case dialled:
			fmt.Fprintf(w, "%s: connected in %s to %s\n", name, units.Duration(roundTrip), s.describeNode())
		default:
			fmt.Fprintf(w, "%s: ping %d answered in %s\n", name, s.sent, units.Duration(roundTrip))
		}
	}
}

func atStage(err error) string {
	if failed, ok := errors.AsType[*transport.Error](err); ok {
		return fmt.Sprintf(" (%s)", failed.Stage)
	}
	return ""
}

func targetName(id wire.ProcessID) string {
	if id.PID == wire.LustrePID {
		return id.NID.String()
	}
	return id.String()
}

// describeNode lists the NIDs and the traits of the node that answered.
func (s *series) describeNode() string {
	var nids, traits []string
	for _, ni := range s.answer.NIs {
		if ni.Status == wire.StatusUp {
			nids = append(nids, ni.NID.String())
		} else {
			nids = append(nids, ni.NID.String()+"[down]")
		}
	}
	if s.multiRail() {
		traits = append(traits, "Multi-Rail")
	}
	if s.answer.Features&wire.FeatureRoutingDisabled == 0 {
		traits = append(traits, "router")
	}
	if s.answer.Native {
		traits = append(traits, "lnetgo")
	}
	text := cmp.Or(strings.Join(nids, ","), wire.LoopbackNID().String())
	if len(traits) > 0 {
		text += " (" + strings.Join(traits, ", ") + ")"
	}
	return text
}

// report prints the results, and returns the error that the command ends with.
func (p *pingCommand) report(cmd *cobra.Command, results []*pingResult) error {
	w := bufio.NewWriter(cmd.OutOrStdout())
	switch {
	case p.json:
		_ = printJSON(w, pingDocument(results)) // Flush reports it
	case p.allPaths:
		printPaths(w, results)
	case len(results) > 1:
		printSweep(w, results, p.quiet)
	case results[0].sent > 0:
		printSummary(w, &results[0].series)
	}
	return errors.Join(pingVerdict(results), w.Flush())
}

func pingVerdict(results []*pingResult) error {
	var silent []*series
	status, paths, deadPaths, untried := exitFailure, 0, 0, 0
	for _, r := range results {
		if r.sent == 0 && r.err == nil && len(results) > 1 {
			untried++
		} else if !r.ok() {
			silent = append(silent, &r.series)
			status = max(status, statusOf(r.err))
		}
		for _, path := range r.paths {
			if path.source.IsValid() {
				if paths++; !path.ok() {
					deadPaths++
				}
			}
		}
	}
	for _, s := range silent {
		if len(silent) == 1 && untried == 0 || status != exitFailure && statusOf(s.err) == status {
			return withStatus(status, fmt.Errorf("%s: %s", targetName(s.target), s.diagnosis()))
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

func printSummary(w io.Writer, s *series) {
	fmt.Fprintf(w, "%s: %d sent, %d received, %.3g%% loss", targetName(s.target), s.sent, s.received, 100*float64(s.sent-s.received)/float64(s.sent))
	if s.ok() {
		fmt.Fprintf(w, "; min %s, p50 %s, p99 %s, max %s", units.Duration(s.fastest),
			units.Duration(s.percentile(50)), units.Duration(s.percentile(99)), units.Duration(s.slowest))
	}
	fmt.Fprintln(w)
}

func newTable(w io.Writer, heading string) *tabwriter.Writer {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, heading)
	return table
}

// cells returns the columns that both tables have.
func (s *series) cells() string {
	median, slowest := "-", "-"
	if s.ok() {
		median, slowest = units.Duration(s.percentile(50)), units.Duration(s.slowest)
	}
	return fmt.Sprintf("%s\t%d/%d\t%s\t%s", targetName(s.target), s.received, s.sent, median, slowest)
}

func printSweep(w io.Writer, results []*pingResult, quiet bool) {
	table := newTable(w, "NID\tANSWERED\tP50\tMAX\tRESULT")
	defer table.Flush()
	for _, r := range results {
		if r.ok() {
			fmt.Fprintf(table, "%s\t%s\n", r.cells(), r.describeNode())
		} else if !quiet && r.err != nil {
			fmt.Fprintf(table, "%s\t%s\n", r.cells(), r.reason())
		}
	}
}

func printPaths(w io.Writer, results []*pingResult) {
	table := newTable(w, "FROM\tTO\tANSWERED\tP50\tMAX\tRESULT")
	defer table.Flush()
	for _, r := range results {
		for _, path := range r.paths {
			if path.source.IsValid() {
				fmt.Fprintf(table, "%s\t%s\t%s\n", path.source, path.cells(), cmp.Or(path.reason(), "ok"))
			} else {
				fmt.Fprintf(table, "-\t%s\tnot tried: %s\n", path.cells(), path.reason())
			}
		}
	}
}

type seriesJSON struct {
	NID      string   `json:"nid"`
	OK       bool     `json:"ok"`
	Sent     int      `json:"sent"`
	Received int      `json:"received"`
	RTT      *rttJSON `json:"rtt_us"`
	Error    string   `json:"error"`
}

type rttJSON struct {
	Min float64 `json:"min"`
	P50 float64 `json:"p50"`
	P99 float64 `json:"p99"`
	Max float64 `json:"max"`
}

func (s *series) toJSON() seriesJSON {
	j := seriesJSON{NID: targetName(s.target), OK: s.ok(), Sent: s.sent, Received: s.received, Error: s.reason()}
	if us := units.Microseconds; s.ok() {
		j.RTT = &rttJSON{us(s.fastest), us(s.percentile(50)), us(s.percentile(99)), us(s.slowest)}
	}
	return j
}

type pathJSON struct {
	Local wire.NID `json:"local_nid"`
	seriesJSON
}

type pingJSON struct {
	seriesJSON
	Primary   wire.NID   `json:"primary_nid"`
	NIDs      []wire.NID `json:"nids"`
	MultiRail bool       `json:"multi_rail"`
	Paths     []pathJSON `json:"paths,omitempty"`
}

func pingDocument(results []*pingResult) map[string][]pingJSON {
	list := make([]pingJSON, len(results))
	for i, r := range results {
		j := pingJSON{seriesJSON: r.toJSON(), NIDs: r.nids(), MultiRail: r.multiRail()}
		if len(j.NIDs) > 0 {
			j.Primary = j.NIDs[0]
		}
		for _, path := range r.paths {
			j.Paths = append(j.Paths, pathJSON{path.source, path.toJSON()})
		}
		list[i] = j
	}
	return map[string][]pingJSON{"results": list}
}
