package ping

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/retransmit"
	"github.com/lnetgo/lnetgo/internal/verbslist"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// maxSamples bounds the times that an endless series keeps for its percentiles.
const maxSamples = 1 << 16

// Series is the pings along one path, and what came of them.
type Series struct {
	rails.Path
	Name             string // the host name that gave the target, if any
	Verbs            string // what carries the local NI, if that is on o2ib
	Sent, Received   int
	Answer           transport.PingResult // the latest
	Err              error                // the latest
	Fastest, Slowest time.Duration

	// Packets counts what the connections sent. It is zero where that cannot be told.
	Packets retransmit.Counts

	samples  []time.Duration
	progress Progress
}

// Progress is told of each dial, reply and loss.
type Progress func(s *Series, roundTrip time.Duration, dialled bool, err error)

// Result is what came of one target. With AllPaths its Series is the sum of its Paths.
type Result struct {
	Series
	// Paths has one without a local NID for each NI of the peer that none leads to.
	Paths []*Series
}

func (s *Series) connected(answer transport.PingResult) {
	s.Answer = answer
	if s.progress != nil {
		s.progress(s, answer.RoundTrip, true, nil)
	}
}

func (s *Series) record(answer transport.PingResult, err error) {
	s.Sent++
	if s.progress != nil {
		s.progress(s, answer.RoundTrip, false, err)
	}
	if err != nil {
		s.Err = err
		return
	}
	s.Answer = answer
	s.addSample(answer.RoundTrip)
}

func (s *Series) addSample(d time.Duration) {
	s.Received++
	s.Fastest, s.Slowest = min(cmp.Or(s.Fastest, d), d), max(s.Slowest, d)
	if len(s.samples) < maxSamples {
		s.samples = append(s.samples, d)
	} else if i := rand.IntN(s.Received); i < maxSamples {
		s.samples[i] = d
	}
}

func (s *Series) merge(path *Series) {
	s.Sent, s.Verbs = s.Sent+path.Sent, verbslist.Join(s.Verbs, path.Verbs)
	for _, d := range path.samples {
		s.addSample(d)
	}
	s.Received += path.Received - len(path.samples)
	if path.OK() {
		s.Answer = path.Answer
	}
	if path.Sent > 0 || s.Sent == 0 {
		s.Err = cmp.Or(s.Err, path.Err)
	}
}

// OK reports whether any ping was answered.
func (s *Series) OK() bool { return s.Received > 0 }

// Percentile returns the sample of the nearest rank.
func (s *Series) Percentile(p int) time.Duration {
	slices.Sort(s.samples)
	return s.samples[(p*len(s.samples)+99)/100-1]
}

// NIDs returns the NIDs that the target listed, the primary first.
func (s *Series) NIDs() []wire.NID {
	nids := make([]wire.NID, len(s.Answer.NIs))
	for i, ni := range s.Answer.NIs {
		nids[i] = ni.NID
	}
	return nids
}

// MultiRail reports whether the target said that it is.
func (s *Series) MultiRail() bool { return s.Answer.Features&wire.FeatureMultiRail != 0 }

func failureStatus(err error) lnd.Status {
	if failed, ok := errors.AsType[*transport.Error](err); ok {
		return failed.Status
	}
	return lnd.OK
}
