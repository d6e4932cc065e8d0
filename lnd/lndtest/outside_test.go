package lndtest_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

// A backend in a module of its own passes the suite, and fails it when broken.
func TestBackendOutsideTheModule(t *testing.T) {
	goTool, root, dir := testenv.NeedTool(t, "go"), testenv.Root(t), t.TempDir()
	source := filepath.Join(root, "lnd", "lndtest", "testdata", "outside")
	if err := errors.Join(os.CopyFS(dir, os.DirFS(source)), testenv.DependOnSource(root)); err != nil {
		t.Fatal(err)
	}
	run := func(program string, args ...string) (string, error) {
		cmd := exec.Command(program, args...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOFLAGS=", "GOWORK=")
		out, err := cmd.CombinedOutput()
		return string(out), err
	}
	binary := filepath.Join(dir, "outside.test")
	for _, step := range [][]string{{goTool, "work", "init", ".", root}, {goTool, "test", "-vet=off", "-c", "-o", binary}, {binary}} {
		if out, err := run(step[0], step[1:]...); err != nil {
			t.Fatalf("%v: %v\n%s", step, err, out)
		}
	}
	for flaw, want := range map[string][2]string{
		"twice":     {"Sizes", "exactly one Sent follows Send"},
		"inside":    {"Info", "Send, Abort, Nudge and Disconnect never call the handler on the calling goroutine"},
		"change":    {"Info", "a backend does not change a Tx"},
		"short":     {"Sizes", "Accept stores the first dst.Len() bytes"},
		"allocates": {"Allocations", "a steady flow of messages allocates nothing"},
	} {
		out, err := run(binary, "-flaw", flaw, fmt.Sprintf("-test.run=TestFlawed/^%s$", want[0]))
		if err == nil || !strings.Contains(out, "broken rule: "+want[1]) {
			t.Errorf("the flaw %q gave %v:\n%s", flaw, err, out)
		}
	}
}
