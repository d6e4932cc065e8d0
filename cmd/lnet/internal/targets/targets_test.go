package targets

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/exit"
)

func fakeLookup(ctx context.Context, _, host string) (addrs []netip.Addr, _ error) {
	var n int
	known := map[string]string{"two": "192.0.2.2 192.0.2.1", "dual": "2001:db8::1 192.0.2.3 192.0.2.3", "six": "2001:db8::6", "fs-01.example.test": "192.0.2.99", "db": "192.0.2.50"}[host]
	if _, err := fmt.Sscanf(host, "oss%d", &n); err == nil {
		known = fmt.Sprint("198.51.100.", n)
	} else if strings.HasPrefix(host, "slow") {
		<-ctx.Done()
		return nil, ctx.Err()
	} else if known == "" {
		return nil, &net.DNSError{IsNotFound: true}
	}
	for text := range strings.FieldsSeq(known) {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	return addrs, nil
}

func describe(l *List, err error) string {
	if err == nil {
		err = l.resolve(context.Background(), time.Minute, fakeLookup)
	}
	if err != nil {
		return fmt.Sprint(exit.Status(err), " ", err)
	}
	return fmt.Sprint(l.Nodes(), l.FileSystem)
}

func TestForms(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.1":                         "[[192.0.2.1@tcp]]",
		"U7-192.0.2.1@tcp":                  "[[U7-192.0.2.1@tcp]]",
		"192.0.2.[1-2]@o2ib 192.0.2.1@o2ib": "[[192.0.2.1@o2ib] [192.0.2.2@o2ib]]",
		"fs-01.example.test @ TCP1":         "[[fs-01.example.test (192.0.2.99@tcp1)]]",
		"oss[09-10, 20]@o2ib":               "[[oss09 (198.51.100.9@o2ib)] [oss10 (198.51.100.10@o2ib)] [oss20 (198.51.100.20@o2ib)]]",
		"dual six":                          "[[dual (192.0.2.3@tcp)] [six (2001:db8::6@tcp)]]",
		"192.0.2.7@tcp,198.51.100.7@tcp1:192.0.2.8@tcp:/scratch/dir": "[[192.0.2.7@tcp 198.51.100.7@tcp1] [192.0.2.8@tcp]]scratch",
		"db:oss2:/fs":                      "[[db (192.0.2.50@tcp)] [oss2 (198.51.100.2@tcp)]]fs",
		"fd00::1@tcp:fd00::2@tcp,oss1:/fs": "[[fd00::1@tcp] [fd00::2@tcp oss1 (198.51.100.1@tcp)]]fs",
		"[1-2]@gni":                        "[[1@gni] [2@gni]]",

		"two@tcp":           `2 the name "two" has several addresses, [192.0.2.1 192.0.2.2]`,
		"gone[1-3]":         `2 the name "gone1" has no address: the host is unknown; 3 names failed`,
		"six@o2ib":          "has no address that o2ib can use",
		"oss1@gni":          "takes no host name",
		"oss1@tpc":          "write tcp or o2ib",
		"oss[3-1]":          "the lower number first",
		"oss[1-3@tcp":       "unmatched brackets",
		"n[1-300]m[1-300]":  "over the limit of 65536",
		"n[1-4000000000]":   "over the limit of 65536",
		"10.1.*.* 10.2.0.1": "over the limit of 65536",
		"192.0.2.300@tcp":   "from 0 to 255",
		"192.0.2.1@tcp:/":   "no file system",
		"a:/fs b:/fs":       `"b:/fs" follows the mount source`,
		"slots=4":           "not a NID, a host name or a range",
		" , ":               "names no NID",
		"oss\x1b[2J1@tcp":   `\x1b`,
	} {
		var l List
		if got := describe(&l, l.Add(text)); !strings.Contains(got, want) || want[0] == '[' && got != want {
			t.Errorf("%q gives %s, want %s", text, got, want)
		}
	}
}

func TestFiles(t *testing.T) {
	const two = "[[oss1 (198.51.100.1@tcp)] [192.0.2.1@o2ib]]"
	for text, want := range map[string]string{
		"oss1\n192.0.2.1@o2ib": two,
		"\ufeff# servers\r\n\r\n  oss1@tcp, # first\r\n192.0.2.1@o2ib\r\n": two,
		"oss1\n\noss2 slots=4": "2 hosts:3: ",
		"oss1\ngone":           `2 hosts:2: the name "gone" has no address`,
		"# none":               "2 hosts lists no target",
	} {
		var l List
		if got := describe(&l, l.Read("hosts", strings.NewReader(text))); !strings.HasPrefix(got, want) {
			t.Errorf("%q gives %s, want %s", text, got, want)
		}
	}
}

func TestResolvingKeepsToTheTimeoutAndAsksOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var l List
		var asked atomic.Int32
		counting := func(ctx context.Context, network, host string) ([]netip.Addr, error) {
			asked.Add(1)
			return fakeLookup(ctx, network, host)
		}
		start := time.Now()
		_ = l.Add("oss1@tcp oss1@o2ib slow[1-1000]")
		err := l.resolve(t.Context(), time.Second, counting)
		if exit.Status(err) != exit.Failure || !strings.Contains(err.Error(), "within 1s") || time.Since(start) != time.Second || asked.Load() != 1+atOnce {
			t.Errorf("after %v and %d queries: %v", time.Since(start), asked.Load(), err)
		}
	})
}

func TestRoutes(t *testing.T) {
	routes, err := ParseRoutes("o2ib=oss[1,2]@tcp,192.0.2.9@tcp,tcp1 = fd00::1@tcp")
	if err != nil || len(routes) != 2 || len(routes[0].Gateways.Targets) != 3 || routes[1].Net.String() != "tcp1" {
		t.Errorf("got %v, %v", routes, err)
	}
	for _, text := range []string{"", "o2ib", "o2ib=", "192.0.2.1@tcp,o2ib=192.0.2.1@tcp", "ib=192.0.2.1@tcp"} {
		if _, err := ParseRoutes(text); err == nil {
			t.Errorf("%q passes", text)
		}
	}
}

func FuzzAdd(f *testing.F) {
	f.Add("fd00::1@tcp:oss[01-03,7]n[1-2]@o2ib,192.0.2.[1-9/2]:/fs")
	f.Fuzz(func(t *testing.T, text string) {
		var l List
		if err := l.Add(text); err == nil && (len(l.Targets) == 0 || len(l.Targets) > Max) {
			t.Errorf("%q gives %d targets", text, len(l.Targets))
		}
	})
}
