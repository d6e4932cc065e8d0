package bench

import (
	"encoding/csv"
	"io"
	"slices"
	"strconv"

	"github.com/lnetgo/lnetgo/internal/escape"
)

// WriteCSV writes a row for each result, under the names that the JSON has. A result with
// several pairs is followed by a row for each, which alone have from and to.
func (r *Report) WriteCSV(w io.Writer) error {
	rows := [][]string{{
		"op", "direction", "size", "depth", "protocol", "workers", "seconds", "messages", "errors", "resends",
		"bytes_per_second", "messages_per_second", "p50_us", "p99_us", "p999_us", "max_us",
		"cpu_seconds_per_gib", "slowest_node", "slowest_rail", "partial", "error", "host", "from", "to", "verbs",
	}}
	number := func(v float64) string { return strconv.FormatFloat(v, 'f', -1, 64) }
	for _, result := range r.Results {
		latency := make([]string, 4)
		if l := result.Latency; l != nil {
			latency = []string{number(l.P50), number(l.P99), number(l.P999), number(l.Max)}
		}
		node, _ := result.SlowestNode.MarshalText() // it never fails
		rail, _ := result.SlowestRail.MarshalText()
		rows = append(rows, slices.Concat([]string{
			escape.Cell(string(result.Op)), escape.Cell(result.Direction), strconv.Itoa(result.Size), strconv.Itoa(result.Depth),
			escape.Cell(result.Protocol), strconv.Itoa(result.Workers), number(result.Seconds), strconv.FormatInt(result.Messages, 10),
			strconv.FormatInt(result.Errors, 10), strconv.FormatInt(result.Resends, 10),
			number(result.BytesPerSecond), number(result.MessagesPerSecond),
		}, latency, []string{
			number(result.CPUSecondsPerGiB), string(node), string(rail),
			strconv.FormatBool(result.Partial), escape.Cell(result.Error), escape.Cell(r.Environment.Host), "", "", escape.Cell(result.Verbs),
		}))
		total := rows[len(rows)-1]
		for _, p := range result.Pairs {
			if len(result.Pairs) > 1 {
				rows = append(rows, pairRow(rows[0], total, map[string]string{
					"bytes_per_second": number(p.BytesPerSecond), "messages_per_second": number(p.MessagesPerSecond),
					"partial": strconv.FormatBool(p.Error != ""), "error": escape.Cell(p.Error), "from": p.From.String(), "to": p.To.String(),
				}))
			}
		}
	}
	return csv.NewWriter(w).WriteAll(rows)
}

// pairRow takes from a result's row the columns that say what was measured.
func pairRow(heading, total []string, own map[string]string) []string {
	row := make([]string, len(heading))
	for i, name := range heading {
		if row[i] = own[name]; i <= slices.Index(heading, "seconds") || name == "host" || name == "verbs" {
			row[i] = total[i]
		}
	}
	return row
}
