// Package cmdtest runs the built lnet command for tests, as a user would, on a
// host in a network namespace or in a guest.
package cmdtest

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

// Timeout suits an emulated kernel on a busy machine.
const Timeout = "120s"

// A User runs the command on one machine, always with the same flags.
type User struct {
	On  testproc.Launcher
	UID int

	flags []string
}

// As returns a user with the given local NIDs.
func As(on testproc.Launcher, nids ...string) User {
	u := User{On: on}
	for _, nid := range nids {
		u = u.With("--nid", nid)
	}
	return u
}

// With returns a user who adds flags.
func (u User) With(flags ...string) User {
	u.flags = slices.Concat(u.flags, flags)
	return u
}

// Start runs lnet with the words in the background.
func (u User) Start(t testing.TB, words ...string) *testproc.Process {
	t.Helper()
	args := slices.Concat([]string{testenv.Build(t, "./cmd/lnet")}, words, u.flags)
	return u.On.Launch(t, testproc.Command{Args: args, UID: u.UID})
}

// Listen starts serve or recv, and waits until it can be reached.
func (u User) Listen(t testing.TB, words ...string) *testproc.Process {
	t.Helper()
	p := u.Start(t, words...)
	p.WaitFor(t, "listening")
	return p
}

// StartPing starts two pings, whose outcome PingAnswer reads.
func (u User) StartPing(t testing.TB, nid string) *testproc.Process {
	t.Helper()
	return u.Start(t, "ping", nid, "-c", "2", "-i", "10ms", "--json", "--timeout", Timeout)
}

// Ping checks that the peer answers, and returns the NIDs that it lists.
func (u User) Ping(t testing.TB, nid string) []string {
	t.Helper()
	return PingAnswer(t, u.StartPing(t, nid))
}

// PingAnswer is the second half of Ping.
func PingAnswer(t testing.TB, ping *testproc.Process) []string {
	t.Helper()
	r := Results[struct {
		OK             bool
		MultiRail      bool `json:"multi_rail"`
		NIDs           []string
		Sent, Received int
	}](t, ping.Succeed(t))[0]
	if !r.OK || !r.MultiRail || r.Received != r.Sent {
		t.Fatalf("ping printed %s", ping.Output())
	}
	return r.NIDs
}

// Results decodes what ping or bench printed with --json.
func Results[T any](t testing.TB, out string) []T {
	t.Helper()
	var report struct{ Results []T }
	if err := json.Unmarshal([]byte(out), &report); err != nil || len(report.Results) == 0 {
		t.Fatalf("want results, got %s: %v", out, err)
	}
	return report.Results
}

// Stats returns the counters of the machine's 'lnet serve'.
func Stats(t testing.TB, on testproc.Launcher) map[string]int64 {
	t.Helper()
	out := User{On: on}.Start(t, "stats", "show", "--json").Succeed(t)
	var report struct{ Statistics map[string]int64 }
	if err := json.Unmarshal([]byte(out), &report); err != nil || len(report.Statistics) == 0 {
		t.Fatalf("want statistics, got %s: %v", out, err)
	}
	return report.Statistics
}

// Transfer sends random bytes from one user to another, who has nid, and compares
// the files.
func Transfer(t testing.TB, from, to User, nid string, size int) {
	t.Helper()
	path := "/run/" + rand.Text()
	sum := fmt.Sprintf("cksum <%s; rm %[1]s", path)
	from.On.Sh(t, fmt.Sprintf("head -c %d /dev/urandom >%s", size, path))
	recv := to.Listen(t, "recv", "-o", path, "--timeout", Timeout)
	from.Start(t, "send", nid, path, "--timeout", Timeout).Succeed(t)
	recv.Succeed(t)
	if sent, got := from.On.Sh(t, sum), to.On.Sh(t, sum); got != sent {
		t.Errorf("sent a file with sum and size %s, and got %s", sent, got)
	}
}
