package bench

import (
	"math"
	"time"
)

const (
	// sliceLength is how often the rate is read, to judge the noise.
	sliceLength = 200 * time.Millisecond
	// maxTimeline keeps a long run's memory flat: at that many samples, neighbours merge.
	maxTimeline = 1024
)

// progress turns readings of a rising count into samples of a second, and into
// the spread of the rate.
type progress struct {
	sliceAt, sampleAt       time.Duration
	sliceCount, sampleCount int64

	slices       float64
	mean, spread float64 // Welford's running sums

	timeline       []Sample
	stride, merged int // samples an entry, and how many the last has
}

// observe takes a reading, and returns a sample if a second has been completed, or
// the whole of a shorter run.
func (p *progress) observe(at time.Duration, count int64, last bool) (Sample, bool) {
	if at-p.sliceAt >= sliceLength/2 {
		p.addSlice(perSecond(count-p.sliceCount, (at - p.sliceAt).Seconds()))
		p.sliceAt, p.sliceCount = at, count
	}
	length := at - p.sampleAt
	if length < time.Second-sliceLength/2 && (!last || length < time.Second/2 && p.sampleAt > 0) {
		return Sample{}, false
	}
	s := Sample{Seconds: at.Seconds(), MessagesPerSecond: perSecond(count-p.sampleCount, length.Seconds())}
	p.sampleAt, p.sampleCount = at, count
	return s, true
}

func (p *progress) addSlice(rate float64) {
	p.slices++
	change := rate - p.mean
	p.mean += change / p.slices
	p.spread += change * (rate - p.mean)
}

func (p *progress) noise() float64 {
	if p.slices < 3 || p.mean == 0 {
		return 0
	}
	return math.Sqrt(p.spread/(p.slices-1)) / p.mean
}

func (p *progress) keep(s Sample) {
	if p.merged > 0 && p.merged < p.stride {
		p.timeline[len(p.timeline)-1].absorb(s, p.merged)
		p.merged++
		return
	}
	if len(p.timeline) == maxTimeline {
		for i := range maxTimeline / 2 {
			p.timeline[i] = p.timeline[2*i]
			p.timeline[i].absorb(p.timeline[2*i+1], 1)
		}
		p.timeline, p.stride = p.timeline[:maxTimeline/2], 2*max(p.stride, 1)
	}
	p.timeline, p.merged = append(p.timeline, s), 1
}

// absorb extends s, which has that weight, by the next sample. Rates are averaged
// and the worse latencies kept.
func (s *Sample) absorb(next Sample, weight int) {
	w := float64(weight)
	s.Seconds, s.Errors = next.Seconds, next.Errors
	s.BytesPerSecond = (s.BytesPerSecond*w + next.BytesPerSecond) / (w + 1)
	s.MessagesPerSecond = (s.MessagesPerSecond*w + next.MessagesPerSecond) / (w + 1)
	s.P50, s.P99 = max(s.P50, next.P50), max(s.P99, next.P99)
}
