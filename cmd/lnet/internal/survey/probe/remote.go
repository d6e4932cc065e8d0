package probe

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/lnetgo/lnetgo/internal/blame"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Remote is a console's handle on the agent of a node in its selftest session.
type Remote struct {
	Node *transport.Node
	NID  wire.NID
	// Token is the session's, and Timeout bounds a call apart from its work.
	Token   uint64
	Timeout time.Duration
}

// Describe asks for the node's description.
func (r Remote) Describe(ctx context.Context) (d Description, err error) {
	err = r.call(ctx, 0, request{Describe: true}, &d)
	return d, err
}

// Routes asks for its routes. They are apart from the description because they may need
// packets larger than a faulty rail passes.
func (r Remote) Routes(ctx context.Context) (routes []Route, err error) {
	err = r.call(ctx, 0, request{Routes: true}, &routes)
	return routes, err
}

// Clock reads its clock.
func (r Remote) Clock(ctx context.Context) (c Clock, err error) {
	err = r.call(ctx, 0, request{Clock: true}, &c)
	return c, err
}

// Run has it run a job. When ctx ends it has the job stopped, and still waits for the result,
// so that no load is left when it returns.
func (r Remote) Run(ctx context.Context, job Job) (result Result, err error) {
	const waits = 8 // that can each take up to the job's timeout
	patient := context.WithoutCancel(ctx)
	defer context.AfterFunc(ctx, func() { _ = r.call(patient, 0, request{Stop: true}, new(any)) })() // otherwise it runs to its end
	err = r.call(patient, Overhead+maxLoads*job.Load+waits*job.Timeout, request{Job: &job}, &result)
	if err == nil && result.Failure != 0 && result.Failure != blame.Down && result.Failure != blame.LargeLost {
		return Skipped(errors.New("the member's answer has a failure that this lnet does not know")), nil
	}
	return result, err
}

func (r Remote) call(ctx context.Context, work time.Duration, q request, answer any) error {
	ctx, cancel := context.WithTimeout(ctx, r.Timeout+work)
	defer cancel()
	text, err := json.Marshal(q)
	if err != nil {
		return err
	}
	call, from, answered := rand.Uint64()&^kindMask, wire.ProcessID{NID: r.NID}, make(chan []byte, 1)
	for _, b := range []transport.Buffer{
		{MatchBits: call | requestBits, Options: transport.OpGet | transport.ManageRemote | transport.Truncate, Data: text},
		{MatchBits: call | answerBits, Options: transport.OpPut, Threshold: 1, Data: make([]byte, maxAnswer), Handler: func(e *transport.Event) {
			answered <- e.Data
		}},
	} {
		b.Portal, b.From = portal, from
		id, err := r.Node.Attach(b)
		if err != nil {
			return err
		}
		defer r.Node.Unlink(id) //nolint:errcheck // it may have been used up
	}
	// The NID that the user named is the one that is known to work.
	if _, err := r.Node.Put(ctx, transport.Request{Target: from, OnlyTarget: true, Portal: portal, MatchBits: call | callBits, HdrData: r.Token}); err != nil {
		return err
	}
	select {
	case text := <-answered:
		return json.Unmarshal(text, answer)
	case <-ctx.Done():
		return fmt.Errorf("waiting for the member's answer: %w", ctx.Err())
	}
}
