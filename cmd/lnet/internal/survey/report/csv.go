package report

import (
	"encoding/csv"
	"io"
	"slices"
	"strconv"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/wire"
)

// WriteCSV writes a row for each rail and each gateway, with its finding.
func (r *Report) WriteCSV(w io.Writer) error {
	rows := [][]string{{
		"nid", "node", "name", "device", "gateway_to", "status", "direction", "likely", "link_bytes_per_second", "latency_us",
		"in_bytes_per_second", "in_packets", "in_retransmits", "out_bytes_per_second", "out_packets", "out_retransmits", "verbs", "cause", "cure",
	}}
	number := func(v float64) string {
		if v == 0 {
			return ""
		}
		return strconv.FormatFloat(v, 'f', -1, 64)
	}
	figures := func(f Figures) []string {
		if f.Packets == 0 {
			return []string{number(f.Rate), "", ""}
		}
		return []string{number(f.Rate), strconv.FormatInt(f.Packets, 10), strconv.FormatInt(f.Lost, 10)}
	}
	nid := func(n wire.NID) string {
		text, _ := n.MarshalText() // it never fails
		return string(text)
	}
	at := r.findingsAt()
	add := func(rail Rail, gatewayTo string) {
		f, likely := at(rail.NID, rail.Node), ""
		if f == nil {
			f = new(Finding)
		} else {
			likely = strconv.FormatBool(f.Likely)
		}
		rows = append(rows, slices.Concat([]string{
			nid(rail.NID), nid(rail.Node), escape.Cell(rail.Name), escape.Cell(rail.Device), gatewayTo, rail.Status, f.Direction, likely,
			number(rail.Speed), number(rail.Latency),
		}, figures(rail.In), figures(rail.Out), []string{escape.Cell(rail.Verbs), escape.Cell(f.Cause), escape.Cell(f.Cure)}))
	}
	for _, rail := range r.Rails {
		add(rail, "")
	}
	for _, g := range r.Gateways {
		add(Rail{NID: g.NID, Node: g.NID, Status: g.Status, In: g.Figures, Latency: g.Latency}, g.Net.String())
	}
	return csv.NewWriter(w).WriteAll(rows)
}
