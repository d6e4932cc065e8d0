package kernel

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/lnetgo/lnetgo/config"
)

func TestReadsKo2iblndByEitherName(t *testing.T) {
	for _, module := range []string{"ko2iblnd", "in_kernel_ko2iblnd"} {
		root := t.TempDir()
		for name, text := range map[string]string{
			"module/lnet/parameters/accept_port":       "988\n",
			"module/" + module + "/parameters/service": "787\n",
			"kernel/debug/lnet/nis":                    "0@lo up 0\n192.0.2.1@o2ib up -1\n",
		} {
			path := filepath.Join(root, "sys", name)
			if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
				t.Fatal(err)
			} else if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		if got := read(t.Context(), root, config.Host{}).Settings.Options["ko2iblnd.service"]; got != "787" {
			t.Errorf("the service of %s is %q, want 787", module, got)
		}
	}
}
