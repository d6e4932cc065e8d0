package doctor_test

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/doctor"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

const (
	nobody = 65534
	// A run that must wait out a silence gets short; any other ends long before ample.
	short, ample = "--timeout=10s ", "--timeout=2m "
)

// result is what "lnet doctor --json" printed.
type result struct {
	status int
	text   string

	OK       bool
	Untested []string
	Steps    []struct {
		Stage, Status, Detail string
		Time                  float64 `json:"time_us"`
	}
	Findings []struct {
		Code                  doctor.Code
		Severity, Cause, Cure string
		Likely                bool
	}
}

// user runs lnet on one machine.
type user struct {
	on     testproc.Launcher
	uid    int
	prefix []string
}

func root(on testproc.Launcher) user { return user{on: on} }

func (u user) start(t *testing.T, words string) *testproc.Process {
	t.Helper()
	args := slices.Concat(u.prefix, []string{lnetPath(t)}, strings.Fields(words))
	return u.on.Launch(t, testproc.Command{Args: args, UID: u.uid})
}

func (u user) serve(t *testing.T, words string) *testproc.Process {
	t.Helper()
	p := u.start(t, "serve "+words)
	p.WaitFor(t, "listening")
	return p
}

func (u user) doctor(t *testing.T, words string) result {
	t.Helper()
	got := u.start(t, "doctor --json "+words).Wait(t)
	r := result{status: got.Status}
	if err := json.Unmarshal([]byte(got.Stdout), &r); err != nil || r.OK != (r.status == 0) {
		t.Fatalf("status %d, %v: %s", got.Status, err, got.Output())
	}
	for _, s := range r.Steps {
		r.text += fmt.Sprintf("%s %s: %s\n", s.Status, s.Stage, s.Detail)
	}
	for _, f := range r.Findings {
		r.text += fmt.Sprintf("%s %s%s: %s; %s\n", f.Severity, map[bool]string{true: "likely "}[f.Likely], f.Code, f.Cause, f.Cure)
	}
	r.text += "untested: " + strings.Join(r.Untested, "; ")
	t.Logf("lnet doctor %s\n%s", words, r.text)
	return r
}

// want checks the exit status, every finding as "SEVERITY [likely ]CODE", and
// patterns that the steps and findings must match.
func (r result) want(t *testing.T, status int, findings string, patterns ...string) {
	t.Helper()
	var got []string
	for _, f := range r.Findings {
		got = append(got, f.Severity+map[bool]string{true: " likely ", false: " "}[f.Likely]+string(f.Code))
	}
	if r.status != status || strings.Join(got, ", ") != findings {
		t.Errorf("status %d with %q, want %d with %q", r.status, got, status, findings)
	}
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(r.text) {
			t.Errorf("nothing matches %q", pattern)
		}
	}
}

func (r result) stages() string {
	var names []string
	for _, s := range r.Steps {
		names = append(names, s.Stage)
	}
	return strings.Join(names, ", ")
}

// wantPing checks the one line that a failed ping ends with.
func (u user) wantPing(t *testing.T, words string, status int, pattern string) {
	t.Helper()
	got := u.start(t, "ping -c 1 "+words).Wait(t)
	t.Logf("lnet ping %s\n%s", words, got.Stderr)
	if got.Status != status || strings.Count(got.Stderr, "\n") != 1 || !regexp.MustCompile(pattern).MatchString(got.Stderr) {
		t.Errorf("ping ended with status %d, want %d and one line like %q", got.Status, status, pattern)
	}
}

// together runs subtests at once. They mostly wait, and t.Parallel would let only
// one for each processor do so.
func together(t *testing.T, tests map[string]func(*testing.T)) {
	lnetPath(t)
	var wg sync.WaitGroup
	for name, test := range tests {
		wg.Go(func() { t.Run(name, test) })
	}
	wg.Wait()
}

func lnetPath(t *testing.T) string { return testenv.Build(t, "./cmd/lnet") }

// awaitState waits until a command's output matches a pattern.
func awaitState(t *testing.T, on testproc.Launcher, words, pattern string) {
	t.Helper()
	testproc.Eventually(t, func() error {
		if out := on.Run(t, strings.Fields(words)...); !regexp.MustCompile(pattern).MatchString(out) {
			return fmt.Errorf("nothing matches %q in:\n%s", pattern, out)
		}
		return nil
	})
}
