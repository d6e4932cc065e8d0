package main

import (
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

// The three example programs together, on two hosts and LNet's own port.
func TestPrograms(t *testing.T) {
	a, b := nstest.Pair(t)
	server := a.Start(t, testenv.Build(t, "./examples/mockserver"), "--fsname", "lab", "10.0.0.1@tcp")
	server.WaitFor(t, "serving")
	for want, args := range map[string][]string{
		"lab-OST0000 [10.0.0.1@tcp]": {testenv.Build(t, "./examples/mgsping"), "--timeout", "1m", "--fsname", "lab", "10.0.0.1@tcp"},
		"[{10.0.0.1@tcp up}]":        {testenv.Build(t, "./examples/ping"), "10.0.0.2@tcp", "10.0.0.1@tcp"},
	} {
		if out := b.Run(t, args...); !strings.Contains(out, want) {
			t.Errorf("%s printed %s", args[0], out)
		}
	}
	if r := server.Stop(t); r.Status != 0 || !strings.Contains(r.Stdout, "Clients:0") {
		t.Errorf("the server ended with status %d: %s", r.Status, r.Output())
	}
}
