// Package testenv tells a test what the machine offers.
//
// A test that needs root, a tool or a device skips and names what is missing.
// With LNETGO_REQUIRE_ALL=1, which CI sets, it fails instead, so that a
// missing package cannot quietly shrink the suite.
package testenv

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
)

// RequireAll names the variable that turns a skip into a failure.
const RequireAll = "LNETGO_REQUIRE_ALL"

// Missing ends the test because the machine lacks something. The text
// completes "needs ...".
func Missing(t testing.TB, format string, args ...any) {
	t.Helper()
	what := fmt.Sprintf(format, args...)
	if os.Getenv(RequireAll) == "1" {
		t.Fatalf("needs %s (%s=1 forbids skipping)", what, RequireAll)
	}
	t.Skipf("needs %s", what)
}

// NeedLinux ends the test on any other system.
func NeedLinux(t testing.TB) {
	t.Helper()
	if runtime.GOOS != "linux" {
		Missing(t, "Linux")
	}
}

// NeedRoot ends the test unless it runs as root.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Missing(t, "root")
	}
}

// NeedTool returns the path of a program, or ends the test.
func NeedTool(t testing.TB, name string) string {
	t.Helper()
	// The sbin directories are often absent from PATH.
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	Missing(t, "the program %s", name)
	return ""
}

// NeedFile returns path if it exists, or ends the test. The provider says
// where the file comes from, such as "Debian's libibverbs-dev".
func NeedFile(t testing.TB, path, provider string) string {
	t.Helper()
	if _, err := os.Stat(path); err != nil {
		Missing(t, "%s, from %s", path, provider)
	}
	return path
}

// The directory is taken at start-up, before any test can leave it.
var startDir, _ = os.Getwd()

var findRoot = sync.OnceValues(func() (string, error) {
	for dir := startDir; ; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir, nil
		}
		if dir == filepath.Dir(dir) {
			return "", errors.New("no go.mod above " + startDir)
		}
	}
})

// Root returns the top directory of the repository.
func Root(t testing.TB) string {
	t.Helper()
	root, err := findRoot()
	if err != nil {
		t.Fatal(err)
	}
	return root
}

// Forever returns t with a Cleanup that does nothing. What is built with it
// lasts until the process ends, so that several tests can share it.
func Forever(t testing.TB) testing.TB { return forever{t} }

type forever struct{ testing.TB }

func (forever) Cleanup(func()) {}
