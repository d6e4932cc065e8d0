package bench

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// FormatVersion is that of the JSON that WriteJSON writes. Keys are only ever
// added within a version, and ReadReport reads every version up to this one.
const FormatVersion = 1

// Report is the results of one invocation.
type Report struct {
	FormatVersion int         `json:"format_version"`
	Environment   Environment `json:"environment"`
	Results       []Result    `json:"results"`
}

// Environment records where a report was measured.
type Environment struct {
	Time     time.Time `json:"time"`
	Host     string    `json:"host"`
	OS       string    `json:"os"`
	Arch     string    `json:"arch"`
	Kernel   string    `json:"kernel"`
	CPUModel string    `json:"cpu_model,omitempty"`
	CPUs     int       `json:"cpus"` // that the process may use at once
	Go       string    `json:"go"`
	// Version and Command are the caller's to fill in.
	Version string   `json:"version,omitempty"`
	Command []string `json:"command,omitempty"`
}

// NewReport returns a report of this host, with no results yet.
func NewReport() *Report {
	e := Environment{
		Time: time.Now().UTC().Truncate(time.Second), OS: runtime.GOOS, Arch: runtime.GOARCH,
		CPUs: runtime.GOMAXPROCS(0), Go: runtime.Version(),
	}
	var system unix.Utsname
	if unix.Uname(&system) == nil {
		e.Host, e.Kernel = unix.ByteSliceToString(system.Nodename[:]), unix.ByteSliceToString(system.Release[:])
	}
	cpus, _ := os.ReadFile("/proc/cpuinfo") // other systems leave the model out
	for line := range strings.Lines(string(cpus)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			e.CPUModel = strings.TrimSpace(value)
			break
		}
	}
	return &Report{FormatVersion: FormatVersion, Environment: e, Results: []Result{}}
}

// WriteJSON writes the report in the form that ReadReport reads.
func (r *Report) WriteJSON(w io.Writer) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	return e.Encode(r)
}

const maxReportSize = 256 << 20

// ReadReport reads a saved report.
func ReadReport(from io.Reader) (*Report, error) {
	text, err := io.ReadAll(io.LimitReader(from, maxReportSize+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxReportSize {
		return nil, fmt.Errorf("a report cannot be over %d MiB", maxReportSize>>20)
	}
	text = []byte(strings.TrimPrefix(string(text), "\ufeff"))
	var r Report
	err = json.Unmarshal(text, &r)
	switch {
	case r.FormatVersion > FormatVersion:
		return nil, fmt.Errorf("the report has format version %d, and this build reads up to %d; use a newer lnet", r.FormatVersion, FormatVersion)
	case err != nil:
		return nil, fmt.Errorf("not the JSON of lnet bench --json: %w", err)
	case r.FormatVersion < 1:
		return nil, errors.New("not the JSON of lnet bench --json: it has no format_version")
	}
	return &r, nil
}
