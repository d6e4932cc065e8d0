//go:build linux && amd64 && !race

package mlx5_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

// The arm64 build has barriers of its own. Its tests run here under qemu-user,
// still against this machine's libmlx5, which is a process apart.
func TestARM64Build(t *testing.T) {
	qemu := testenv.NeedTool(t, "qemu-aarch64")
	testenv.NeedFile(t, "/usr/include/infiniband/mlx5dv.h", "Debian's libibverbs-dev")
	root := testenv.Root(t)
	if err := testenv.DependOnSource(root); err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command(testenv.NeedTool(t, "go"), "test", "-exec", qemu, "-count=1", "-vet=off", "-short", "-v", "-skip", "SoftRoCE",
		"./rdma/internal/mlx5", "./rdma/internal/host")
	cmd.Dir, cmd.Env = root, append(os.Environ(), "GOARCH=arm64", "CGO_ENABLED=0")
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, indent(out))
	}
	for _, name := range []string{"TestAgainstVendorLibrary", "TestCounterWraps", "TestOnModel"} {
		if !strings.Contains(string(out), "--- PASS: "+name+" ") {
			t.Errorf("%s did not run:\n%s", name, indent(out))
		}
	}
}

// indent keeps another run's verdicts from being read as this one's.
func indent(out []byte) string { return "| " + strings.ReplaceAll(string(out), "\n", "\n| ") }
