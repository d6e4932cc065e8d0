package bench

import (
	"bytes"
	"encoding/csv"
	"encoding/json"
	"io"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/wire"
)

// saved is a report as format version 1 wrote it. Every later build must read all of it.
const saved = "testdata/report-v1.json"

func readSaved(t testing.TB) (*Report, []byte) {
	text, err := os.ReadFile(saved)
	if err != nil {
		t.Fatal(err)
	}
	report, err := ReadReport(bytes.NewReader(text))
	if err != nil {
		t.Fatal(err)
	}
	return report, text
}

func written(t testing.TB, write func(io.Writer) error) string {
	var out strings.Builder
	if err := write(&out); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestSavedReportOpensWhole(t *testing.T) {
	report, text := readSaved(t)
	var before, after any
	if json.Unmarshal(text, &before) != nil || json.Unmarshal([]byte(written(t, report.WriteJSON)), &after) != nil || !reflect.DeepEqual(before, after) {
		t.Errorf("it was written back as %v", after)
	}
	r := report.Results[0]
	if h := r.Latency.histogram(); h == nil || h.TotalCount() != r.Messages || percentile(h, 99) != r.Latency.P99 {
		t.Error("the histogram does not give the saved figures")
	}
}

// This one has several pairs and rails, and names a slowest of each.
func TestSavedReportOfSeveralNodesOpensWhole(t *testing.T) {
	text, err := os.ReadFile("testdata/report-v1-rails.json")
	if err != nil {
		t.Fatal(err)
	}
	report, err := ReadReport(bytes.NewReader(text))
	if err != nil || written(t, report.WriteJSON) != string(text) {
		t.Errorf("it was read as %+v, %v", report, err)
	}
}

func TestOtherFilesAreRefusedWithTheCause(t *testing.T) {
	for text, want := range map[string]string{
		`{"format_version": 2, "results": 1}`: "use a newer lnet", `{"results": []}`: "no format_version", "OP SIZE": "not the JSON", "": "not the JSON",
	} {
		if _, err := ReadReport(strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestTextFromOthersStaysText(t *testing.T) {
	report, _ := readSaved(t)
	const hostile = "=cmd|'/c calc'!A0 <script>alert(1)</script>\x1b[2J\n\"x\","
	report.Environment.Host, report.Environment.Command = hostile, []string{hostile}
	r := &report.Results[0]
	r.Partial, r.Error, r.Op, r.Ports = true, hostile, hostile, []Port{{Name: hostile}}
	r.Pairs = append(r.Pairs, Pair{From: wire.MustParseNID("192.0.2.7@tcp"), To: wire.MustParseNID("192.0.2.8@tcp"), Error: hostile})

	page := written(t, report.WriteHTML)
	for _, want := range []string{"&lt;script&gt;", "Bandwidth against size", "Latency distribution", "Timeline", "Node by node"} {
		if !strings.Contains(page, want) {
			t.Errorf("the page lacks %q", want)
		}
	}
	for _, unwanted := range []string{"<script", "src=", "href=", "ZgotmplZ", "NaN"} {
		if strings.Contains(page, unwanted) {
			t.Errorf("the page has %q", unwanted)
		}
	}
	if table := written(t, report.WriteTable); strings.Contains(table, "\x1b") || !strings.Contains(table, "PARTIAL") {
		t.Errorf("table:\n%s", table)
	}
	rows, err := csv.NewReader(strings.NewReader(written(t, report.WriteCSV))).ReadAll()
	if err != nil || len(rows) != 1+len(report.Results)+len(r.Pairs) {
		t.Fatalf("%d rows, %v", len(rows), err)
	}
	if i := slices.IndexFunc(rows[1], func(cell string) bool { return strings.HasPrefix(cell, "=") }); i >= 0 {
		t.Errorf("%s is a formula", rows[0][i])
	}
}

func TestCompare(t *testing.T) {
	report := func(results ...Result) *Report { return &Report{Results: results} }
	at := func(size int, rate, noise float64) Result {
		return Result{Op: Put, Size: size, Depth: 1, MessagesPerSecond: rate, Noise: noise}
	}
	cut := at(6, 100, 0.01)
	cut.Partial = true
	changes := Compare(
		report(at(1, 100, 0.01), at(2, 100, 0.01), at(3, 100, 0.05), at(4, 100, 0), at(5, 100, 0.01), at(6, 100, 0.01)),
		report(at(2, 90, 0.01), at(1, 110, 0.01), at(3, 90, 0.05), at(4, 50, 0.01), cut, at(7, 1, 0)))
	var got []Verdict
	for _, c := range changes {
		got = append(got, c.Verdict)
	}
	if want := []Verdict{Faster, Slower, WithinNoise, NoiseUnknown, OnlyOld, CutShort, OnlyNew}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if text := written(t, func(w io.Writer) error { return WriteChanges(w, changes) }); !strings.Contains(text, "+10.0%") {
		t.Errorf("table:\n%s", text)
	}
}

func TestMergeAddsUpAndChainAverages(t *testing.T) {
	report, _ := readSaved(t)
	r := report.Results[0]
	sum, chain := Merge([]Result{r, r}), Chain([]Result{r, r})
	if sum.BytesPerSecond != 2*r.BytesPerSecond || sum.Seconds != r.Seconds || sum.Latency.histogram().TotalCount() != 2*r.Messages {
		t.Errorf("merged: %+v", sum)
	}
	if chain.BytesPerSecond != r.BytesPerSecond || chain.Seconds != 2*r.Seconds || len(chain.Timeline) != 2*len(r.Timeline) || chain.Rails[0].Share != 1 {
		t.Errorf("chained: %+v", chain)
	}
}

func TestOneClientInSoftwareShowsInTheSum(t *testing.T) {
	parts := []Result{{Verbs: "kernel"}, {}, {Verbs: "xdp"}, {Verbs: "kernel,udp"}}
	for _, r := range []Result{Merge(parts), Chain(parts)} {
		if r.Verbs != "kernel,udp,xdp" {
			t.Errorf("the verbs are %q", r.Verbs)
		}
	}
}

func FuzzReadReport(f *testing.F) {
	_, text := readSaved(f)
	f.Add(text)
	f.Add([]byte(`{"format_version":1,"results":[{"size":-1,"latency_us":{"histogram":"HISTFAAAAA=="},"pairs":[{},{}],"timeline":[{}]}]}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		report, err := ReadReport(bytes.NewReader(text))
		if err != nil {
			return
		}
		written(t, report.WriteTable)
		written(t, report.WriteCSV)
		written(t, func(w io.Writer) error { return WriteChanges(w, Compare(report, report)) })
		if page := written(t, report.WriteHTML); strings.Contains(page, "<script") {
			t.Error("the page has a script")
		}
	})
}

func TestALongSweepIsDrawnInParts(t *testing.T) {
	report, _ := readSaved(t)
	r := report.Results[0]
	report.Results = nil
	for _, r.Op = range []Op{Put, Get} {
		for r.Size = 4 << 10; r.Size <= wire.MTU; r.Size *= 2 {
			report.Results = append(report.Results, r)
		}
	}
	page := written(t, report.WriteHTML)
	if strings.Count(page, "<h2>Latency distribution: ") != 2 || strings.Count(page, "<h2>Timeline: ") != 2 {
		t.Error("18 lines share one chart, which has 16 styles")
	}
}
