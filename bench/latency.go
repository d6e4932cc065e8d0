package bench

import (
	"sync"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

// Latency is a distribution of round-trip times, in microseconds.
type Latency struct {
	Min  float64 `json:"min"`
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P90  float64 `json:"p90"`
	P99  float64 `json:"p99"`
	P999 float64 `json:"p999"`
	Max  float64 `json:"max"`
	// Histogram is the whole distribution, in nanoseconds, in HdrHistogram's
	// compressed form.
	Histogram string `json:"histogram,omitempty"`
}

const longestLatency = time.Hour

func newHistogram() *hdrhistogram.Histogram {
	const significantDigits = 3
	return hdrhistogram.New(1, int64(longestLatency), significantDigits)
}

// A recorder takes the latencies of all the workers of one operation. They bring
// them in batches, since a histogram each would be 270 KiB each.
type recorder struct {
	mu     sync.Mutex
	recent *hdrhistogram.Histogram

	interval, total *hdrhistogram.Histogram // only endInterval changes these
}

func newRecorder() *recorder {
	return &recorder{recent: newHistogram(), interval: newHistogram(), total: newHistogram()}
}

// record counts each of the latencies so many times.
func (r *recorder) record(times int64, latencies ...time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, d := range latencies {
		_ = r.recent.RecordValues(int64(min(max(d, 0), longestLatency)), times) // in range, so it cannot fail
	}
}

// endInterval makes what came since its last call the interval, and adds it to the total.
func (r *recorder) endInterval() {
	r.interval.Reset()
	r.mu.Lock()
	r.recent, r.interval = r.interval, r.recent
	r.mu.Unlock()
	r.total.Merge(r.interval)
}

func percentile(h *hdrhistogram.Histogram, p float64) float64 {
	return float64(h.ValueAtPercentile(p)) / 1e3
}

func summarize(h *hdrhistogram.Histogram) *Latency {
	if h.TotalCount() == 0 {
		return &Latency{}
	}
	encoded, _ := h.Encode(hdrhistogram.V2CompressedEncodingCookieBase) // it only writes to memory
	return &Latency{
		Min: float64(h.Min()) / 1e3, Mean: h.Mean() / 1e3, Max: float64(h.Max()) / 1e3,
		P50: percentile(h, 50), P90: percentile(h, 90), P99: percentile(h, 99), P999: percentile(h, 99.9),
		Histogram: string(encoded),
	}
}

// histogram returns the distribution, or nil if l has none that can be read.
func (l *Latency) histogram() (h *hdrhistogram.Histogram) {
	if l == nil || l.Histogram == "" {
		return nil
	}
	defer func() {
		if recover() != nil { // the decoder trusts its input, and ours comes from files
			h = nil
		}
	}()
	h, err := hdrhistogram.Decode([]byte(l.Histogram))
	if err != nil {
		return nil
	}
	return h
}

func mergeLatencies(results []Result) *Latency {
	all := newHistogram()
	for _, r := range results {
		if h := r.Latency.histogram(); h != nil {
			all.Merge(h)
		}
	}
	return summarize(all)
}
