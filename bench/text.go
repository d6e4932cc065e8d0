package bench

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/internal/units"
)

// label names a result's work in a few words.
func (r *Result) label() string {
	text := r.opName()
	if r.Op != Ping {
		text += " " + units.Size(int64(r.Size))
	}
	return fmt.Sprintf("%s, depth %d", text, r.Depth)
}

// opName has selftest's word too, which users of lst know.
func (r *Result) opName() string {
	name := escape.Line(string(r.Op))
	if word := map[Op]string{Put: "/write", Get: "/read"}[r.Op]; r.Protocol == "selftest" {
		name += word
	}
	return name
}

func microseconds(us float64) string { return units.Duration(time.Duration(us * 1e3)) }

func messageRate(perSecond float64) string { return units.Count(perSecond, "msg/s") }

// speed is the figure that matters: bandwidth, or without data the message rate.
func speed(bytesPerSecond, messagesPerSecond float64) string {
	if bytesPerSecond > 0 {
		return units.Rate(bytesPerSecond)
	}
	return messageRate(messagesPerSecond)
}

// String returns the sample as a line of progress.
func (s Sample) String() string {
	text := fmt.Sprintf("%5.1f s  %-4s", s.Seconds, s.Op)
	if s.Op != Ping {
		text += fmt.Sprintf("  %11s", units.Rate(s.BytesPerSecond))
	}
	text += fmt.Sprintf("  %12s", messageRate(s.MessagesPerSecond))
	if s.P50 > 0 {
		text += fmt.Sprintf("  p50 %-8s p99 %s", microseconds(s.P50), microseconds(s.P99))
	}
	if s.Errors > 0 {
		text += fmt.Sprintf("  %d failed so far", s.Errors)
	}
	return text
}

var tableHeading = []string{"OP", "DATA FLOWS", "SIZE", "DEPTH", "BANDWIDTH", "RATE", "P50", "P99", "P99.9", "MAX", "CPU/GiB", "RESENDS", "ERRORS"}

func (r *Result) cells() []string {
	size, bandwidth, cpu := "-", "-", "-"
	if r.Op != Ping {
		size, bandwidth = units.Size(int64(r.Size)), units.Rate(r.BytesPerSecond)
	}
	if r.CPUSecondsPerGiB > 0 {
		cpu = microseconds(r.CPUSecondsPerGiB * 1e6)
	}
	latency := []string{"-", "-", "-", "-"}
	if l := r.Latency; l != nil && l.Max > 0 {
		latency = []string{microseconds(l.P50), microseconds(l.P99), microseconds(l.P999), microseconds(l.Max)}
	}
	return slices.Concat(
		[]string{r.opName(), escape.Line(r.Direction), size, strconv.Itoa(r.Depth), bandwidth, messageRate(r.MessagesPerSecond)},
		latency, []string{cpu, strconv.FormatInt(r.Resends, 10), strconv.FormatInt(r.Errors, 10)})
}

// maxListed is the most pairs or rails that notes list one by one.
const maxListed = 16

// notes returns what a table has no column for.
func (r *Result) notes() (notes []string) {
	add := func(format string, args ...any) { notes = append(notes, escape.Line(fmt.Sprintf(format, args...))) }
	if r.Partial {
		add("PARTIAL: %s", r.Error)
	}
	if r.Verbs != "" {
		add("verbs: %s", r.Verbs)
	}
	if r.Unsent > 0 {
		add("behind the offered %s by %d messages", messageRate(r.OfferedRate), r.Unsent)
	}
	for _, p := range r.Pairs {
		if len(r.Pairs) > 1 && (len(r.Pairs) <= maxListed || p.Error != "") {
			add("%s to %s: %s", p.From, p.To, p.outcome())
		}
	}
	if r.SlowestNode.IsValid() {
		add("slowest node: %s", r.SlowestNode)
	}
	for _, rail := range r.Rails {
		if len(r.Rails) > 1 && len(r.Rails) <= maxListed && rail.Share < 1 {
			add("rail %s: %.1f%% of its node's messages", rail.NID, 100*rail.Share)
		}
	}
	if r.SlowestRail.IsValid() {
		add("slowest rail: %s", r.SlowestRail)
	} else if r.unevenRails() {
		add("the rails carried unequal shares, for which either end may be the cause; lnet survey tells which")
	}
	for _, port := range r.Ports {
		add("port %s", port.summary())
	}
	return notes
}

func (p Pair) outcome() string {
	text := speed(p.BytesPerSecond, p.MessagesPerSecond)
	if p.Estimated {
		text += " (an equal share of the client's total)"
	}
	if p.Error != "" {
		text += "; failed: " + p.Error
	}
	return text
}

func (p Port) summary() string {
	text := p.Name + ":"
	if p.SentBytes+p.ReceivedBytes > 0 {
		text += fmt.Sprintf(" sent %s, received %s;", units.Bytes(int64(p.SentBytes)), units.Bytes(int64(p.ReceivedBytes)))
	}
	if p.LineShare > 0 {
		text += fmt.Sprintf(" %.1f%% of %s;", 100*p.LineShare, units.BitRate(p.LineRate))
	}
	for _, name := range slices.Sorted(maps.Keys(p.Counters)) {
		text += fmt.Sprintf(" %s +%d", name, p.Counters[name])
	}
	return strings.TrimSuffix(text, ";")
}

// WriteTable writes the results for a person to read.
func (r *Report) WriteTable(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, strings.Join(tableHeading, "\t"))
	for _, result := range r.Results {
		fmt.Fprintln(table, strings.Join(result.cells(), "\t"))
	}
	for _, result := range r.Results {
		if notes := result.notes(); len(notes) > 0 {
			fmt.Fprintf(table, "\n%s:\n  %s\n", result.label(), strings.Join(notes, "\n  "))
		}
	}
	return table.Flush()
}
