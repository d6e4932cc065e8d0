package devices

import (
	"cmp"
	"context"
	"net/netip"
	"runtime"
	"time"

	"github.com/lnetgo/lnetgo/rdma"
)

// A CheckReport is the result of one port's self-check, with what a bug report needs.
type CheckReport struct {
	Device   string     `json:"device"`
	Port     int        `json:"port"`
	Address  netip.Addr `json:"address"`
	OK       bool       `json:"ok"`
	Steps    []Step     `json:"steps"`
	Verbs    string     `json:"verbs"`
	Driver   string     `json:"driver"`
	Firmware string     `json:"firmware"`
	Board    string     `json:"board"`
	Link     string     `json:"link_layer"`
	Kernel   string     `json:"kernel"`
	Version  string     `json:"version"`
	Memlock  *uint64    `json:"memlock_bytes"`
}

// A Step is one part of a self-check.
type Step struct {
	Name    string        `json:"name"`
	Seconds float64       `json:"seconds"`
	Took    time.Duration `json:"-"`
	Error   string        `json:"error,omitempty"`
}

// Check tests the named device, or with "" every usable one. The error is the first
// failure or, if there are no reports, why there was nothing to test.
func Check(ctx context.Context, verbs rdma.Verbs, device, version string) (reports []CheckReport, err error) {
	results, err := verbs.Check(ctx, device)
	for _, r := range results {
		reports, err = append(reports, describeCheck(r, version)), cmp.Or(err, r.Err())
	}
	return reports, err
}

func describeCheck(r rdma.CheckResult, version string) CheckReport {
	report := CheckReport{
		Device: r.Device.Name, Port: r.Port, Address: r.Addr, OK: r.Err() == nil,
		Verbs: r.Verbs.String(), Driver: r.Device.Driver, Firmware: r.Device.Firmware, Board: r.Device.Board, Kernel: r.Kernel,
		Version: version + " " + runtime.Version(), Memlock: memlockLimit(),
	}
	for _, p := range r.Device.Ports {
		if p.Number == r.Port {
			report.Link = p.LinkLayer
		}
	}
	for _, s := range r.Steps {
		step := Step{Name: s.Name, Seconds: s.Took.Seconds(), Took: s.Took}
		if s.Err != nil {
			step.Error = s.Err.Error()
		}
		report.Steps = append(report.Steps, step)
	}
	return report
}
