package ptlrpc

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/transport"
)

var errReplaced = lostError{errors.New("the connection was replaced")}

// wait returns once the outcome is known, and the node has given everything back.
//
// A timer and a wide select would cost more than the rest of a quick RPC. So the caller
// first sleeps without them, until the reply comes or the client's outbox wakes it.
func (a *attempt) wait(ctx context.Context, s *session) error {
	switch canceled := ctx.Done(); {
	case s.hasEnded():
	case canceled == nil:
		<-a.wake
	default:
		select {
		case <-a.wake:
		case <-canceled:
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.settled() {
		a.waitForDeadline(ctx, s)
	}
	a.close()
	return a.err
}

// waitForDeadline returns once the attempt has settled. It needs the lock.
func (a *attempt) waitForDeadline(ctx context.Context, s *session) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for a.attachSpare(); !a.settled(); {
		a.mu.Unlock()
		var err error
		select {
		case <-a.wake:
		case <-timer.C:
		case <-s.ended:
			err = errReplaced
		case <-ctx.Done():
			err = fmt.Errorf("no reply: %w", ctx.Err())
		}
		a.mu.Lock()
		switch left := a.allowed + latency - time.Since(a.started); { // early replies move the deadline
		case err != nil:
			a.fail(err)
		case left > 0:
			timer.Reset(left)
		case a.answered:
			a.fail(fmt.Errorf("%w: the reply came, but %d of %d pieces did not move", ErrBulk, a.missing, len(a.pieces)))
		default:
			a.fail(lostError{fmt.Errorf("no reply in %v: %w", a.allowed+latency, transport.ErrTimeout)})
		}
	}
}

func (a *attempt) wakeCaller() {
	select {
	case a.wake <- struct{}{}:
	default:
	}
}

// close takes back what the node still has, and waits until it has let go. It needs the lock.
func (a *attempt) close() {
	if a.waiting = false; a.lent > 0 {
		a.node.Cancel(&a.put)
		for _, id := range a.attached {
			_ = a.node.Unlink(id) // a buffer that has been used has unlinked itself
		}
	}
	for a.lent > 0 {
		a.mu.Unlock()
		<-a.wake
		a.mu.Lock()
	}
}
