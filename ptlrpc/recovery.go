package ptlrpc

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
)

// longestPause bounds the time between rounds of reconnecting.
const longestPause = 16 * time.Second

// A reconnection is shared by the calls that wait for it.
type reconnection struct {
	done chan struct{}
	err  error
}

// recover returns once there is a later session than failed, or it is time to give up.
func (c *Client) recover(ctx context.Context, failed *session, resends int, giveUp time.Time) error {
	ctx, cancel := context.WithDeadline(ctx, giveUp)
	defer cancel()
	why := errors.New("it did not recover in time")
	// The pauses also keep a server that fails at once from being flooded.
	for round := resends; ; round++ {
		if round > 0 {
			select {
			case <-time.After(min(time.Second<<min(round-1, 8), longestPause)):
			case <-c.ctx.Done():
				return c.Err()
			case <-ctx.Done():
			}
		}
		if ctx.Err() != nil {
			return fmt.Errorf("%w (%w)", why, ctx.Err())
		}
		r := c.startReconnection(failed)
		if r == nil {
			return c.Err()
		}
		select {
		case <-r.done:
			if c.ctx.Err() != nil || r.err == nil {
				return c.Err()
			}
			if why = fmt.Errorf("reconnecting: %w", r.err); errors.Is(why, transport.ErrClosed) {
				return why
			}
		case <-ctx.Done():
		}
	}
}

// startReconnection returns the reconnection that is under way, if need be a new
// one. It returns nil if failed has been replaced, or the client has ended.
func (c *Client) startReconnection(failed *session) *reconnection {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.reconnect == nil && c.session.Load() == failed && c.ctx.Err() == nil {
		r := &reconnection{done: make(chan struct{})}
		c.reconnect = r
		go func() {
			r.err = c.replace(failed)
			c.mu.Lock()
			c.reconnect = nil
			c.mu.Unlock()
			close(r.done)
		}()
	}
	return c.reconnect
}

// replace connects again, and finds out whether the server still knows the client.
func (c *Client) replace(last *session) error {
	// Disconnect does not cut this short, since the server would keep the new
	// connection and the client would never learn its handle.
	s, reply, err := c.connectToAny(context.Background(), last)
	if err != nil {
		return err
	}
	c.mu.Lock()
	uncommitted := c.transno > reply.Body.LastCommitted
	c.mu.Unlock()
	var lost error
	switch {
	case s.flags&rpcwire.OpRecovering != 0:
		// The server's recovery, and so every other client, waits for this ping.
		done := &Request{Opcode: rpcwire.OBDPing, Edit: func(m *rpcwire.Message) {
			m.Body.Flags |= rpcwire.FlagRequestReplayDone | rpcwire.FlagLockReplayDone
		}}
		if _, err := c.attempt(context.Background(), s, done, newIDs(done), new(Reply)); err != nil {
			return fmt.Errorf("ending the recovery: %w", err)
		}
		if uncommitted || c.tookLocks.Load() {
			lost = fmt.Errorf("%w: it restarted, and the client does not replay its locks or uncommitted changes", ErrEvicted)
		}
	case s.flags&rpcwire.OpReconnect != 0 && s.handle == last.handle:
		// With another handle, the server knows only a connect whose reply was lost.
	case last.flags&rpcwire.OpReplayable != 0 || c.tookLocks.Load():
		lost = ErrEvicted
	default:
		// An MGS forgets its clients whenever it moves, and this one had nothing there.
		c.count(&c.stats.Evictions)
	}
	if lost != nil {
		c.count(&c.stats.Evictions)
		c.abandon(s)
		c.stop(lost)
		return lost
	}
	c.count(&c.stats.Reconnects)
	c.adopt(s)
	last.end()
	c.outbox.wakeCallers()
	if c.ctx.Err() != nil {
		c.abandon(s)
	}
	return nil
}

func (c *Client) schedulePing() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.options.PingInterval < 0 || c.ctx.Err() != nil {
		return
	}
	c.pinger = time.AfterFunc(c.options.PingInterval, func() {
		if err := c.Ping(c.ctx); !errors.Is(err, transport.ErrClosed) {
			c.schedulePing()
		}
	})
}
