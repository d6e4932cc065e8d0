package metrics

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A peer says what NIDs it has, so these bound what it can add to the series.
const (
	// MaxWatched is the most peers that a Watcher takes.
	MaxWatched = 1024
	// maxPeerPaths is the most paths to one peer, and maxPaths the most in all
	// beyond each peer's first.
	maxPeerPaths = 32
	maxPaths     = 4096
)

// A Watcher pings every rail of some peers, and collects what it finds.
type Watcher struct {
	node              *transport.Node
	interval, timeout time.Duration
	log               *slog.Logger
	extraPaths        atomic.Int32

	peerUp, omitted, pathUp *prometheus.GaugeVec
	pings, losses           *prometheus.CounterVec
	roundTrip               *prometheus.HistogramVec
}

// NewWatcher returns a Watcher that logs each path that falls silent or returns.
func NewWatcher(node *transport.Node, interval, timeout time.Duration, log *slog.Logger) *Watcher {
	peer, path := []string{"peer"}, []string{"peer", "local_nid", "peer_nid"}
	gauge := func(name, help string, labels []string) *prometheus.GaugeVec {
		return prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "lnet_watch_" + name, Help: help}, labels)
	}
	counter := func(name, help string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: "lnet_watch_" + name, Help: help}, path)
	}
	return &Watcher{
		node: node, interval: interval, timeout: timeout, log: log,
		peerUp:  gauge("peer_up", "Whether the peer answered the last ping on any path.", peer),
		omitted: gauge("omitted_paths", "Paths to the peer that are not watched, because there are too many.", peer),
		pathUp:  gauge("path_up", "Whether the last ping on the path was answered.", path),
		pings:   counter("pings_total", "Pings on the path."),
		losses:  counter("failures_total", "Pings on the path that failed."),
		roundTrip: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "lnet_watch_round_trip_seconds", Help: "The round trip of a ping on the path, without any dial.",
			Buckets: []float64{10e-6, 30e-6, 100e-6, 300e-6, 1e-3, 3e-3, 10e-3, 30e-3, 0.1, 1},
		}, path),
	}
}

func (w *Watcher) vectors() []*prometheus.MetricVec {
	return []*prometheus.MetricVec{w.peerUp.MetricVec, w.omitted.MetricVec, w.pathUp.MetricVec, w.pings.MetricVec, w.losses.MetricVec, w.roundTrip.MetricVec}
}

// Describe implements prometheus.Collector.
func (w *Watcher) Describe(out chan<- *prometheus.Desc) {
	for _, v := range w.vectors() {
		v.Describe(out)
	}
}

// Collect implements prometheus.Collector.
func (w *Watcher) Collect(out chan<- prometheus.Metric) {
	for _, v := range w.vectors() {
		v.Collect(out)
	}
}

// Run watches the peers until ctx ends. Their turns are spread over the interval.
func (w *Watcher) Run(ctx context.Context, peers []wire.NID) {
	var wg sync.WaitGroup
	for i, nid := range peers {
		wg.Go(func() {
			peer := watched{id: wire.ProcessID{NID: nid, PID: wire.LustrePID}}
			timer := time.NewTimer(w.interval / time.Duration(len(peers)) * time.Duration(i))
			defer timer.Stop()
			for {
				select {
				case <-ctx.Done():
					return
				case <-timer.C:
				}
				timer.Reset(w.interval)
				known := peer.others
				if w.round(ctx, &peer); !peer.met && !slices.Equal(known, peer.others) {
					peer.met = true
					timer.Reset(0) // for the rails that it has just listed
				}
			}
		})
	}
	wg.Wait()
}

type watched struct {
	id     wire.ProcessID
	others []wire.ProcessID // as the peer last listed them
	paths  []*path
	met    bool
}

type path struct {
	rails.Path
	labels   []string
	up, down bool // neither before the first ping
	listed   []wire.PingNI
}

func (w *Watcher) round(ctx context.Context, peer *watched) {
	w.updatePaths(peer)
	var wg sync.WaitGroup
	for _, p := range peer.paths {
		wg.Go(func() { w.ping(ctx, p) })
	}
	wg.Wait()
	i := slices.IndexFunc(peer.paths, func(p *path) bool { return p.up })
	w.peerUp.WithLabelValues(peer.id.NID.String()).Set(float64(oneIf(i >= 0)))
	if i >= 0 {
		peer.others = rails.Others(w.node, peer.id, peer.paths[i].listed)
	}
}

// updatePaths follows changes to the interfaces and routes of both ends.
func (w *Watcher) updatePaths(peer *watched) {
	old, omitted := peer.paths, 0
	w.extraPaths.Add(-int32(max(0, len(old)-1)))
	peer.paths = nil
	for _, remote := range append([]wire.ProcessID{peer.id}, peer.others...) {
		for _, rail := range rails.PathsTo(w.node, remote) {
			if !w.admit(len(peer.paths)) {
				omitted++
			} else if i := slices.IndexFunc(old, func(p *path) bool { return p.Local == rail.Local && p.Target == remote }); i >= 0 {
				peer.paths, old = append(peer.paths, old[i]), slices.Delete(old, i, i+1)
			} else {
				labels := []string{peer.id.NID.String(), rail.Local.String(), remote.NID.String()}
				peer.paths = append(peer.paths, &path{Path: rail, labels: labels})
			}
		}
	}
	for _, gone := range old {
		for _, v := range w.vectors() {
			v.DeleteLabelValues(gone.labels...)
		}
	}
	w.omitted.WithLabelValues(peer.id.NID.String()).Set(float64(omitted))
}

// admit reports whether a peer that has so many paths may have one more.
func (w *Watcher) admit(has int) bool {
	if has == 0 || has >= maxPeerPaths {
		return has == 0
	}
	if w.extraPaths.Add(1) > maxPaths {
		w.extraPaths.Add(-1)
		return false
	}
	return true
}

func (w *Watcher) ping(ctx context.Context, p *path) {
	answer, err := p.Measure(ctx, w.node, w.timeout, nil)
	if ctx.Err() != nil {
		return
	}
	if err != nil && !p.down {
		w.log.Warn("a watched path is down", "local", p.Local, "peer", p.Target.NID, "cause", err)
	} else if err == nil && p.down {
		w.log.Warn("a watched path is back", "local", p.Local, "peer", p.Target.NID)
	}
	p.up, p.down, p.listed = err == nil, err != nil, answer.NIs
	w.pathUp.WithLabelValues(p.labels...).Set(float64(oneIf(p.up)))
	w.pings.WithLabelValues(p.labels...).Inc()
	w.losses.WithLabelValues(p.labels...).Add(float64(oneIf(p.down)))
	if p.up {
		w.roundTrip.WithLabelValues(p.labels...).Observe(answer.RoundTrip.Seconds())
	}
}
