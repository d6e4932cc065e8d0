package testproc

import (
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
)

// A Command is a program to run. It starts in the test's working directory.
type Command struct {
	Args  []string
	Env   []string // added to the machine's environment
	Stdin []byte
	UID   int // the user and group to run as; 0 is root
}

// A Launcher starts a command on one machine.
type Launcher func(Command) (*Process, error)

// Launch starts a command in the background. The end of the test kills it, and
// shows its output if the test failed without having called Succeed.
func (l Launcher) Launch(t testing.TB, c Command) *Process {
	t.Helper()
	p := l.launch(t, c)
	t.Cleanup(func() {
		if out := p.Output(); t.Failed() && out != "" && !p.judged.Load() {
			t.Logf("%s\n%s", p.name, Tail(out, 60))
		}
	})
	return p
}

func (l Launcher) launch(t testing.TB, c Command) *Process {
	t.Helper()
	p, err := l(c)
	if err != nil {
		t.Fatalf("start %s: %v", c.Args[0], err)
	}
	t.Cleanup(func() {
		p.Signal(syscall.SIGKILL)
		p.await(30 * time.Second)
	})
	return p
}

// Start is Launch for a command that has only arguments.
func (l Launcher) Start(t testing.TB, args ...string) *Process {
	t.Helper()
	return l.Launch(t, Command{Args: args})
}

// Try runs a command to its end, with any status.
func (l Launcher) Try(t testing.TB, args ...string) Result {
	t.Helper()
	return l.launch(t, Command{Args: args}).Wait(t)
}

// Run runs a command that must succeed, and returns its standard output.
func (l Launcher) Run(t testing.TB, args ...string) string {
	t.Helper()
	return l.launch(t, Command{Args: args}).Succeed(t)
}

// Sh is Run for a shell script, which stops at its first failure.
func (l Launcher) Sh(t testing.TB, script string) string {
	t.Helper()
	return l.Run(t, "/bin/sh", "-ec", script)
}

// WriteFile writes a file as the machine sees it.
func (l Launcher) WriteFile(t testing.TB, path string, data []byte) {
	t.Helper()
	l.launch(t, Command{Args: []string{"/bin/sh", "-c", `cat >"$0"`, path}, Stdin: data}).Succeed(t)
}

// TestCommand runs the tests of this binary that match pattern, as -run takes
// it. Further flags follow.
func TestCommand(t testing.TB, pattern string, flags ...string) Command {
	t.Helper()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	args := []string{self, "-test.v", "-test.run=" + pattern}
	if testing.Short() {
		args = append(args, "-test.short")
	}
	return Command{Args: append(args, flags...)}
}

// OnlyThis returns the -run pattern for the current test and its subtests.
func OnlyThis(t testing.TB) string {
	parts := strings.Split(t.Name(), "/")
	for i, part := range parts {
		parts[i] = "^" + regexp.QuoteMeta(part) + "$"
	}
	return strings.Join(parts, "/")
}

// RunTests runs a TestCommand and takes its verdict as the current test's. It
// fails if no test ran, so that a stale pattern cannot pass.
func (l Launcher) RunTests(t testing.TB, c Command) {
	t.Helper()
	r := l.launch(t, c).Wait(t)
	// The prefix keeps tools from reading the child's verdicts as our own.
	out := "| " + strings.ReplaceAll(strings.TrimSpace(r.Output()), "\n", "\n| ")
	switch {
	case r.Status != 0:
		t.Fatalf("exit status %d\n%s", r.Status, out)
	case strings.Contains(out, "no tests to run"):
		t.Fatalf("no test matched\n%s", out)
	case strings.Contains(out, "--- SKIP"):
		t.Skipf("a test skipped\n%s", out)
	}
	t.Logf("\n%s", out)
}

// Tail returns the last n lines of text.
func Tail(text string, n int) string {
	lines := strings.Split(strings.TrimRight(text, "\n"), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
