package main

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/doctor"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// maxSamples bounds the times that an endless series keeps for its percentiles.
const maxSamples = 1 << 16

// series is the pings along one path, and what came of them.
type series struct {
	source wire.NID // zero if the node chooses
	target wire.ProcessID
	// progress, if set, is told of each dial, reply and loss.
	progress func(roundTrip time.Duration, dialled bool, err error)

	sent, received   int
	answer           transport.PingResult // the latest
	err              error                // the latest
	samples          []time.Duration
	fastest, slowest time.Duration
}

// pingResult is what came of one target. With --all-paths its series is the sum
// of its paths.
type pingResult struct {
	series
	paths []*series
}

func (s *series) connected(answer transport.PingResult) {
	s.answer = answer
	if s.progress != nil {
		s.progress(answer.RoundTrip, true, nil)
	}
}

func (s *series) record(answer transport.PingResult, err error) {
	s.sent++
	if s.progress != nil {
		s.progress(answer.RoundTrip, false, err)
	}
	if err != nil {
		s.err = err
		return
	}
	s.answer = answer
	s.addSample(answer.RoundTrip)
}

func (s *series) addSample(d time.Duration) {
	s.received++
	s.fastest, s.slowest = min(cmp.Or(s.fastest, d), d), max(s.slowest, d)
	if len(s.samples) < maxSamples {
		s.samples = append(s.samples, d)
	} else if i := rand.IntN(s.received); i < maxSamples {
		s.samples[i] = d
	}
}

func (s *series) merge(path *series) {
	s.sent += path.sent
	for _, d := range path.samples {
		s.addSample(d)
	}
	s.received += path.received - len(path.samples)
	if path.ok() {
		s.answer = path.answer
	}
	if path.sent > 0 || s.sent == 0 {
		s.err = cmp.Or(s.err, path.err)
	}
}

func (s *series) ok() bool { return s.received > 0 }

// percentile returns the sample of the nearest rank.
func (s *series) percentile(p int) time.Duration {
	slices.Sort(s.samples)
	return s.samples[(p*len(s.samples)+99)/100-1]
}

// nids returns the NIDs that the target listed, the primary first.
func (s *series) nids() []wire.NID {
	nids := make([]wire.NID, len(s.answer.NIs))
	for i, ni := range s.answer.NIs {
		nids[i] = ni.NID
	}
	return nids
}

func (s *series) multiRail() bool { return s.answer.Features&wire.FeatureMultiRail != 0 }

// reason says in one line why pings were lost, or is empty if none was.
func (s *series) reason() string {
	switch {
	case s.err != nil:
		return reasonOf(s.err)
	case s.sent == 0:
		return "interrupted"
	}
	return ""
}

// reasonOf returns an error's stage, cause and cure, without its target.
func reasonOf(err error) string { return doctor.Explain(err, wire.NID{}) }

// diagnosis is reason with this host's evidence, which is too slow for a sweep.
func (s *series) diagnosis() string {
	if s.err == nil {
		return s.reason()
	}
	return doctor.Explain(s.err, s.source)
}

func failureStatus(err error) lnd.Status {
	if failed, ok := errors.AsType[*transport.Error](err); ok {
		return failed.Status
	}
	return lnd.OK
}
