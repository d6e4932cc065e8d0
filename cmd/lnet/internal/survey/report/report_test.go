package report

import (
	"bytes"
	"flag"
	"io"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

var pagePath = flag.String("page", "", "where TestPageOfThousandNodes writes its page, to be looked at")

// cluster returns the report of healthy nodes with two rails each.
func cluster(nodes int) *Report {
	r, random := New(), rand.New(rand.NewPCG(1, 1))
	figures := func() Figures {
		share := 1 + 0.05*random.NormFloat64()
		return Figures{Tests: 2, Rate: 1e10 * share, Share: share, Packets: 2400}
	}
	for node := range nodes {
		nid := func(net int) wire.NID {
			return wire.NIDFromAddr(wire.MakeNet(wire.O2IB, uint16(net)), netip.AddrFrom4([4]byte{10, byte(net), byte(node / 250), byte(1 + node%250)}))
		}
		for net := range 2 {
			r.Rails = append(r.Rails, Rail{NID: nid(net), Node: nid(0), Speed: 12.5e9, In: figures(), Out: figures(), Latency: 4, Passed: true})
		}
	}
	r.Finish(time.Minute)
	return r
}

func written(t *testing.T, write func(io.Writer) error) string {
	t.Helper()
	var b bytes.Buffer
	if err := write(&b); err != nil {
		t.Fatal(err)
	}
	return b.String()
}

func TestTextFromPeersStaysText(t *testing.T) {
	const hostile = "=1+1\x1b[2J\n<script>\t"
	r := cluster(2)
	r.Rails[0].Name, r.Rails[0].Device, r.Rails[1].Verbs = hostile, hostile, hostile
	r.Findings = []Finding{{Code: "slow", NID: r.Rails[0].NID, Name: hostile, Device: hostile, Cause: hostile, Evidence: hostile}}
	r.Note(hostile, hostile)
	r.Finish(0)
	for name, c := range map[string]struct{ text, never string }{
		"text":    {written(t, r.WriteText), "\n<script>"},
		"compare": {written(t, Compare(cluster(2), r, DefaultLeast).WriteText), "\n<script>"},
		"CSV":     {written(t, r.WriteCSV), ",=1"},
		"HTML":    {written(t, r.WriteHTML), "<script"},
	} {
		if strings.Contains(c.text, c.never) || strings.Contains(c.text, "\x1b") || !strings.Contains(c.text, `\x1b[2J`) {
			t.Errorf("%s:\n%s", name, c.text)
		}
	}
}

func TestCompareNamesWhatGotWorse(t *testing.T) {
	before, after := cluster(6), cluster(6)
	rails := slices.Clone(before.Rails)
	before.Findings = []Finding{{Code: "mtu", NID: rails[0].NID, Direction: "both"}, {Code: "lossy", NID: rails[1].NID, Direction: "in"}}
	after.Findings = []Finding{before.Findings[1], {Code: "node-down", NID: rails[2].NID, Direction: "both"}}
	after.Rails[5].Out.Rate *= 0.7
	after.Rails[6].Passed = false
	after.Rails = slices.Delete(slices.Delete(after.Rails, 9, 10), 3, 4)
	before.Finish(0)
	after.Finish(0)
	saved, err := Parse([]byte(written(t, after.WriteJSON)))
	if err != nil {
		t.Fatal(err)
	}
	c := Compare(before, saved, DefaultLeast)
	var got []string
	for _, change := range slices.Concat(c.Worse, c.Mended) {
		got = append(got, change.Code+" "+change.NID.String()+" "+change.Direction)
	}
	want := []string{
		"node-down 10.0.0.2@o2ib both", "slower 10.1.0.3@o2ib1 out", "untested 10.0.0.4@o2ib both", "missing 10.1.0.5@o2ib1 both", "mtu 10.0.0.1@o2ib both",
	}
	if !slices.Equal(got, want) || len(c.Mended) != 1 {
		t.Errorf("got %q", got)
	}
	if c := Compare(saved, saved, 0.99); len(c.Worse)+len(c.Mended) != 0 {
		t.Errorf("against itself: %+v", c)
	}
}

func TestPageOfThousandNodes(t *testing.T) {
	r := cluster(1000)
	for i, code := range slices.Repeat([]string{"slow", "rail-down", "lossy", "mtu"}, 4) {
		r.Findings = append(r.Findings, Finding{Code: code, NID: r.Rails[37+113*i].NID, Direction: []string{"both", "both", "in"}[i%3], Cause: "cause", Cure: "cure"})
	}
	group := Finding{Code: "between-groups", Direction: "both"}
	for node := range 32 {
		group.NIDs = append(group.NIDs, r.Rails[2*(600+node)].NID)
	}
	r.Findings = append(r.Findings, group)
	r.Rails = append(r.Rails, Rail{Name: "never-joined"})
	r.Findings = append(r.Findings, Finding{Code: "node-down", Name: "never-joined", Direction: "both"})
	r.Finish(time.Minute)
	page := written(t, r.WriteHTML)
	if cells, linked := strings.Count(page, `<a class=`), strings.Count(page, `href="#f`); cells != 2001 || linked != 16+32+1 || len(page) > 1<<20 {
		t.Errorf("%d cells, %d of them linked to findings, in %d bytes", cells, linked, len(page))
	}
	if !strings.Contains(page, `<div class="band"><span>10.0.0.1</span>`) || !strings.Contains(page, "<span>10.0.0.61</span>") {
		t.Error("the rows are not named by their first nodes")
	}
	if *pagePath != "" {
		if err := os.WriteFile(*pagePath, []byte(page), 0o666); err != nil {
			t.Error(err)
		}
	}
}
