package main

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// documentedLimits returns the cells of each limit's row in the manual.
func documentedLimits(t *testing.T) map[string][]string {
	page, err := os.ReadFile(filepath.Join(testenv.Root(t), "docs", "limits.md"))
	if err != nil {
		t.Fatal(err)
	}
	rows := map[string][]string{}
	for line := range strings.Lines(string(page)) {
		if strings.HasPrefix(line, "| `") && !strings.HasPrefix(line, "| `--limit") {
			cells := strings.Split(strings.Trim(line, "|\n"), "|")
			rows[strings.Trim(cells[0], " `")] = cells
		}
	}
	return rows
}

func servePlan(t *testing.T, args ...string) *plan.Plan {
	t.Helper()
	cmd := new(cobra.Command)
	flags := addNodeFlags(cmd, listener, pingTimeout, "")
	if err := cmd.ParseFlags(append(args, "--nid", "127.0.0.1@tcp")); err != nil {
		t.Fatal(err)
	}
	plan, err := flags.plan(cmd)
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

// settingsNamed returns every setting of that name, in the node and in its drivers.
func settingsNamed(name string, holders ...any) (values []int64) {
	for _, holder := range holders {
		if field := reflect.ValueOf(holder).Elem().FieldByName(name); field.IsValid() {
			values = append(values, field.Int())
		}
	}
	return values
}

func TestEachLimitIsAsDocumented(t *testing.T) {
	node, err := transport.New(t.Context(), transport.Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer node.Close()
	standard := node.Config()
	standardTCP := &tcp.Driver{MaxConns: tcp.DefaultMaxConns, MaxConnsPerAddress: tcp.DefaultMaxConnsPerAddress, MaxHandshakes: tcp.DefaultMaxHandshakes}

	rows := documentedLimits(t)
	if len(rows) != len(limits) {
		t.Errorf("the manual has %d limits, and --limit has %d", len(rows), len(limits))
	}
	for _, l := range limits {
		row := rows[l.name]
		if row == nil {
			t.Errorf("%s has no row", l.name)
			continue
		}
		field, value := strings.Trim(row[1], " `"), strings.TrimSuffix(strings.Fields(row[2] + row[3])[0], ",")
		if l.name == "peer-buffers" { // its default is a share
			value = "1"
		}
		p := servePlan(t, "--limit", l.name+"="+value)
		got := settingsNamed(field, &p.Limits, &p.RouterBuffers, p.TCP, p.RDMA)
		if len(got) == 0 || got[0] == 0 || got[0] != got[len(got)-1] {
			t.Errorf("%s=%s sets %s to %v", l.name, value, field, got)
		} else if want := settingsNamed(field, &standard.Limits, &standard.RouterBuffers, standardTCP); len(want) > 0 && want[0] != 0 && want[0] != got[0] {
			t.Errorf("the default of %s is %d, not %s", l.name, want[0], value)
		}
	}
}

func TestAdmissionFlagsReachBothBackends(t *testing.T) {
	if p := servePlan(t); !p.Allow.IsEmpty() || p.TCP.AllowNAT || p.RDMA.AllowNAT {
		t.Errorf("by default: %v, %v, %v", p.Allow, p.TCP.AllowNAT, p.RDMA.AllowNAT)
	}
	p := servePlan(t, "--allow", "192.0.2.[1-9]@tcp", "--allow", "198.51.100.*@o2ib", "--allow-nat")
	if !p.TCP.AllowNAT || !p.RDMA.AllowNAT {
		t.Error("--allow-nat is lost")
	}
	for nid, want := range map[string]bool{"192.0.2.9@tcp": true, "192.0.2.10@tcp": false, "198.51.100.7@o2ib": true, "198.51.100.7@tcp": false} {
		if p.Allow.Contains(wire.MustParseNID(nid)) != want {
			t.Errorf("%s is allowed: %v", nid, !want)
		}
	}
}

func TestPeerCreditsSetTheQueueDepth(t *testing.T) {
	for credits, want := range map[string]int{"2": 8, "64": 64, "1000": 255} {
		if got := servePlan(t, "--peer-credits", credits).RDMA.QueueDepth; got != want {
			t.Errorf("--peer-credits %s gives a queue depth of %d, want %d", credits, got, want)
		}
	}
}
