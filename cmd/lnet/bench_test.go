package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/bench"
)

func readResults(t testing.TB, text string) []bench.Result {
	t.Helper()
	report, err := bench.ReadReport(strings.NewReader(text))
	if err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return report.Results
}

const quickBench = "bench -q --count 20 --warmup 0 --timeout 1m "

func TestBenchOnItsOwnPeer(t *testing.T) {
	dir := t.TempDir()
	page, saved := filepath.Join(dir, "report.html"), filepath.Join(dir, "saved.json")
	text := offlineCase{args: quickBench + "--op put,get --size 0,1K-4K --verify --json --html " + page}.check(t)
	var sizes []int
	for _, r := range readResults(t, text) {
		if sizes = append(sizes, r.Size); r.Messages != 20 || r.Depth != 8 || r.Latency.P50 <= 0 || r.Partial {
			t.Errorf("got %+v", r)
		}
	}
	if want := slices.Repeat([]int{0, 1024, 2048, 4096}, 2); !slices.Equal(sizes, want) {
		t.Errorf("sizes %v, want %v", sizes, want)
	}
	if html, err := os.ReadFile(page); err != nil || !strings.Contains(string(html), "Bandwidth against size") {
		t.Errorf("the page: %v", err)
	}
	if err := os.WriteFile(saved, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	compare := "bench compare " + saved + " " + saved
	for _, c := range []offlineCase{
		{args: quickBench + "--op ping", stdout: "no data"},
		{args: quickBench + "--size 64 --selftest --duplex -P 2", stdout: "get/read   target to client"},
		{args: quickBench + "--size 64 --csv --fail-below 0.001msg/s", stdout: "\nput,client to target,64,8,lnet,1,"},
		{args: quickBench + "--op ping,put --size 4K --fail-below 1", stdout: "no data"},
		{args: quickBench + "--size 64 --fail-below 900G", status: exitFailure, stdout: "BANDWIDTH", stderr: "is below 900 GiB/s"},
		{args: compare + " --fail-below 100%", stdout: "+0.0%"},
		{args: compare + " --fail-below 101%", status: exitFailure, stderr: "8 of 8 measurements"},
		{args: "bench compare " + saved + " " + page, status: exitUsage, stderr: "not the JSON of lnet bench"},
	} {
		c.check(t)
	}
}

func TestBenchRefusesWhatCannotWork(t *testing.T) {
	for args, cause := range map[string]string{
		"--size 2M":                            "over the LNet MTU",
		"--size 4K-1K":                         "runs backwards",
		"--depth 0":                            "from 1 to",
		"--time 0":                             "above zero",
		"--time 1us":                           "too short",
		"--depth 32768":                        "over 16 GiB",
		"--op ping --size 4K":                  "no size",
		"--op ping --fail-below 1G":            "in messages",
		"--json --csv":                         "--json and --csv cannot go together",
		"--from 127.0.0.2@tcp":                 "--from and --to need each other",
		"--selftest --size 8 --depth 600 -P 2": "at most 1024",
		"--op write":                           "use put",
		"--op ping --verify":                   "no data",
		"--selftest --size 64,100":             "multiple of 8",
		"--distribute 2:1":                     "needs --from",
		"--html /no/such/directory/page":       "cannot write",
		"--nid 127.0.0.2@tcp":                  "give the NID",
		"--from 127.0.0.2@tcp --to 127.0.0.3@tcp --depth 2000":     "1024",
		"--from 127.0.0.2@tcp --to 127.0.0.3@tcp --distribute 1:2": "cannot distribute",
	} {
		offlineCase{args: "bench " + args, status: exitUsage, stderr: cause}.check(t)
	}
}
