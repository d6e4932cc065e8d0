package chart

import (
	"fmt"
	"math"
	"testing"
)

func TestLayout(t *testing.T) {
	label := func(v float64) string { return fmt.Sprint(math.Round(v)) }
	x, y := Axis{Base: 2, Label: label}, Axis{Unit: 1024, Label: label}
	c := New("", x, y, []Series{{X: []float64{0, 4, 64}, Y: []float64{1, 0, 7 << 10}}, {X: []float64{8}, Y: []float64{math.NaN()}}})
	if len(c.Lines) != 1 || c.Lines[0].Points != "96,272 690,14" {
		t.Errorf("lines: %+v", c.Lines)
	}
	if len(c.XTicks) != 5 || c.XTicks[2] != (Tick{393, "16"}) || len(c.YTicks) != 8 || c.YTicks[1].Label != "1024" {
		t.Errorf("ticks: %v and %v", c.XTicks, c.YTicks)
	}
	if New("", x, y, nil) != nil {
		t.Error("a chart of nothing")
	}
}
