package report

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/wire"
)

// Subject names what a finding is about.
func (f Finding) Subject() string {
	if !f.NID.IsValid() {
		return cmp.Or(shortList(f.NIDs), f.Name)
	}
	if host := strings.TrimSpace(f.Name + " " + f.Device); host != "" {
		return fmt.Sprintf("%s (%s)", f.NID, host)
	}
	return f.NID.String()
}

// Title is the code with its direction, and whether it is only likely.
func (f Finding) Title() string {
	title := f.Code + map[string]string{"in": ", inbound", "out": ", outbound"}[f.Direction]
	if f.Direction == "both" && !f.ofNode() && f.Code != "undecided" && f.Code != "host-busy" {
		title += ", both ways"
	}
	if f.Likely {
		return "likely " + title
	}
	return title
}

func (n Note) String() string {
	if len(n.Subjects) == 0 {
		return n.Text + "."
	}
	return fmt.Sprintf("%s: %s.", n.Text, shortList(n.Subjects))
}

// Verdict is the report in one line.
func (r *Report) Verdict() string {
	nodes, passed := make(map[[2]string]bool), 0
	for _, rail := range r.Rails {
		if nodes[[2]string{rail.Node.String(), rail.Name}] = true; rail.Status == StatusOK {
			passed++
		}
	}
	text := fmt.Sprintf("%s on %s; %d of %s passed", units.Plural(len(r.Findings), "finding"), units.Plural(len(nodes), "node"), passed, units.Plural(len(r.Rails), "rail"))
	if len(r.Findings) == 0 {
		text = "No finding" + strings.TrimPrefix(text, "0 findings")
	}
	if r.Partial {
		return "PARTIAL, interrupted: " + text
	}
	return text
}

// Effort says how long the survey was.
func (r *Report) Effort() string {
	return fmt.Sprintf("%s in %s", units.Plural(r.Rounds, "round"), units.Duration(time.Duration(r.Seconds*1e9)))
}

func rate(bytesPerSecond float64) string {
	if bytesPerSecond == 0 {
		return "-"
	}
	return units.Rate(bytesPerSecond)
}

func latency(us float64) string {
	if us == 0 {
		return "-"
	}
	return units.Duration(time.Duration(us * 1e3))
}

func (f Figures) loss() string {
	if f.Packets == 0 {
		return "-"
	}
	return fmt.Sprintf("%.2f%%", 100*float64(f.Lost)/float64(f.Packets))
}

// summary returns a table with a row for the rails of each network and link speed that
// passed, and one for each gateway.
func (r *Report) summary() [][]string {
	type key struct {
		net   wire.Net
		speed float64
		verbs string
	}
	var keys []key
	sets := make(map[key][]Rail)
	for _, rail := range r.Rails {
		if k := (key{rail.NID.Net(), rail.Speed, rail.Verbs}); rail.Status == StatusOK {
			if sets[k] = append(sets[k], rail); len(sets[k]) == 1 {
				keys = append(keys, k)
			}
		}
	}
	rows := [][]string{{"NETWORK", "LINK", "PASSED", "BANDWIDTH", "LOWEST", "LATENCY", "LOSS"}}
	for _, k := range keys {
		var rates, latencies []float64
		var sent Figures
		for _, rail := range sets[k] {
			rates, latencies = append(rates, rail.In.Rate, rail.Out.Rate), append(latencies, rail.Latency)
			sent.Packets, sent.Lost = sent.Packets+rail.Out.Packets, sent.Lost+rail.Out.Lost
		}
		slices.Sort(rates)
		slices.Sort(latencies)
		net, link := k.net.String(), "-"
		if k.verbs != "" {
			net += " (verbs " + escape.Line(k.verbs) + ")"
		}
		if k.speed > 0 {
			link = units.BitRate(k.speed)
		}
		rows = append(rows, []string{
			net, link, units.Plural(len(sets[k]), "rail"), rate(rates[len(rates)/2]), rate(rates[0]), latency(latencies[len(latencies)/2]), sent.loss(),
		})
	}
	for _, g := range r.Gateways {
		rows = append(rows, []string{fmt.Sprintf("%s by %s", g.Net, g.NID), "-", g.Status, rate(g.Rate), "-", latency(g.Latency), g.loss()})
	}
	if len(rows) == 1 {
		return nil
	}
	return rows
}

// WriteText writes the findings, and then a short summary.
func (r *Report) WriteText(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	line := func(format string, args ...any) { fmt.Fprintln(table, escape.Line(fmt.Sprintf(format, args...))) }
	for _, f := range r.Findings {
		line("%s: %s", f.Subject(), f.Title())
		line("    cause     %s", f.Cause)
		if f.Evidence != "" {
			line("    evidence  %s", f.Evidence)
		}
		line("    cure      %s", f.Cure)
		line("")
	}
	if rows := r.summary(); rows != nil {
		for _, row := range rows {
			fmt.Fprintln(table, strings.Join(row, "\t"))
		}
		line("")
	}
	for _, note := range r.Notes {
		line("%s", note)
	}
	line("%s. %s.", r.Verdict(), r.Effort())
	return table.Flush()
}

// shortList joins the first few items, and counts the rest.
func shortList[T any](items []T) string {
	const most = 6
	var texts []string
	for _, item := range items[:min(len(items), most)] {
		texts = append(texts, fmt.Sprint(item))
	}
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(texts, ", "), len(items)-most)
	}
	return strings.Join(texts, ", ")
}
