package main

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// serve starts a mock MGS at 127.0.0.1@tcp, on a port of its own.
func serve(t *testing.T, c ptlrpctest.Config) (*ptlrpctest.Server, int) {
	for range 100 {
		port := 10000 + rand.N(20000)
		node, err := transport.New(t.Context(), transport.Config{
			Listen: true, Interfaces: []transport.Interface{{NID: wire.MustParseNID("127.0.0.1@tcp"), Driver: &tcp.Driver{Port: port}}},
		})
		if err != nil {
			continue
		}
		t.Cleanup(func() { node.Close() })
		server, err := ptlrpctest.Start(node, c)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(server.Close)
		return server, port
	}
	t.Fatal("no free port")
	return nil, 0
}

func TestAgainstTheMock(t *testing.T) {
	const greeting = `MGS 127.0.0.1@tcp: Lustre 2.17.0.0, round trip \S+s\n`
	for _, c := range []struct {
		args           string
		targets        []ptlrpc.Target
		status         int
		stdout, stderr string
	}{
		{args: "127.0.0.1@tcp", stdout: greeting},
		{args: "localhost@tcp", stdout: greeting},
		{args: "127.0.0.1@tcp --fsname mock", stdout: greeting + `mock-MDT0000 \[127.0.0.1@tcp\]\nmock-OST0000 \[127.0.0.1@tcp\]\n`},
		{args: "--fsname typo 127.0.0.1@tcp", status: 1, stdout: greeting, stderr: `"typo" at 127.0.0.1@tcp: no such file system`},
		{args: "--fsname mock 127.0.0.1@tcp", targets: []ptlrpc.Target{}, stdout: greeting, stderr: "warning: mock has no running target"},
		{args: "7@gni:127.0.0.1@tcp9:127.0.0.1@tcp:/mock", stdout: greeting, stderr: `(?s)7@gni is on neither.*127.0.0.1@tcp9`},
		{args: "--fsname muchtoolong 127.0.0.1@tcp", status: 2, stderr: "not a file system name"},
		{args: "127.0.0@tcp", status: 2, stderr: "127.0.0"},
		{args: "--timeout 0 127.0.0.1@tcp", status: 2, stderr: "above zero"},
		{args: "", status: 2, stderr: "give the NID"},
	} {
		t.Run(c.args, func(t *testing.T) {
			server, port := serve(t, ptlrpctest.Config{Targets: c.targets})
			var stdout, stderr strings.Builder
			status := run(t.Context(), strings.Fields(fmt.Sprint("--timeout 1m --port ", port, " ", c.args)), &stdout, &stderr)
			if status != c.status || !regexp.MustCompile("^"+c.stdout+"$").MatchString(stdout.String()) ||
				!regexp.MustCompile(c.stderr).MatchString(stderr.String()) || c.stderr == "" && stderr.Len() > 0 {
				t.Errorf("status %d, and the output\n%s%s", status, &stdout, &stderr)
			}
			if clients := server.Stats().Clients; clients != 0 {
				t.Errorf("%d clients are still connected", clients)
			}
		})
	}
}
