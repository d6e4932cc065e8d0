package metrics

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// scrape returns the lnet_ samples by name and labels, without that prefix.
func scrape(t *testing.T, sources ...prometheus.Collector) map[string]string {
	t.Helper()
	page := httptest.NewRecorder()
	Handler("test", sources...).ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	text := page.Body.String()
	if problems, err := promlint.New(page.Body).Lint(); page.Code != http.StatusOK || err != nil || len(problems) > 0 {
		t.Fatalf("status %d, %v, %v", page.Code, problems, err)
	}
	samples := map[string]string{}
	for line := range strings.Lines(text) {
		if rest, ours := strings.CutPrefix(line, "lnet_"); ours {
			series, value, _ := strings.Cut(strings.TrimSpace(rest), " ")
			samples[series] = value
		}
	}
	return samples
}

// want takes "series value" pairs. A series alone must be absent.
func want(t *testing.T, samples map[string]string, pairs ...string) {
	t.Helper()
	for _, pair := range pairs {
		if series, value, _ := strings.Cut(pair, " "); samples[series] != value {
			t.Errorf("%s is %q, want %q", series, samples[series], value)
		}
	}
}

func onNetwork(t *testing.T, play func(*testing.T, *transporttest.Network)) {
	synctest.Test(t, func(t *testing.T) {
		network := transporttest.NewNetwork()
		defer network.Close()
		play(t, network)
	})
}

func watch(t *testing.T, node *transport.Node, peers ...wire.NID) (w *Watcher, stop func()) {
	w = NewWatcher(node, 10*time.Second, time.Second, slog.New(slog.DiscardHandler))
	ctx, stop := context.WithCancel(t.Context())
	go w.Run(ctx, peers)
	return w, stop
}

func TestParseAddress(t *testing.T) {
	for text, address := range map[string]string{
		"9989": "127.0.0.1:9989", ":9989": "127.0.0.1:9989", "0.0.0.0:80": "0.0.0.0:80", "[::]:80": "[::]:80",
		"": "", "localhost": "", "65536": "", "::1": "", "127.0.0.1:http": "",
	} {
		if got, err := ParseAddress(text); got != address || (err == nil) != (address != "") {
			t.Errorf("%q gave %q, %v", text, got, err)
		}
	}
}

func TestPeersAddCountsButNoSeries(t *testing.T) {
	onNetwork(t, func(t *testing.T, network *transporttest.Network) {
		node := network.Router("10.0.0.1@tcp", "10.0.1.1@tcp1")
		before := scrape(t, ForNode(node))
		for range 100 {
			if _, err := network.Start(transport.Config{}, "tcp").Ping(t.Context(), node.NIDs()[0]); err != nil {
				t.Fatal(err)
			}
		}
		after := scrape(t, ForNode(node))
		if len(after) != len(before) {
			t.Errorf("%d series became %d", len(before), len(after))
		}
		want(t, after, "peers 100", `build_info{version="test"} 1`, `router_buffers{size="1048576"} 128`,
			`ni_messages_total{direction="received",nid="10.0.1.1@tcp1",type="get"} 0`, `ni_health{nid="10.0.0.1@tcp"} 1000`)
		if got := after[`ni_messages_total{direction="sent",nid="10.0.0.1@tcp",type="reply"}`]; len(got) < len("100") {
			t.Errorf("%s REPLYs", got)
		}
	})
}

func TestWatchFollowsEachRail(t *testing.T) {
	onNetwork(t, func(t *testing.T, network *transporttest.Network) {
		const (
			first  = `{local_nid="10.0.0.1@tcp",peer="10.0.0.2@tcp",peer_nid="10.0.0.2@tcp"}`
			second = `{local_nid="10.0.1.1@tcp1",peer="10.0.0.2@tcp",peer_nid="10.0.1.2@tcp1"}`
			peerUp = `watch_peer_up{peer="10.0.0.2@tcp"}`
		)
		peer := network.Node("10.0.0.2@tcp", "10.0.1.2@tcp1")
		nids := peer.NIDs()
		w, stop := watch(t, network.Node("10.0.0.1@tcp", "10.0.1.1@tcp1"), nids[0])
		defer stop()
		after := func(d time.Duration, pairs ...string) {
			t.Helper()
			time.Sleep(d)
			want(t, scrape(t, w), pairs...)
		}
		after(5*time.Second, peerUp+" 1", "watch_path_up"+first+" 1", "watch_round_trip_seconds_count"+second+" 1")
		network.Cut(nids[0])
		after(20*time.Second, peerUp+" 1", "watch_path_up"+first+" 0", "watch_failures_total"+first+" 2", "watch_pings_total"+second+" 3")
		network.Isolate(peer)
		after(20*time.Second, peerUp+" 0", "watch_path_up"+second+" 0")
		network.Rejoin(peer)
		after(time.Minute, "watch_path_up"+first+" 1", "watch_path_up"+second+" 1")
		if err := peer.RemoveInterface(t.Context(), nids[1]); err != nil {
			t.Fatal(err)
		}
		after(30*time.Second, peerUp+" 1", "watch_path_up"+second, "watch_round_trip_seconds_count"+second)
	})
}

func TestAPeerCannotAddSeriesWithoutBound(t *testing.T) {
	onNetwork(t, func(t *testing.T, network *transporttest.Network) {
		var nids []string
		for i := range 50 {
			nids = append(nids, fmt.Sprintf("10.0.0.%d@tcp", 2+i))
		}
		w, stop := watch(t, network.Node("10.0.0.1@tcp"), network.Node(nids...).NIDs()[0])
		defer stop()
		time.Sleep(time.Minute)
		samples, paths := scrape(t, w), 0
		for series := range samples {
			paths += oneIf(strings.HasPrefix(series, "watch_path_up"))
		}
		if want(t, samples, `watch_omitted_paths{peer="10.0.0.2@tcp"} 18`); paths != maxPeerPaths {
			t.Errorf("%d paths", paths)
		}
	})
}

// Many hosts have one address alike, such as that of a container bridge.
func TestOwnNIDDoesNotKeepADeadPeerUp(t *testing.T) {
	onNetwork(t, func(t *testing.T, network *transporttest.Network) {
		peer, node := network.Node("10.0.0.2@tcp", "172.17.0.1@tcp1"), network.Node("10.0.0.1@tcp")
		bridge := peer.Config().Interfaces[1]
		w, stop := watch(t, node, peer.NIDs()[0])
		defer stop()
		time.Sleep(5 * time.Second)
		peer.Close()
		if err := node.AddInterface(t.Context(), bridge); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		want(t, scrape(t, w), `watch_peer_up{peer="10.0.0.2@tcp"} 0`)
	})
}
