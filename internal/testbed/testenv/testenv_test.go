package testenv

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
)

// verdict records the first way in which a helper tried to end the test.
type verdict struct {
	testing.TB
	text string
}

func (v *verdict) Skipf(format string, args ...any)  { v.record("skip: "+format, args) }
func (v *verdict) Fatalf(format string, args ...any) { v.record("fail: "+format, args) }

func (v *verdict) record(format string, args []any) {
	if v.text == "" {
		v.text = fmt.Sprintf(format, args...)
	}
}

func TestMissingToolSkipsUnlessAllAreRequired(t *testing.T) {
	for setting, want := range map[string]string{"": "skip", "1": "fail"} {
		t.Setenv(RequireAll, setting)
		v := &verdict{TB: t}
		NeedTool(v, "no-such-program")
		if !strings.HasPrefix(v.text, want+": needs the program no-such-program") {
			t.Errorf("%s=%q: got %q, want a %s that names the program", RequireAll, setting, v.text, want)
		}
	}
}

func TestBuild(t *testing.T) {
	out, err := exec.Command(Build(t, "./internal/testbed/testenv/testdata/hello")).CombinedOutput()
	if err != nil || string(out) != "hello\n" {
		t.Fatalf("got %q, %v", out, err)
	}
}
