package lnetgo_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

func TestAPIBreaksMustBeInTheChangelog(t *testing.T) {
	changelog := filepath.Join(t.TempDir(), "CHANGELOG.md")
	const text = "## Upgrading from b\n`tcp.Driver.Dial`, `fault` and `wire.NID`\n## Upgrading from a\n`wire.Old`\n"
	if err := os.WriteFile(changelog, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	for change, passes := range map[string]bool{
		"./tcp.(*Driver).Dial: removed":            true,
		"package " + module + "lnd/fault: removed": true,
		"./examples/ping.Run: removed":             true,
		"./tcp.(*Driver).Open: removed":            false,
		"./wire.NID.Net: removed":                  false,
		"./wire.Old: removed":                      false,
	} {
		awk := exec.Command(testenv.NeedTool(t, "awk"), "-v", "module="+strings.TrimSuffix(module, "/"), "-f", ".ci/api.awk", changelog, "-")
		awk.Stdin = strings.NewReader("Incompatible changes:\n- " + change + "\nCompatible changes:\n- ./wire.New: added\n")
		if out, err := awk.CombinedOutput(); (err == nil) != passes {
			t.Errorf("%s: want passing to be %v, got %v\n%s", change, passes, err, out)
		}
	}
}
