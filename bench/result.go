package bench

import (
	"cmp"
	"math"
	"slices"

	"github.com/lnetgo/lnetgo/internal/verbslist"
	"github.com/lnetgo/lnetgo/wire"
)

// Result is one measurement.
type Result struct {
	Op        Op     `json:"op"`
	Direction string `json:"direction"`
	Size      int    `json:"size"`
	Depth     int    `json:"depth"`
	// Protocol is "lnet" or "selftest".
	Protocol string `json:"protocol"`
	// Verbs lists what carried the clients' o2ib interfaces: kernel, udp or xdp, joined by
	// commas. It also has udp or xdp if a peer of those interfaces used that.
	Verbs       string  `json:"verbs,omitempty"`
	Workers     int     `json:"workers"`
	Duplex      bool    `json:"duplex,omitempty"`
	Verified    bool    `json:"verified,omitempty"`
	OfferedRate float64 `json:"offered_rate,omitempty"`

	// Messages includes those that were under way when the time was up. The rates do not.
	Seconds           float64 `json:"seconds"`
	Messages          int64   `json:"messages"`
	Errors            int64   `json:"errors"`
	Resends           int64   `json:"resends"`
	BytesPerSecond    float64 `json:"bytes_per_second"`
	MessagesPerSecond float64 `json:"messages_per_second"`
	// Unsent counts the messages of an offered rate whose turn had come at the end.
	// The latencies include how long they had waited by then.
	Unsent int64 `json:"unsent,omitempty"`
	// Noise is the relative standard deviation of the rate over slices of the run,
	// or zero if the run was too short to tell.
	Noise float64 `json:"noise"`
	// Latency is nil for a group run, whose members measure none.
	Latency *Latency `json:"latency_us"`

	// CPUSeconds is the time that this process ran; in a duplex run, for both ways.
	CPUSeconds       float64 `json:"cpu_seconds"`
	CPUSecondsPerGiB float64 `json:"cpu_seconds_per_gib"`

	Pairs    []Pair   `json:"pairs"`
	Rails    []Rail   `json:"rails,omitempty"`
	Ports    []Port   `json:"ports,omitempty"`
	Timeline []Sample `json:"timeline,omitempty"`
	// SlowestNode and SlowestRail are set only if one is clearly slower than the others, and
	// that cannot be laid to its partners.
	SlowestNode wire.NID `json:"slowest_node,omitzero"`
	SlowestRail wire.NID `json:"slowest_rail,omitzero"`

	// Partial marks a run that was cut short, and Error says by what.
	Partial bool   `json:"partial"`
	Error   string `json:"error,omitempty"`
}

// Pair is the part of a result between one client and one target.
type Pair struct {
	From              wire.NID `json:"from"`
	To                wire.NID `json:"to"`
	BytesPerSecond    float64  `json:"bytes_per_second"`
	MessagesPerSecond float64  `json:"messages_per_second"`
	// Estimated marks an equal share of a selftest client's total.
	Estimated bool   `json:"estimated,omitempty"`
	Error     string `json:"error,omitempty"`
}

// Rail is the part of a result that one local interface carried.
type Rail struct {
	NID wire.NID `json:"nid"`
	// Node is the primary NID of its node.
	Node     wire.NID `json:"node,omitzero"`
	Messages int64    `json:"messages"`
	// Share is its fraction of its node's messages.
	Share float64 `json:"share"`
}

// Port is what an RDMA port counted. Spec.Ports gives running totals; a Result has
// their growth over the run.
type Port struct {
	Name          string `json:"name"`
	SentBytes     uint64 `json:"sent_bytes"`
	ReceivedBytes uint64 `json:"received_bytes"`
	// Counters are the port's others, by their sysfs names.
	Counters map[string]uint64 `json:"counters,omitempty"`
	// LineRate is in bytes a second, or zero if unknown. LineShare is how much of
	// it the busier direction took.
	LineRate  float64 `json:"line_rate,omitempty"`
	LineShare float64 `json:"line_share,omitempty"`
}

// Sample is one interval of a run.
type Sample struct {
	Op Op `json:"-"`
	// Seconds is the interval's end.
	Seconds           float64 `json:"seconds"`
	BytesPerSecond    float64 `json:"bytes_per_second"`
	MessagesPerSecond float64 `json:"messages_per_second"`
	P50               float64 `json:"p50_us,omitempty"`
	P99               float64 `json:"p99_us,omitempty"`
	// Errors counts the failed messages so far.
	Errors int64 `json:"errors,omitempty"`
}

