package main

import (
	"fmt"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/wire"
)

// stallHandshakes opens connections that each stop at another byte of the greeting.
func stallHandshakes(t *testing.T, from *nstest.Host, count int) (hangUp func()) {
	target := wire.MustParseNID("10.0.0.2@tcp")
	greeting, _ := (&sockwire.Request{Version: 1, NID: target}).AppendBinary(nil)
	greeting, err := (&sockwire.Hello{Version: sockwire.V3, Type: sockwire.ConnControl, Src: wire.MustParseNID("10.0.0.1@tcp"), Dst: target}).AppendBinary(greeting)
	if err != nil {
		t.Fatal(err)
	}
	conns := make([]net.Conn, count)
	for i := range conns {
		if conns[i], err = from.Dial(t.Context(), "tcp", "10.0.0.2:988"); err == nil {
			_, err = conns[i].Write(greeting[:i%len(greeting)])
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return func() {
		for _, c := range conns {
			c.Close()
		}
	}
}

func numberAfter(t *testing.T, key, text string) int {
	t.Helper()
	match := regexp.MustCompile(`\b` + key + `:\s+(\d+)`).FindStringSubmatch(text)
	if match == nil {
		t.Fatalf("there is no %s in:\n%s", key, text)
	}
	n, _ := strconv.Atoi(match[1])
	return n
}

func TestServeAnswersAmidStalledHandshakes(t *testing.T) {
	t.Parallel()
	const stalled, mostKiB = 2000, 128 << 10
	lnet := testenv.Build(t, "./cmd/lnet")
	a, b := nstest.Pair(t)
	server := b.Start(t, "/bin/sh", "-c", `echo pid $$; exec "$0" serve --nid 10.0.0.2@tcp --accept all`, lnet)
	server.WaitFor(t, "listening")

	var counters string
	testproc.Eventually(t, func() error { // on a slow machine, the first may time out before the ping
		defer stallHandshakes(t, a, stalled)()
		a.Run(t, lnet, "ping", "-c", "1", "--timeout", "1m", "10.0.0.2@tcp")
		counters = b.Run(t, lnet, "net", "show", "-v", "2")
		if n := numberAfter(t, "handshakes", counters); n < stalled {
			return fmt.Errorf("only %d handshakes were open", n)
		}
		return nil
	})
	status, err := os.ReadFile("/proc/" + server.WaitFor(t, `pid (\d+)`)[1] + "/status")
	if err != nil {
		t.Fatal(err)
	}
	peak := numberAfter(t, "VmHWM", string(status))
	if t.Logf("the server peaked at %d KiB", peak); peak > mostKiB {
		t.Errorf("that is over %d KiB", mostKiB)
	}

	// Whatever the manual names, an administrator can see.
	counters += b.Run(t, lnet, "stats", "show")
	for _, row := range documentedLimits(t) {
		onTCP, _, _ := strings.Cut(row[len(row)-1], "on o2ib")
		for _, name := range regexp.MustCompile("`(\\w+)`").FindAllStringSubmatch(onTCP, -1) {
			numberAfter(t, name[1], counters)
		}
	}
	if lines := strings.Count(server.Stop(t).Stderr, "\n"); lines > stalled/10 {
		t.Errorf("it logged %d lines", lines)
	}
}
