// Package testproc runs programs for tests, in the same way on a host in a
// network namespace and in a guest.
package testproc

import (
	"bytes"
	"fmt"
	"io"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// Patience bounds every wait. It is there to end a hung test with the
// program's output, and so is far above what an overloaded machine needs.
const Patience = 8 * time.Minute

// Result is what an ended program left.
type Result struct {
	Stdout, Stderr string
	Status         int // the exit status, or 128 plus the signal that ended it
}

// Output returns standard output followed by standard error.
func (r Result) Output() string { return r.Stdout + r.Stderr }

// A Process is a program that was started, with its output so far.
type Process struct {
	name   string
	signal func(syscall.Signal)
	done   chan struct{}
	judged atomic.Bool // Succeed has shown its output, or found no need

	mu             sync.Mutex
	stdout, stderr bytes.Buffer
	status         int
	grew           chan struct{} // closed and replaced when output arrives
}

// NewProcess is for a Launcher, which feeds the process through Writers and
// ends it with Exited.
func NewProcess(name string, signal func(syscall.Signal)) *Process {
	return &Process{name: name, signal: signal, done: make(chan struct{}), grew: make(chan struct{})}
}

// Writers returns where the launcher puts the program's output.
func (p *Process) Writers() (stdout, stderr io.Writer) {
	return stream{p, &p.stdout}, stream{p, &p.stderr}
}

type stream struct {
	p   *Process
	buf *bytes.Buffer
}

func (s stream) Write(b []byte) (int, error) {
	s.p.mu.Lock()
	defer s.p.mu.Unlock()
	close(s.p.grew)
	s.p.grew = make(chan struct{})
	return s.buf.Write(b)
}

// Exited is called once by the launcher, after the last output.
func (p *Process) Exited(status int) {
	p.mu.Lock()
	p.status = status
	p.mu.Unlock()
	close(p.done)
}

// Done is closed when the program has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Running reports whether the program has yet to end.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Output returns the standard output so far, followed by the standard error.
func (p *Process) Output() string {
	r, _ := p.snapshot()
	return r.Output()
}

func (p *Process) snapshot() (Result, <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Result{p.stdout.String(), p.stderr.String(), p.status}, p.grew
}

// Signal sends sig to the program's process group, unless it has ended.
func (p *Process) Signal(sig syscall.Signal) {
	if p.Running() {
		p.signal(sig)
	}
}

// Wait waits for the program to end, with any status.
func (p *Process) Wait(t testing.TB) Result {
	t.Helper()
	select {
	case <-p.done:
	case <-time.After(patience(t)):
		// A Go program answers with its stacks.
		p.Signal(syscall.SIGQUIT)
		p.await(5 * time.Second)
		t.Fatalf("%s: did not end in time\n%s", p.name, p.Output())
	}
	r, _ := p.snapshot()
	return r
}

// Succeed waits for the program to end with status 0, and returns its
// standard output.
func (p *Process) Succeed(t testing.TB) string {
	t.Helper()
	r := p.Wait(t)
	p.judged.Store(true)
	if r.Status != 0 {
		t.Fatalf("%s: exit status %d\n%s", p.name, r.Status, r.Output())
	}
	return r.Stdout
}

// Stop sends SIGTERM and waits.
func (p *Process) Stop(t testing.TB) Result {
	t.Helper()
	p.Signal(syscall.SIGTERM)
	return p.Wait(t)
}

// WaitFor waits until either output matches a regular expression, in which ^
// and $ match at each line, and returns the match and its groups.
func (p *Process) WaitFor(t testing.TB, pattern string) []string {
	t.Helper()
	re := regexp.MustCompile("(?m)" + pattern)
	deadline := time.After(patience(t))
	for {
		running := p.Running()
		r, grew := p.snapshot()
		for _, text := range []string{r.Stdout, r.Stderr} {
			if match := re.FindStringSubmatch(text); match != nil {
				return match
			}
		}
		if !running {
			t.Fatalf("%s: exit status %d before printing %q\n%s", p.name, r.Status, pattern, r.Output())
		}
		select {
		case <-grew:
		case <-p.done:
		case <-deadline:
			t.Fatalf("%s: did not print %q in time\n%s", p.name, pattern, r.Output())
		}
	}
}

func (p *Process) await(limit time.Duration) {
	select {
	case <-p.done:
	case <-time.After(limit):
	}
}

// patience leaves time to report before the test binary's own timeout.
func patience(t testing.TB) time.Duration {
	if t, ok := t.(*testing.T); ok {
		if deadline, ok := t.Deadline(); ok {
			return min(Patience, time.Until(deadline)*9/10)
		}
	}
	return Patience
}

// Eventually calls check until it returns nil, and fails the test with its
// last error when that takes too long.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience(t) / 4)
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting: %v", err)
		}
		time.Sleep(pause)
	}
}

// Status turns what wait(2) reports into a Result's Status.
func Status(ws syscall.WaitStatus) int {
	if ws.Signaled() {
		return 128 + int(ws.Signal())
	}
	return ws.ExitStatus()
}

// Describe names a command on a machine in messages.
func Describe(machine string, args []string) string {
	return fmt.Sprintf("%s: %s", machine, strings.Join(args, " "))
}