func newResult(s *Spec, op Op, workers int) Result {
	r := Result{
		Op: op, Direction: op.Direction(), Size: s.Size, Depth: s.Depth, Protocol: "lnet",
		Workers: workers, Duplex: s.Duplex, Verified: s.Verify, OfferedRate: s.Rate,
	}
	if s.Selftest {
		r.Protocol = "selftest"
	}
	return r
}

func perSecond(count int64, seconds float64) float64 {
	if seconds <= 0 {
		return 0
	}
	return float64(count) / seconds
}

func (r *Result) pair(from, to wire.NID, messagesPerSecond float64) Pair {
	return Pair{From: from, To: to, MessagesPerSecond: messagesPerSecond, BytesPerSecond: messagesPerSecond * float64(r.Size)}
}

// derive fills in what follows from the measured fields.
func (r *Result) derive() {
	r.BytesPerSecond = r.MessagesPerSecond * float64(r.Size)
	if gibibytes := float64(r.Messages) * float64(r.Size) / (1 << 30); gibibytes > 0 {
		r.CPUSecondsPerGiB = r.CPUSeconds / gibibytes
	}
	r.SlowestNode, r.SlowestRail = r.slowestNode(), r.slowestRail()
	totals := make(map[wire.NID]int64)
	for _, rail := range r.Rails {
		totals[rail.Node] += rail.Messages
	}
	for i, rail := range r.Rails {
		r.Rails[i].Share = float64(rail.Messages) / float64(max(totals[rail.Node], 1))
	}
}

// Merge returns the sum of results of one Spec that different clients measured at
// the same time. There must be at least one.
func Merge(parts []Result) Result {
	sum := parts[0]
	sum.Pairs, sum.Rails, sum.Ports = slices.Clone(sum.Pairs), slices.Clone(sum.Rails), slices.Clone(sum.Ports)
	sum.Timeline = slices.Clone(sum.Timeline)
	deviation := sum.Noise * sum.MessagesPerSecond
	for _, p := range parts[1:] {
		sum.Seconds = max(sum.Seconds, p.Seconds)
		sum.MessagesPerSecond += p.MessagesPerSecond
		sum.OfferedRate += p.OfferedRate
		deviation = math.Hypot(deviation, p.Noise*p.MessagesPerSecond)
		sum.addTotals(&p)
		for i := range min(len(sum.Timeline), len(p.Timeline)) {
			s, other := &sum.Timeline[i], p.Timeline[i]
			s.Errors += other.Errors
			s.BytesPerSecond += other.BytesPerSecond
			s.MessagesPerSecond += other.MessagesPerSecond
			s.P50, s.P99 = max(s.P50, other.P50), max(s.P99, other.P99)
		}
	}
	if sum.MessagesPerSecond > 0 {
		sum.Noise = deviation / sum.MessagesPerSecond
	}
	sum.Latency = mergeLatencies(parts)
	sum.derive()
	return sum
}

// Chain returns one result for runs of one Spec that followed each other. Its
// rates are their mean. There must be at least one.
func Chain(rounds []Result) Result {
	all := rounds[0]
	all.Pairs, all.Rails, all.Ports = slices.Clone(all.Pairs), slices.Clone(all.Rails), slices.Clone(all.Ports)
	all.Timeline = slices.Clone(all.Timeline)
	for _, round := range rounds[1:] {
		for _, s := range round.Timeline {
			s.Seconds += all.Seconds
			all.Timeline = append(all.Timeline, s)
		}
		all.Seconds += round.Seconds
		all.MessagesPerSecond += round.MessagesPerSecond
		all.Noise = max(all.Noise, round.Noise)
		all.addTotals(&round)
	}
	all.MessagesPerSecond /= float64(len(rounds))
	all.Latency = mergeLatencies(rounds)
	all.derive()
	return all
}

func (r *Result) addTotals(other *Result) {
	r.Verbs = verbslist.Join(r.Verbs, other.Verbs)
	r.Messages += other.Messages
	r.Errors += other.Errors
	r.Resends += other.Resends
	r.Unsent += other.Unsent
	r.CPUSeconds += other.CPUSeconds
	r.Partial, r.Error = r.Partial || other.Partial, cmp.Or(r.Error, other.Error)
	r.Pairs, r.Ports = append(r.Pairs, other.Pairs...), append(r.Ports, other.Ports...)
	for _, rail := range other.Rails {
		if i := slices.IndexFunc(r.Rails, func(known Rail) bool { return known.NID == rail.NID }); i < 0 {
			r.Rails = append(r.Rails, rail)
		} else {
			r.Rails[i].Messages += rail.Messages
		}
	}
}
