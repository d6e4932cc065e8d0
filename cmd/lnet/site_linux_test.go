package main

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/control"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

// A site runs shell lines with the built lnet, in a directory of its own. It needs
// no privilege: it has a random part of 127/8, and a high port.
//
// In lines and in patterns, $NET is its first three bytes, $A to $D are addresses
// there, $PORT is the port, and $P is the flag for it.
type site struct {
	*testing.T
	host      testproc.Launcher
	uid       int
	dir, path string
	names     *strings.Replacer
}

func newSite(t *testing.T) *site {
	t.Parallel()
	dir, err := os.MkdirTemp("", "lnet") // t.TempDir may be too long for a socket
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	net, port := fmt.Sprintf("127.%d.%d", 1+rand.N(254), rand.N(256)), fmt.Sprint(20000+rand.N(10000))
	return &site{
		T: t, host: testproc.Local, dir: dir, path: filepath.Dir(testenv.Build(t, "./cmd/lnet")),
		names: strings.NewReplacer("$NET", net, "$A", net+".1", "$B", net+".2", "$C", net+".3", "$D", net+".4", "$PORT", port, "$P", "--port "+port),
	}
}

// on returns the same site for another host or user.
func (s site) on(host testproc.Launcher, uid int) *site {
	s.host, s.uid = host, uid
	return &s
}

func (s *site) start(line string) *testproc.Process {
	s.Helper()
	if strings.HasPrefix(line, "lnet ") && !strings.ContainsAny(line, "|;&") {
		line = "exec " + line // so that the status after a signal is its own
	}
	if s.uid == 0 {
		line = `cd "$0" && ` + line
	}
	return s.host.Launch(s, testproc.Command{
		Args: []string{"/bin/sh", "-c", s.names.Replace(line), s.dir}, UID: s.uid,
		Env: []string{"PATH=" + s.path + ":" + os.Getenv("PATH"), control.DirVariable + "=" + filepath.Join(s.dir, "run"), nodeVariable + "="},
	})
}

// listen starts a line, and waits until its node can be reached.
func (s *site) listen(line string) *testproc.Process {
	s.Helper()
	p := s.start(line)
	p.WaitFor(s.T, "listening")
	return p
}

// want runs a line, and returns its standard output.
func (s *site) want(line string, status int, patterns ...string) string {
	s.Helper()
	return s.ends(s.start(line), status, patterns...)
}

// ends waits for a status, and for output that matches each pattern. A failure must
// say why on standard error.
func (s *site) ends(p *testproc.Process, status int, patterns ...string) string {
	s.Helper()
	r := p.Wait(s.T)
	if r.Status != status || status != exitOK && !strings.Contains(r.Stderr, "lnet ") {
		s.Fatalf("exit status %d, want %d", r.Status, status)
	}
	s.matches(r.Output(), patterns...)
	return r.Stdout
}

func (s *site) matches(text string, patterns ...string) {
	s.Helper()
	if err := s.mismatch(text, patterns...); err != nil {
		s.Error(err)
	}
}

// mismatch takes a pattern that starts with ! as one that must not match.
func (s *site) mismatch(text string, patterns ...string) error {
	for _, pattern := range patterns {
		re, unwanted := strings.CutPrefix(s.names.Replace(pattern), "!")
		if regexp.MustCompile("(?m)"+re).MatchString(text) == unwanted {
			return fmt.Errorf("want %q in:\n%s", s.names.Replace(pattern), testproc.Tail(text, 60))
		}
	}
	return nil
}

// eventually repeats a line until its output matches.
func (s *site) eventually(line string, patterns ...string) {
	s.Helper()
	testproc.Eventually(s.T, func() error { return s.mismatch(s.start(line).Wait(s.T).Output(), patterns...) })
}

func (s *site) write(name, text string) {
	s.Helper()
	if err := os.WriteFile(filepath.Join(s.dir, name), []byte(s.names.Replace(text)), 0o600); err != nil {
		s.Fatal(err)
	}
}

// wantKeys checks that a JSON document has exactly those keys, at any depth.
func (s *site) wantKeys(text, keys string) {
	s.Helper()
	if !json.Valid([]byte(text)) {
		s.Fatalf("not JSON:\n%s", text)
	}
	var got []string
	for _, match := range regexp.MustCompile(`(?m)^ *"([^"]+)":`).FindAllStringSubmatch(text, -1) {
		got = append(got, match[1])
	}
	slices.Sort(got)
	if want := slices.Sorted(strings.FieldsSeq(keys)); !slices.Equal(slices.Compact(got), want) {
		s.Errorf("want the keys %v in:\n%s", want, text)
	}
}

// stopped sends p SIGTERM.
func stopped(p *testproc.Process) *testproc.Process {
	p.Signal(syscall.SIGTERM)
	return p
}
