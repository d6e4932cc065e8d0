package testenv

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
)

// Prebuilt names the variable that hands the cache directory to a test binary
// in a guest. There Build compiles nothing, and returns what the host built.
const Prebuilt = "LNETGO_PREBUILT"

// CacheDir returns a directory for what is slow to make and safe to delete.
// It outlives the test, and other test binaries use it at the same time.
func CacheDir(t testing.TB) string {
	t.Helper()
	if dir := os.Getenv(Prebuilt); dir != "" {
		return dir
	}
	// Not the home directory: tests also run programs as other users.
	dir := filepath.Join(os.TempDir(), fmt.Sprintf("lnetgo-test-%d", os.Geteuid()))
	if err := os.MkdirAll(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	info, err := os.Lstat(dir)
	if err != nil {
		t.Fatal(err)
	}
	if !info.IsDir() || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		t.Fatalf("%s is not a directory of this user: remove it, or set TMPDIR", dir)
	}
	return dir
}

// Lock waits for an exclusive lock on path, among all processes.
func Lock(t testing.TB, path string) (unlock func()) {
	t.Helper()
	f, err := os.OpenFile(path+".lock", os.O_CREATE|os.O_RDWR, 0o644)
	if err != nil {
		t.Fatal(err)
	}
	if err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX); err != nil {
		t.Fatalf("lock %s: %v", f.Name(), err)
	}
	return func() { _ = f.Close() }
}

var built sync.Map // package directory -> path of its binary

// Build compiles a main package, named from the top of the repository as in
// "./cmd/lnet", and returns the path of the static binary. It compiles once
// a test binary, and links again only when the source has changed.
func Build(t testing.TB, pkg string) string {
	t.Helper()
	root := Root(t)
	source := filepath.Join(root, pkg)
	if path, ok := built.Load(source); ok {
		return path.(string)
	}
	sum := sha256.Sum256([]byte(source))
	path := filepath.Join(CacheDir(t), fmt.Sprintf("bin-%x", sum[:6]), filepath.Base(source))
	if os.Getenv(Prebuilt) != "" {
		if _, err := os.Stat(path); err != nil {
			t.Fatalf("build %s on the host before entering the guest: %v", pkg, err)
		}
		return path
	}

	goTool := NeedTool(t, "go")
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		t.Fatal(err)
	}
	defer Lock(t, path)()
	cmd := exec.Command(goTool, "build", "-buildvcs=false", "-o", path, source)
	cmd.Dir = root
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("go build %s: %v\n%s", pkg, err, out)
	}
	if err := DependOnSource(root); err != nil {
		t.Fatal(err)
	}
	built.Store(source, path)
	return path
}

// DependOnSource looks at every source file under root. The go command notes
// which files a test looks at, and would otherwise reuse a cached result after
// a change to a package that the test builds or inspects but does not import.
func DependOnSource(root string) error {
	return filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case d.IsDir() && path != root && (d.Name() == "testdata" || d.Name()[0] == '.'):
			return fs.SkipDir
		case strings.HasSuffix(path, ".go"):
			_, err = os.Stat(path)
		}
		return err
	})
}
