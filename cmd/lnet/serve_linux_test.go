package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

func TestIdleServeIsSmallAndStill(t *testing.T) {
	s := newSite(t)
	pid := s.listen("echo $$; exec lnet serve $P --nid $A@tcp").WaitFor(t, `^\d+$`)[0]
	s.want(lnetPing+"$A@tcp", exitOK)
	sum := func(line, key string) (total int) {
		for _, match := range regexp.MustCompile(`(?m)^`+key+`:\s+(\d+)`).FindAllStringSubmatch(s.want(line, exitOK), -1) {
			n, _ := strconv.Atoi(match[1])
			total += n
		}
		return total
	}
	// Wakings, unlike CPU time, do not depend on the machine.
	wakings := func() int { return sum("cat /proc/"+pid+"/task/*/status", "voluntary_ctxt_switches") }
	testproc.Eventually(t, func() error {
		before := wakings()
		time.Sleep(time.Second)
		if n := wakings() - before; n > 2 {
			return fmt.Errorf("it woke %d times in a second", n)
		}
		return nil
	})
	kib := sum("cat /proc/"+pid+"/status", "VmRSS")
	if t.Logf("%d KiB resident", kib); kib == 0 || kib >= 30<<10 && os.Getpagesize() == 4<<10 {
		t.Error("want under 30 MiB")
	}
}

func TestServeOutlastsAWantOfDescriptors(t *testing.T) {
	s := newSite(t)
	server := s.listen("ulimit -n 32; exec lnet serve $P --nid $A@tcp")
	var conns []net.Conn
	for range 40 {
		conn, err := net.Dial("tcp", s.names.Replace("$A:$PORT"))
		if err != nil {
			t.Fatal(err)
		}
		conns = append(conns, conn)
	}
	server.WaitFor(t, "too many open files")
	show := s.start("lnet stats show --timeout 2m --node run/*.sock")
	for _, conn := range conns {
		conn.Close()
	}
	s.ends(show, exitOK, "statistics:")
	s.want(lnetPing+"$A@tcp", exitOK)

	// Which limit is too low depends on what the Go runtime itself has open.
	s.want("for n in 6 7 8 9 10 11 12; do (ulimit -n $n; "+lnetPing+"-q -c 1 $A@tcp; echo status $?) 2>&1 | tail -2; done", exitOK,
		"too many open files.*ulimit -n.*\nstatus 3", "!status 1")
}

func TestServeOutlivesItsLog(t *testing.T) {
	s := newSite(t)
	s.listen("lnet serve $P -v --nid $A@tcp 2>&1 | (grep -m 1 listening >line; exec <&-; cat line)")
	s.want(lnetPing+"$A@tcp7", exitFailure) // it logs this
	s.want(lnetPing+"$A@tcp", exitOK)
}

func TestMetricsAndWatch(t *testing.T) {
	s := newSite(t)
	peer := s.listen("lnet serve $P --nid $B@tcp,$C@tcp")
	server := s.listen("lnet serve $P --nid $A@tcp --route tcp1=$B@tcp --metrics 0 --watch $B@tcp,$D@tcp --watch-interval 100ms --timeout 2m")
	url := server.WaitFor(t, `metrics at (http://127.0.0.1:\d+/metrics)`)[1]
	scrape := func(patterns ...string) (page string) {
		t.Helper()
		testproc.Eventually(t, func() error {
			response, err := http.Get(url)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			body, _ := io.ReadAll(response.Body)
			page = string(body)
			return s.mismatch(page, patterns...)
		})
		return page
	}
	const railC = `{local_nid="$A@tcp",peer="$B@tcp",peer_nid="$C@tcp"}`
	page := scrape(`^lnet_watch_path_up`+railC+` 1`, `^lnet_watch_round_trip_seconds_count`+railC+` [1-9]`,
		`^lnet_watch_peer_up{peer="$D@tcp"} 0`, `^lnet_route_up{gateway="$B@tcp",net="tcp1"} 0`, `^lnet_lnd_connections{nid="$A@tcp"} [1-9]`)
	peer.Signal(syscall.SIGKILL)
	scrape(`^lnet_watch_peer_up{peer="$B@tcp"} 0`, `^lnet_watch_path_up`+railC+` 0`)
	s.listen("lnet serve $P --nid $B@tcp,$C@tcp")
	scrape(`^lnet_watch_path_up` + railC + ` 1`)
	s.want("lnet serve $P --nid $D@tcp --metrics "+url[len("http://"):len(url)-len("/metrics")], exitHost, "--metrics: .*in use")
	s.ends(stopped(server), exitOK, "a watched path is down", "a watched path is back")

	s.write("page", page)
	s.want(testenv.NeedTool(t, "promtool")+" check metrics <page", exitOK, `\A\z`)
}
