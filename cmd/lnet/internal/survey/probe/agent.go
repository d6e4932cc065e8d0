package probe

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// The protocol between a console and an agent; docs/survey.md describes it.
const (
	portal = 63
	// The low byte of the match bits says what a message is, and the rest numbers the call.
	callBits, requestBits, answerBits = 0x10, 0x11, 0x12
	kindMask                          = 0xff

	maxRequest, maxAnswer = 512, 64 << 10
	maxCalls              = 8
	transferTimeout       = 30 * time.Second
)

// A request has one of its fields set.
type request struct {
	Describe bool `json:"describe,omitempty"`
	Routes   bool `json:"routes,omitempty"`
	Clock    bool `json:"clock,omitempty"`
	Job      *Job `json:"job,omitempty"`
	Stop     bool `json:"stop,omitempty"`
}

// Description is what a node says of itself.
type Description struct {
	Host  string `json:"host"`
	Rails []Rail `json:"rails"`
}

// Rail is one of a node's interfaces.
type Rail struct {
	NID    wire.NID `json:"nid"`
	Device string   `json:"device,omitempty"`
	// Speed is the link's, in bytes a second, or zero if it is unknown.
	Speed    float64 `json:"speed,omitempty"`
	LinkDown bool    `json:"down,omitempty"`
	Verbs    string  `json:"verbs,omitempty"`
}

// Route is one of a node's routes.
type Route struct {
	Net     wire.Net `json:"net"`
	Gateway wire.NID `json:"gateway"`
	// Router is the gateway's primary NID, as far as the node knows.
	Router wire.NID `json:"router"`
}

// Describe describes a node of this process.
func Describe(node *transport.Node) Description {
	var d Description
	d.Host, _ = os.Hostname() // a node without a name goes by its NID
	for _, ni := range node.Interfaces() {
		const bytesPerMegabit = 1e6 / 8
		d.Rails = append(d.Rails, Rail{
			NID: ni.NID, Device: ni.Device, LinkDown: ni.LinkDown, Verbs: ni.Verbs,
			Speed: bytesPerMegabit * float64(max(hostnet.Speed(ni.Device), 0)),
		})
	}
	return d
}

// An Agent runs jobs for the console whose selftest session its node is in.
type Agent struct {
	node    *transport.Node
	member  *selftest.Member
	buffer  transport.BufferID
	working sync.WaitGroup

	mu      sync.Mutex
	closed  bool
	calls   int
	stopJob context.CancelFunc // nil without a job
	watch   *watch
}

// Serve answers consoles until Close. A call is an empty PUT, and the agent fetches its
// request, so that it holds no buffer that a stranger could use up.
func Serve(node *transport.Node, member *selftest.Member) (a *Agent, err error) {
	a = &Agent{node: node, member: member}
	a.buffer, err = node.Attach(transport.Buffer{
		Portal: portal, MatchBits: callBits, IgnoreBits: ^uint64(kindMask), Options: transport.OpPut | transport.ManageRemote, Handler: a.called,
	})
	return a, err
}

// Close returns once the job under way has ended. Close the member first, which stops it.
func (a *Agent) Close() {
	a.mu.Lock()
	a.closed = true
	a.mu.Unlock()
	_ = a.node.Unlink(a.buffer) // it fails only if the node has closed
	a.working.Wait()
}

func (a *Agent) called(e *transport.Event) {
	if e.Kind != transport.EventPut {
		return
	}
	ctx, obeyed := a.member.SessionOf(e)
	a.mu.Lock()
	defer a.mu.Unlock()
	if !obeyed || a.closed || a.calls == maxCalls {
		return
	}
	a.calls++
	back, call := e.Back(), e.MatchBits&^kindMask
	a.working.Go(func() {
		_ = a.serve(ctx, back, call) // the console times out, and says so
		a.mu.Lock()
		defer a.mu.Unlock()
		a.calls--
	})
}

func (a *Agent) serve(ctx context.Context, back transport.Request, call uint64) error {
	back.Portal, back.Repeatable, back.Timeout = portal, true, transferTimeout
	back.MatchBits, back.Data = call|requestBits, make([]byte, maxRequest)
	length, err := a.node.Get(ctx, back)
	var r request
	if err != nil || json.Unmarshal(back.Data[:length], &r) != nil {
		return errors.New("no request")
	}
	if back.Data, err = json.Marshal(a.answer(ctx, r)); err != nil {
		return err
	}
	back.MatchBits = call | answerBits
	_, err = a.node.Put(ctx, back)
	return err
}

func (a *Agent) answer(ctx context.Context, r request) any {
	switch {
	case r.Describe:
		return Describe(a.node)
	case r.Routes:
		var routes []Route
		for _, route := range a.node.Routes() {
			routes = append(routes, Route{route.Net, route.Gateway, a.node.PrimaryNID(route.Gateway)})
		}
		return routes
	case r.Clock:
		return a.watchOf(ctx).read()
	case r.Job != nil:
		return a.run(ctx, *r.Job)
	case r.Stop:
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.stopJob != nil {
			a.stopJob()
		}
	}
	return nil
}

// watchOf returns a watch that runs until the session ends.
func (a *Agent) watchOf(session context.Context) *watch {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.watch == nil || a.watch.done != session.Done() {
		a.watch = startWatch(session)
	}
	return a.watch
}

func (a *Agent) run(ctx context.Context, job Job) Result {
	if job.Load < 0 || job.Timeout <= 0 || max(job.Load, job.Timeout) > MaxTime || !job.Local.IsValid() || !job.Remote.IsValid() {
		return Skipped(errors.New("the member does not understand the test"))
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	a.mu.Lock()
	if a.stopJob != nil {
		a.mu.Unlock()
		return Skipped(errors.New("the member is still at its last test"))
	}
	a.stopJob = stop
	a.mu.Unlock()
	result := Run(ctx, a.node, job)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stopJob = nil
	return result
}
