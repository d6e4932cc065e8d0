// Package report holds the result of a survey, and writes it as text, JSON, CSV and HTML.
package report

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/internal/blame"
	"github.com/lnetgo/lnetgo/wire"
)

// Version is that of the JSON. Keys are only ever added within a version.
const Version = 1

// Report is the result of one survey.
type Report struct {
	Version int `json:"survey_version"`
	// OK says that the survey ran to its end and has no finding.
	OK       bool      `json:"ok"`
	Partial  bool      `json:"partial"`
	Findings []Finding `json:"findings"`
	// Notes say what was not measured or not judged.
	Notes    []Note    `json:"notes"`
	Rails    []Rail    `json:"rails"`
	Gateways []Gateway `json:"gateways"`
	Tests    []Test    `json:"tests"`

	Load        bool              `json:"load"`
	Expect      float64           `json:"expect_bytes_per_second,omitempty"`
	Rounds      int               `json:"rounds"`
	Seconds     float64           `json:"seconds"`
	Environment bench.Environment `json:"environment"`
}

// Finding is one fault.
type Finding struct {
	Code string `json:"code"`
	// NID is the rail at fault. It is zero for a fault that lies between NIDs.
	NID    wire.NID   `json:"nid"`
	NIDs   []wire.NID `json:"nids,omitempty"`
	Name   string     `json:"name,omitempty"`
	Device string     `json:"device,omitempty"`
	// Direction is in, out or both, as that node sees it.
	Direction string `json:"direction"`
	// Likely says that the evidence falls short of proof.
	Likely   bool   `json:"likely"`
	Cause    string `json:"cause"`
	Evidence string `json:"evidence,omitempty"`
	Cure     string `json:"cure"`
}

// Note is a remark on the survey, or on some of its rails or nodes.
type Note struct {
	Text     string   `json:"text"`
	Subjects []string `json:"subjects,omitempty"`
}

// Rail is one interface of a node.
type Rail struct {
	NID wire.NID `json:"nid"`
	// Node is the NID by which its node was named.
	Node   wire.NID `json:"node"`
	Name   string   `json:"name,omitempty"`
	Device string   `json:"device,omitempty"`
	Kernel bool     `json:"kernel,omitempty"`
	Verbs  string   `json:"verbs,omitempty"`
	Speed  float64  `json:"link_bytes_per_second,omitempty"`
	// Status is the code of its finding, or else "ok" or "untested".
	Status  string  `json:"status"`
	In      Figures `json:"in"`
	Out     Figures `json:"out"`
	Latency float64 `json:"latency_us,omitempty"`
	// Passed says that it was good in both directions.
	Passed bool `json:"-"`
}

// The statuses of a rail or gateway that has no finding.
const (
	StatusOK       = "ok"
	StatusUntested = "untested"
)

// Gateway is one NID of a router, with one network that it leads to.
type Gateway struct {
	NID    wire.NID `json:"nid"`
	Net    wire.Net `json:"net"`
	Status string   `json:"status"`
	Figures
	Latency float64 `json:"latency_us,omitempty"`
}

// Figures are typical of the tests in one direction. One that was not measured is zero.
type Figures struct {
	Tests int     `json:"tests"`
	Rate  float64 `json:"bytes_per_second,omitempty"`
	// Share is Rate over the usual rate of such rails.
	Share   float64 `json:"share_of_usual,omitempty"`
	Packets int64   `json:"packets,omitempty"`
	Lost    int64   `json:"retransmits,omitempty"`
}

// Test is what one test measured, with data going one way between two rails.
type Test struct {
	Round   int      `json:"round"`
	From    wire.NID `json:"from"`
	To      wire.NID `json:"to"`
	Gateway wire.NID `json:"gateway,omitzero"`
	// Result is good, latency, slow, lossy, mtu, down or unknown.
	Result  string  `json:"result"`
	Rate    float64 `json:"bytes_per_second,omitempty"`
	Latency float64 `json:"latency_us,omitempty"`
	Packets int64   `json:"packets,omitempty"`
	Lost    int64   `json:"retransmits,omitempty"`
	Error   string  `json:"error,omitempty"`
	blame.Stalls
}

