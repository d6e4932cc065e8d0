package bench

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"iter"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/bench/internal/chart"
	"github.com/lnetgo/lnetgo/internal/units"
	"github.com/lnetgo/lnetgo/wire"
)

//go:embed report.html
var pageTemplate string

type page struct {
	Environment
	CommandLine string
	Heading     []string
	Rows        []pageRow
	Charts      []*chart.Chart
	HeatMaps    []heatMap
}

type pageRow struct {
	Label   string
	Partial bool
	Cells   []string
	Notes   []string
}

// WriteHTML writes one page that needs no script and fetches nothing.
func (r *Report) WriteHTML(w io.Writer) error {
	const lineStyles = 16 // in report.html
	t, err := template.New("report").Funcs(template.FuncMap{"style": func(i int) int { return i % lineStyles }}).Parse(pageTemplate)
	if err != nil {
		return err
	}
	p := page{Environment: r.Environment, CommandLine: strings.Join(r.Environment.Command, " "), Heading: tableHeading}
	for _, result := range r.Results {
		p.Rows = append(p.Rows, pageRow{result.label(), result.Partial, result.cells(), result.notes()})
		if len(result.Pairs) > 1 {
			p.HeatMaps = append(p.HeatMaps, newHeatMap(&result))
		}
	}
	p.Charts = []*chart.Chart{r.sizeChart()}
	for suffix, part := range r.parts() {
		p.Charts = append(p.Charts, part.latencyChart(suffix), part.timeChart(suffix, false), part.timeChart(suffix, true))
	}
	p.Charts = slices.DeleteFunc(p.Charts, func(c *chart.Chart) bool { return c == nil })
	return t.Execute(w, p)
}

// parts splits a sweep that has more lines than a chart has styles: by operation,
// and if need be by depth too. Each part comes with the end of its charts' titles.
func (r *Report) parts() iter.Seq2[string, *Report] {
	const colours = 8 // in report.html
	ofOp := map[Op]int{}
	for _, result := range r.Results {
		ofOp[result.Op]++
	}
	var suffixes []string
	parts := map[string]*Report{}
	for _, result := range r.Results {
		suffix := ""
		if len(r.Results) > colours {
			suffix = ": " + result.opName()
		}
		if ofOp[result.Op] > 2*colours {
			suffix += fmt.Sprintf(", depth %d", result.Depth)
		}
		if parts[suffix] == nil {
			suffixes, parts[suffix] = append(suffixes, suffix), new(Report)
		}
		parts[suffix].Results = append(parts[suffix].Results, result)
	}
	return func(yield func(string, *Report) bool) {
		for _, suffix := range suffixes {
			if !yield(suffix, parts[suffix]) {
				return
			}
		}
	}
}

var (
	bandwidthAxis = chart.Axis{Title: "bandwidth", Unit: 1024, Label: units.Rate}
	rateAxis      = chart.Axis{Title: "message rate", Unit: 1000, Label: messageRate}
)

func (r *Report) sizeChart() *chart.Chart {
	var all []chart.Series
	for _, result := range slices.SortedStableFunc(slices.Values(r.Results), func(a, b Result) int { return a.Size - b.Size }) {
		name := fmt.Sprintf("%s, depth %d", result.opName(), result.Depth)
		i := slices.IndexFunc(all, func(s chart.Series) bool { return s.Name == name })
		if i < 0 {
			i, all = len(all), append(all, chart.Series{Name: name})
		}
		all[i].X, all[i].Y = append(all[i].X, float64(result.Size)), append(all[i].Y, result.BytesPerSecond)
	}
	sizes := chart.Axis{Title: "message size", Base: 2, Label: func(v float64) string { return units.Size(int64(math.Round(v))) }}
	return chart.New("Bandwidth against size", sizes, bandwidthAxis, all)
}

// latencyChart stretches the tail: x is 1/(1-p), so that each nine is as wide.
func (r *Report) latencyChart(suffix string) *chart.Chart {
	var all []chart.Series
	for _, result := range r.Results {
		s := chart.Series{Name: result.label()}
		if h := result.Latency.histogram(); h != nil {
			for x := 1.0; x <= min(float64(h.TotalCount()), 1e6); x *= math.Pow(10, 1.0/16) {
				s.X, s.Y = append(s.X, x), append(s.Y, max(percentile(h, 100-100/x), result.Latency.Min))
			}
		}
		all = append(all, s)
	}
	percentiles := chart.Axis{Title: "percentile", Base: 10, Label: func(x float64) string { return strconv.FormatFloat(100-100/x, 'g', 6, 64) + "%" }}
	return chart.New("Latency distribution"+suffix, percentiles, chart.Axis{Title: "round trip", Base: 10, Label: microseconds}, all)
}

// timeChart has the runs that moved data or, with pings, the others.
func (r *Report) timeChart(suffix string, pings bool) *chart.Chart {
	var all []chart.Series
	for _, result := range r.Results {
		s := chart.Series{Name: result.label()}
		for _, sample := range result.Timeline {
			if pings && result.Size == 0 {
				s.X, s.Y = append(s.X, sample.Seconds), append(s.Y, sample.MessagesPerSecond)
			} else if !pings && result.Size > 0 {
				s.X, s.Y = append(s.X, sample.Seconds), append(s.Y, sample.BytesPerSecond)
			}
		}
		all = append(all, s)
	}
	seconds := chart.Axis{Title: "time", Unit: 10, Label: func(v float64) string { return strconv.FormatFloat(v, 'g', 4, 64) + " s" }}
	if pings {
		return chart.New("Timeline of pings"+suffix, seconds, rateAxis, all)
	}
	return chart.New("Timeline"+suffix, seconds, bandwidthAxis, all)
}

// A heatMap has a row a client and a column a target.
type heatMap struct {
	Label   string
	Compact bool // too many columns for figures in the cells
	Targets []wire.NID
	Rows    []heatRow
}

type heatRow struct {
	Client wire.NID
	Cells  []heatCell
}

type heatCell struct {
	Text, Title string
	// Shade runs from 1, for half the best rate or less, to 6. It is 0 without a pair.
	Shade int
}

func newHeatMap(r *Result) heatMap {
	m := heatMap{Label: r.label()}
	var clients []wire.NID
	var best float64
	for _, p := range r.Pairs {
		clients, m.Targets, best = append(clients, p.From), append(m.Targets, p.To), max(best, p.MessagesPerSecond)
	}
	sorted := func(nids []wire.NID) []wire.NID {
		return slices.Compact(slices.SortedFunc(slices.Values(nids), wire.NID.Compare))
	}
	clients, m.Targets = sorted(clients), sorted(m.Targets)
	m.Compact = len(m.Targets) > 8
	for _, client := range clients {
		m.Rows = append(m.Rows, heatRow{client, make([]heatCell, len(m.Targets))})
	}
	for _, p := range r.Pairs {
		row, _ := slices.BinarySearchFunc(clients, p.From, wire.NID.Compare)
		column, _ := slices.BinarySearchFunc(m.Targets, p.To, wire.NID.Compare)
		cell := heatCell{Text: speed(p.BytesPerSecond, p.MessagesPerSecond), Title: fmt.Sprintf("%s to %s: %s", p.From, p.To, p.outcome()), Shade: 1}
		switch {
		case p.Error != "":
			cell.Text = "failed"
		case best > 0:
			cell.Shade = min(max(int(10*p.MessagesPerSecond/best)-3, 1), 6)
		}
		if p.Estimated {
			cell.Text = "~" + cell.Text
		}
		m.Rows[row].Cells[column] = cell
	}
	return m
}
