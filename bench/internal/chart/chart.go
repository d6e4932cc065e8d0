// Package chart lays out line charts in the coordinates of an SVG view box. It
// writes no markup, so that a template can escape every label.
package chart

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// The plot's edges in a view box of 720 by 320.
const (
	left, right = 96.0, 690.0
	top, bottom = 14.0, 272.0

	maxTicks = 8
)

// Axis says how values lie along one edge.
type Axis struct {
	Title string
	// Base is that of a logarithmic axis, or zero for one that is linear from zero.
	Base float64
	// Unit, for a linear axis, is the factor between the prefixes of its labels.
	Unit  float64
	Label func(float64) string
}

// Series is a named line.
type Series struct {
	Name string
	X, Y []float64
}

// Chart is a laid-out chart.
type Chart struct {
	Title, XTitle, YTitle string
	XTicks, YTicks        []Tick
	Lines                 []Line
}

// Tick is a labelled position along an axis.
type Tick struct {
	At    float64
	Label string
}

// Line is a laid-out series.
type Line struct {
	Name   string
	Points string
	Marks  []Mark // only of a line with few points
}

// Mark is a point with its values in words.
type Mark struct {
	X, Y  float64
	Label string
}

// New lays the series out, leaving out points that their axes cannot show. It
// returns nil if none is left.
func New(title string, x, y Axis, all []Series) *Chart {
	var xs, ys []float64
	for _, s := range all {
		for i := range s.X {
			if x.shows(s.X[i]) && y.shows(s.Y[i]) {
				xs, ys = append(xs, s.X[i]), append(ys, s.Y[i])
			}
		}
	}
	if len(xs) == 0 {
		return nil
	}
	across, up := x.fit(xs, left, right), y.fit(ys, bottom, top)
	c := &Chart{Title: title, XTitle: x.Title, YTitle: y.Title, XTicks: across.ticks(), YTicks: up.ticks()}
	for _, s := range all {
		var points []string
		line := Line{Name: s.Name}
		for i := range s.X {
			if x.shows(s.X[i]) && y.shows(s.Y[i]) {
				m := Mark{across.place(s.X[i]), up.place(s.Y[i]), x.Label(s.X[i]) + ": " + y.Label(s.Y[i])}
				points, line.Marks = append(points, fmt.Sprintf("%g,%g", m.X, m.Y)), append(line.Marks, m)
			}
		}
		if line.Points = strings.Join(points, " "); len(points) > 24 {
			line.Marks = nil
		}
		if len(points) > 0 {
			c.Lines = append(c.Lines, line)
		}
	}
	return c
}

func (a Axis) shows(v float64) bool { return v < 1e30 && (v > 1e-9 || v == 0 && a.Base == 0) }

// A scale is an axis fitted to its values. Its bounds and step are exponents if
// the axis is logarithmic.
type scale struct {
	Axis
	low, high, step float64
	from, to        float64
}

func (a Axis) fit(values []float64, from, to float64) scale {
	s := scale{Axis: a, from: from, to: to}
	most := s.level(slices.Max(values))
	if a.Base > 0 {
		const slack = 1e-9 // the logarithm of an exact power may be a little off
		s.low, most = math.Floor(s.level(slices.Min(values))+slack), math.Ceil(most-slack)
		if most == s.low {
			s.low, most = s.low-1, most+1
		}
		s.step = math.Ceil((most - s.low) / maxTicks)
		s.high = s.low + math.Ceil((most-s.low)/s.step)*s.step
		return s
	}
	most = max(most, 1)
	unit := math.Pow(a.Unit, math.Floor(math.Log(most)/math.Log(a.Unit)))
	s.step = unit * math.Pow(10, math.Floor(math.Log10(most/unit/maxTicks)))
	for i := 0; most/s.step > maxTicks; i++ {
		s.step *= [...]float64{2, 2.5, 2}[i%3]
	}
	s.high = math.Ceil(most/s.step) * s.step
	return s
}

func (s scale) level(v float64) float64 {
	if s.Base > 0 {
		return math.Log(v) / math.Log(s.Base)
	}
	return v
}

func (s scale) place(v float64) float64 {
	return math.Round(10*(s.from+(s.to-s.from)*(s.level(v)-s.low)/(s.high-s.low))) / 10
}

func (s scale) ticks() (ticks []Tick) {
	for i := 0.0; s.low+i*s.step < s.high+s.step/2; i++ {
		v := s.low + i*s.step
		if s.Base > 0 {
			v = math.Pow(s.Base, v)
		}
		ticks = append(ticks, Tick{s.place(v), s.Label(v)})
	}
	return ticks
}