// New returns an empty report of a survey from this host.
func New() *Report {
	return &Report{
		Version: Version, Environment: bench.NewReport().Environment,
		Findings: []Finding{}, Notes: []Note{}, Rails: []Rail{}, Gateways: []Gateway{}, Tests: []Test{},
	}
}

// Note adds a subject, unless that is empty, to the note with that text.
func (r *Report) Note(subject, text string) {
	i := slices.IndexFunc(r.Notes, func(n Note) bool { return n.Text == text })
	if i < 0 {
		i, r.Notes = len(r.Notes), append(r.Notes, Note{Text: text})
	}
	if subject != "" {
		r.Notes[i].Subjects = append(r.Notes[i].Subjects, subject)
	}
}

// order lists the codes, the most serious first. Any others follow.
var order = []string{"node-down", "rail-down", "gateway-down", "between-groups", "mtu", "lossy", "slow"}

func (f *Finding) rank() (rank int) {
	if rank = slices.Index(order, f.Code); rank < 0 {
		rank = len(order)
	}
	if f.Likely {
		rank += len(order) + 1
	}
	return rank
}

// ofNode reports whether the finding is of a whole node.
func (f *Finding) ofNode() bool {
	return f.Code == "node-down" || f.Code == "not-a-member" || f.Code == "busy"
}

// Finish puts the report in order, and gives each rail and gateway its status.
func (r *Report) Finish(took time.Duration) {
	r.Seconds, r.OK = took.Seconds(), len(r.Findings) == 0 && !r.Partial
	slices.SortStableFunc(r.Findings, func(a, b Finding) int { return cmp.Or(a.rank()-b.rank(), a.NID.Compare(b.NID)) })
	slices.SortStableFunc(r.Rails, func(a, b Rail) int {
		if !a.Node.IsValid() || !b.Node.IsValid() { // tasks that never joined come last
			return b.Node.Compare(a.Node)
		}
		return a.Node.Compare(b.Node)
	})
	at := r.findingsAt()
	status := func(f *Finding, passed bool) string {
		switch {
		case f != nil:
			return f.Code
		case passed:
			return StatusOK
		}
		return StatusUntested
	}
	for i, rail := range r.Rails {
		r.Rails[i].Status = status(at(rail.NID, rail.Node), rail.Passed)
	}
	for i, g := range r.Gateways {
		r.Gateways[i].Status = status(at(g.NID, g.NID), g.Tests > 0)
	}
}

// findingsAt returns a look-up of the finding, or nil, for a rail of a node. One that blames
// the rail comes before one that only involves it.
func (r *Report) findingsAt() func(rail, node wire.NID) *Finding {
	blamed, involved := make(map[wire.NID]*Finding), make(map[wire.NID]*Finding)
	for i := range slices.Backward(r.Findings) {
		f := &r.Findings[i]
		if f.NID.IsValid() || f.ofNode() { // all tasks that never joined have the zero NID
			blamed[f.NID] = f
		}
		for _, nid := range f.NIDs {
			involved[nid] = f
		}
	}
	return func(rail, node wire.NID) *Finding {
		if f := blamed[node]; f != nil && f.ofNode() {
			return f
		}
		return cmp.Or(blamed[rail], involved[rail])
	}
}

// WriteJSON writes the report in the form that Parse reads.
func (r *Report) WriteJSON(w io.Writer) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	return e.Encode(r)
}

// Parse reads a saved survey. It returns nil, and no error, for any other text.
func Parse(text []byte) (*Report, error) {
	var r Report
	err := json.Unmarshal(text, &r)
	switch {
	case r.Version == 0:
		return nil, nil
	case r.Version > Version:
		return nil, fmt.Errorf("the survey has version %d, and this build reads up to %d; use a newer lnet", r.Version, Version)
	case err != nil:
		return nil, fmt.Errorf("not the JSON of lnet survey --json: %w", err)
	}
	return &r, nil
}
