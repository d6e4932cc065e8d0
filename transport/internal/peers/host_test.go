package peers

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/transport/internal/paths"
	"github.com/lnetgo/lnetgo/transport/internal/wheel"
	"github.com/lnetgo/lnetgo/wire"
)

// nid reads the tests' short form, in which "0.2@tcp1" is 10.0.0.2@tcp1 and "0.2" is on tcp.
func nid(short string) wire.NID { return wire.MustParseNID("10.0." + short) }

const kernelFeatures = wire.FeatureMultiRail | wire.FeatureDiscovery

func answerOf(features wire.Features, nids string) Answer {
	info := wire.PingInfo{Features: features, PID: wire.LustrePID}
	for short := range strings.FieldsSeq(nids) {
		info.NIs = append(info.NIs, wire.PingNI{NID: nid(short), Status: wire.StatusUp})
	}
	return Answer{Info: info}
}

var errTimeout, errLocal = errors.New("timed out"), errors.New("a local failure")

type sentPing struct {
	Request
	end func(Answer, error)
}

type sentPush struct {
	Request
	info wire.PingInfo
	end  func(error)
}

// A fakeHost keeps each ping and push until the test ends it. It has no messages to move.
type fakeHost struct {
	*Table
	t       *testing.T
	now     time.Duration
	shard   paths.Shard
	pings   []sentPing
	pushes  []sentPush
	avoided []*selector.Route
}

// newHost starts a full node with those local NIDs. The change may be nil.
func newHost(t *testing.T, locals string, change func(*Config)) *fakeHost {
	c := Config{
		Selector: selector.Config{Sensitivity: 100, Threshold: 500}, PID: wire.LustrePID, Discoverable: true,
		MaxPeers: 4096, MaxPeerNIDs: 199, PeerExpiry: 10 * time.Minute,
		RouterCheckInterval: time.Minute, RouterPingTimeout: 50 * time.Second,
	}
	if change != nil {
		change(&c)
	}
	h := &fakeHost{t: t, now: time.Second}
	h.Table = New(c, h)
	for short := range strings.FieldsSeq(locals) {
		h.addRail(short)
	}
	return h
}

func asClient(c *Config) { c.PID, c.Discoverable = wire.UserFlag|1<<16, false }

func (h *fakeHost) must(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s = %v, want %v", what, got, want)
	}
}

func (h *fakeHost) addRail(short string) {
	r := &Rail{Rail: paths.Rail{NID: nid(short)}}
	r.SetCredits(256, 8)
	h.must(h.AddRail(r, false))
}

func (h *fakeHost) peer(short string) *Remote {
	p, err := h.Remember(wire.ProcessID{NID: nid(short), PID: wire.LustrePID}, nil)
	h.must(err)
	return p
}

// discovered returns a peer that has answered a discovery with those NIDs, and taken any push.
func (h *fakeHost) discovered(nids string) *Remote {
	p := h.peer(strings.Fields(nids)[0])
	h.Discover(p, nil, 0, nil)
	h.Heard(h.Rails()[0], p)
	h.takePing().end(answerOf(kernelFeatures, nids), nil)
	h.acknowledgePushes()
	return p
}

// takePing returns the only ping that has been sent since the last call.
func (h *fakeHost) takePing() sentPing {
	h.t.Helper()
	equal(h.t, "pings", len(h.pings), 1)
	return h.takePings()[0]
}

func (h *fakeHost) takePings() []sentPing {
	pings := h.pings
	h.pings = nil
	return pings
}

func (h *fakeHost) acknowledgePushes() {
	pushes := h.pushes
	h.pushes = nil
	for _, push := range pushes {
		push.end(nil)
	}
}

func (h *fakeHost) pass(d time.Duration) {
	for end := h.now + d; h.now < end; {
		h.now += wheel.Tick
		h.Tick(h.now)
	}
}

// untilPing lets time pass until a ping is sent, and returns how long that took.
func (h *fakeHost) untilPing() time.Duration {
	h.t.Helper()
	start := h.now
	for len(h.pings) == 0 {
		if h.pass(wheel.Tick); h.now > start+5*time.Minute {
			h.t.Fatal("no ping was sent")
		}
	}
	return h.now - start
}

func (h *fakeHost) Now() time.Duration      { return h.now }
func (h *fakeHost) NextShard() *paths.Shard { return &h.shard }

func (h *fakeHost) Ping(r Request, then func(Answer, error)) {
	h.pings = append(h.pings, sentPing{r, then})
}

func (h *fakeHost) Push(r Request, payload []byte, then func(error)) {
	info, err := wire.ParsePingInfo(payload)
	h.must(err)
	h.pushes = append(h.pushes, sentPush{r, info, then})
}

func (h *fakeHost) RouteAvoided(route *selector.Route) { h.avoided = append(h.avoided, route) }

func (*fakeHost) Classify(err error) Cause {
	return Cause{Local: errors.Is(err, errLocal), TimedOut: errors.Is(err, errTimeout)}
}

func (*fakeHost) Running() bool                               { return true }
func (*fakeHost) NotSent(_ wire.ProcessID, cause error) error { return cause }
func (*fakeHost) Busy(*Rail, *Remote) bool                    { return false }
func (*fakeHost) CanLeave(*Rail, *Remote) bool                { return false }
func (*fakeHost) Yield()                                      {}
func (*fakeHost) DiscoveryEnded(*Remote, *Discovery, error)   {}
func (*fakeHost) PathFailed(*Rail, *Remote)                   {}
func (*fakeHost) PeerNIDown(*Remote)                          {}
func (*fakeHost) PeerNIRemoved(*Remote)                       {}
func (*fakeHost) RouteDown(*selector.Route)                   {}
func (*fakeHost) Disconnect(*Rail, *Remote)                   {}
func (*fakeHost) VisitUsed(func(*Remote))                     {}
func (*fakeHost) Notify(Change)                               {}
func (*fakeHost) Warn(string, ...any)                         {}
