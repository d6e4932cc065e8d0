package report

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/wire"
)

// DefaultLeast is the share of its old bandwidth below which a rail has got worse. One test
// is a second long, so a smaller change may be noise.
const DefaultLeast = 0.8

// Comparison is what changed from one survey to another.
type Comparison struct {
	Worse []Change `json:"worse"`
	// Mended has the findings that are gone, of rails that have passed.
	Mended []Change `json:"mended"`
	// Partial says that the new survey was interrupted.
	Partial bool `json:"partial"`
}

// Change is one thing that changed.
type Change struct {
	// Code is that of a finding, or "slower", "missing" or "untested".
	Code      string   `json:"code"`
	NID       wire.NID `json:"nid"`
	Direction string   `json:"direction"`
	// Ratio is the new bandwidth over the old, for "slower".
	Ratio float64 `json:"ratio,omitempty"`
	Text  string  `json:"text"`
}

func (f Finding) change() Change {
	return Change{Code: f.Code, NID: f.NID, Direction: f.Direction, Text: fmt.Sprintf("%s: %s: %s", f.Subject(), f.Title(), f.Cause)}
}

// covers reports whether an earlier finding already said what this one does.
func (f Finding) covers(later Finding) bool {
	sameRails := f.NID == later.NID && (f.NID.IsValid() || f.Name == later.Name && (later.NIDs == nil ||
		slices.ContainsFunc(later.NIDs, func(nid wire.NID) bool { return slices.Contains(f.NIDs, nid) })))
	return f.Code == later.Code && sameRails && (f.Direction == later.Direction || f.Direction == "both")
}

// A part is a rail or, with the network that it leads to, a gateway.
type part struct {
	nid wire.NID
	to  wire.Net
}

func (r *Report) parts() (order []part, rails map[part]Rail) {
	rails = make(map[part]Rail)
	for _, rail := range r.Rails {
		order, rails[part{nid: rail.NID}] = append(order, part{nid: rail.NID}), rail
	}
	for _, g := range r.Gateways {
		p := part{g.NID, g.Net}
		order, rails[p] = append(order, p), Rail{NID: g.NID, Node: g.NID, Status: g.Status, In: g.Figures}
	}
	return order, rails
}

// Compare names the new findings, and the rails and gateways that are missing, untested, or
// below the share least of their old bandwidth.
func Compare(before, after *Report, least float64) Comparison {
	c := Comparison{Worse: []Change{}, Mended: []Change{}, Partial: after.Partial}
	told := make(map[wire.NID]bool)
	for _, f := range after.Findings {
		if !slices.ContainsFunc(before.Findings, func(old Finding) bool { return old.covers(f) }) {
			c.Worse, told[f.NID] = append(c.Worse, f.change()), true
		}
	}
	order, olds := before.parts()
	_, news := after.parts()
	at := after.findingsAt()
	for _, p := range order {
		old, name := olds[p], Finding{NID: p.nid, Name: olds[p].Name, Device: olds[p].Device}.Subject()
		now, present := news[p]
		if f := at(old.NID, old.Node); told[p.nid] || f != nil && f.ofNode() || !p.nid.IsValid() {
			continue
		}
		if !present || now.Status == StatusUntested && old.Status != StatusUntested {
			code := cmp.Or(now.Status, "missing")
			c.Worse = append(c.Worse, Change{Code: code, NID: p.nid, Direction: "both", Text: fmt.Sprintf("%s: %s in the new survey", name, code)})
			continue
		}
		for i, rates := range [][2]float64{{old.In.Rate, now.In.Rate}, {old.Out.Rate, now.Out.Rate}} {
			if way := [...]string{"in", "out"}[i]; rates[1] > 0 && rates[1] < least*rates[0] {
				text := fmt.Sprintf("%s: slower, %sbound: from %s to %s (%+.0f%%)", name, way, rate(rates[0]), rate(rates[1]), 100*(rates[1]/rates[0]-1))
				c.Worse = append(c.Worse, Change{"slower", p.nid, way, rates[1] / rates[0], text})
			}
		}
	}
	passed := make(map[wire.NID]bool)
	for p, rail := range news {
		passed[p.nid] = rail.Status == StatusOK
	}
	for _, f := range before.Findings {
		if passed[f.NID] || f.NIDs != nil && !slices.ContainsFunc(f.NIDs, func(nid wire.NID) bool { return !passed[nid] }) {
			c.Mended = append(c.Mended, f.change())
		}
	}
	return c
}

// WriteText writes a comparison for a person to read.
func (c Comparison) WriteText(w io.Writer) error {
	text := ""
	for _, change := range c.Worse {
		text += "worse   " + escape.Line(change.Text) + "\n"
	}
	for _, change := range c.Mended {
		text += "mended  " + escape.Line(change.Text) + "\n"
	}
	if c.Partial {
		text += "The new survey is partial.\n"
	}
	_, err := fmt.Fprintf(w, "%s%d worse, %d mended\n", text, len(c.Worse), len(c.Mended))
	return err
}
