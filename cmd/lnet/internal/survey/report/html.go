package report

import (
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/wire"
)

//go:embed report.html
var pageTemplate string

type page struct {
	*Report
	CommandLine string
	Summary     [][]string
	// The map wraps the nodes into bands. A band has a line for each kind of rail.
	Bands          []band
	Columns        int
	LineNames      []string
	Dense, Crowded bool
	Rows           []row
}

type band struct {
	First string
	Lines [][]cell
}

// A cell is a rail. Its upper half is inbound, and its lower half outbound.
type cell struct {
	In, Out string // classes
	Finding int    // from 1
	Title   string
}

type row struct {
	Rail
	Cells []string
}

// A line is the nth rail that a node has on a network.
type line struct {
	net wire.Net
	nth int
}

// WriteHTML writes one page that needs no script and fetches nothing.
func (r *Report) WriteHTML(w io.Writer) error {
	t, err := template.New("survey").Funcs(template.FuncMap{"next": func(i int) int { return i + 1 }, "line": escape.Line}).Parse(pageTemplate)
	if err != nil {
		return err
	}
	p := page{Report: r, CommandLine: strings.Join(r.Environment.Command, " "), Summary: r.summary(), Crowded: len(r.Findings) > 8}
	p.drawMap()
	for _, rail := range r.Rails {
		p.Rows = append(p.Rows, row{rail, []string{rate(rail.In.Rate), rate(rail.Out.Rate), rail.In.loss(), rail.Out.loss(), latency(rail.Latency)}})
	}
	return t.Execute(w, p)
}

func (p *page) drawMap() {
	var nodes []map[line]Rail
	var firsts []Rail
	seen, bearers := make(map[line]bool), make(map[string]int)
	for i, rail := range p.Rails {
		if i == 0 || rail.Node != p.Rails[i-1].Node || !rail.Node.IsValid() {
			nodes, firsts = append(nodes, make(map[line]Rail)), append(firsts, rail)
			bearers[rail.Name]++
		}
		node, l := nodes[len(nodes)-1], line{net: cmp.Or(rail.NID, p.Rails[0].NID).Net()}
		for node[l].Status != "" {
			l.nth++
		}
		node[l], seen[l] = rail, true
	}
	lines := slices.SortedFunc(maps.Keys(seen), func(a, b line) int { return cmp.Or(cmp.Compare(a.net, b.net), a.nth-b.nth) })
	for _, l := range lines {
		p.LineNames = append(p.LineNames, l.net.String())
	}
	// About as wide as it is high, in a round number of columns.
	p.Columns = 4 * int(math.Ceil(math.Sqrt(float64(len(nodes)*(len(lines)+1)))/4))
	if p.Columns = max(p.Columns, 12); p.Columns > 24 {
		p.Dense, p.Columns = true, (p.Columns+9)/10*10
	}
	numbers := make(map[*Finding]int)
	for i := range p.Findings {
		numbers[&p.Findings[i]] = i + 1
	}
	at := p.findingsAt()
	for first := 0; first < len(nodes); first += p.Columns {
		b := band{First: firsts[first].Name, Lines: make([][]cell, len(lines))}
		if node := firsts[first].Node; node.IsValid() && (b.First == "" || bearers[b.First] > 1) {
			b.First = node.Addr().String()
		}
		for i, l := range lines {
			for _, node := range nodes[first:min(first+p.Columns, len(nodes))] {
				var c cell
				if rail, has := node[l]; has {
					f := at(rail.NID, rail.Node)
					c = cell{shade(f, "in", rail.In), shade(f, "out", rail.Out), numbers[f], rail.title()}
				}
				b.Lines[i] = append(b.Lines[i], c)
			}
		}
		p.Bands = append(p.Bands, b)
	}
}

// shade returns the class of one direction of a rail.
func shade(f *Finding, direction string, figures Figures) string {
	hit := f != nil && (f.Direction == direction || f.Direction == "both")
	switch {
	case hit && f.Code == "host-busy":
		return "none"
	case hit && (!f.NID.IsValid() && !f.ofNode()):
		return "between"
	case hit && (f.Code == "node-down" || f.Code == "rail-down"):
		return "down"
	case hit && !f.ofNode():
		return "bad"
	case figures.Tests == 0:
		return "none"
	case figures.Share > 0 && figures.Share < 0.85:
		return "fair"
	}
	return "good"
}

func (r Rail) title() string {
	return fmt.Sprintf("%s: %s; in %s, out %s", Finding{NID: r.NID, Name: r.Name, Device: r.Device}.Subject(), r.Status, rate(r.In.Rate), rate(r.Out.Rate))
}
