package xfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"syscall"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// leastPatience is the shortest wait for an ACK before a chunk counts as lost.
	leastPatience = 3 * time.Second
	// goneAfter is how long a receiver must refuse connections to count as dead.
	goneAfter = time.Second
	// readAhead is the chunks that are read before they can be sent. More would leave the cache.
	readAhead = 2
)

// outgoing is one buffer of the sender, and the chunk in it.
type outgoing struct {
	op      transport.Op
	buffer  []byte
	started time.Time
}

type sender struct {
	Options
	node    *transport.Node
	to      transport.Request
	session uint64
	mail    mailbox
	result  Result

	inbox    chan letter
	failures chan error
	// A buffer goes from idle to empty, through the reader to filled, and through the node
	// to finished. Each channel has room for all of them.
	empty, filled, finished chan *outgoing
	idle                    []*outgoing // the last was used last, and is the likeliest to be in the cache
	reading                 int         // the buffers from empty to filled
	inputEnded              chan error
	end                     message // the reader's until inputEnded

	status       message // what each tick sends
	next, window uint64
	flying       map[*outgoing]bool
	failed       []*outgoing // to be sent again at the next tick
	pace         pace
	patience     time.Duration
	quiet, stuck silence
	lastFailure  error // since the receiver was last heard
}

// Send sends source to the Receive at target, and succeeds only once that has
// verified and kept all of it. After a failure, one Read may still be under way.
func Send(ctx context.Context, node *transport.Node, target wire.ProcessID, source Source, o Options) (Result, error) {
	s := &sender{
		Options: o, node: node, to: transport.Request{Target: target}, session: rand.Uint64(),
		inbox: make(chan letter, mailSlots), failures: make(chan error, 1),
		flying: map[*outgoing]bool{}, patience: firstPatience(o),
	}
	s.mail = mailbox{node: node, deliver: s.deliver, failed: func(err error) { offer(s.failures, err) }}
	if err := s.mail.open(); err != nil {
		return Result{}, err
	}
	defer s.mail.close()
	connectTimeout := cmp.Or(source.ConnectTimeout, o.timeout())
	if err := s.identify(ctx, connectTimeout); err != nil {
		return Result{}, err
	}
	err := s.propose(ctx, source.Size, connectTimeout)
	if err == nil {
		err = s.transfer(ctx, source)
	}
	if err == nil || s.result.Peer.IsValid() || ctx.Err() != nil {
		s.leave(ctx, err)
	}
	return s.result, err
}

func firstPatience(o Options) time.Duration { return max(o.timeout()/4, leastPatience) }

func (s *sender) deliver(m message, back transport.Request) {
	if m.session == s.session && (m.version != version || !m.kind.fromSender()) {
		offer(s.inbox, letter{m, back})
	}
}

// identify keeps everything but a ping away from a kernel.
func (s *sender) identify(ctx context.Context, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	// With one rail there is no other way to try, and a refusal is logged each time.
	answer, err := s.node.PingWith(ctx, transport.PingRequest{Target: s.to.Target, NoResend: len(s.node.NIDs()) == 1})
	if err == nil && !answer.Native {
		return fmt.Errorf("%s is a kernel's LNet, or another that is not 'lnet recv'; it was only pinged", s.to.Target.NID)
	}
	return err
}

// propose repeats the offer until it is granted.
func (s *sender) propose(ctx context.Context, size int64, timeout time.Duration) error {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	s.status = message{kind: kindOffer, session: s.session, bytes: size}
	s.mail.post(s.to, s.status)
	for {
		select {
		case <-ctx.Done():
			return errInterrupted
		case s.lastFailure = <-s.failures:
		case m := <-s.inbox:
			if err := s.refusal(m.message, "refused the transfer"); err != nil || m.kind == kindGrant {
				s.window = m.chunks
				return err
			}
		case <-ticker.C:
			if s.quiet.exceeds(timeout) {
				return cmp.Or(s.lastFailure, fmt.Errorf("%s answers a ping but not a transfer; run 'lnet recv' there", s.to.Target.NID))
			}
			s.mail.post(s.to, s.status)
		}
	}
}

func (s *sender) refusal(m message, verb string) error {
	switch {
	case m.version != version:
		return fmt.Errorf("%s speaks version %d of the transfer protocol, and this program version %d; use the same release on both ends",
			s.to.Target.NID, m.version, version)
	case m.kind == kindRefuse:
		return fmt.Errorf("%s %s: %s", s.to.Target.NID, verb, m.text)
	}
	return nil
}

func (s *sender) transfer(ctx context.Context, source Source) error {
	s.result.Peer, s.status.kind = s.to.Target.NID, kindPoll
	s.heard()
	buffers, free := allocate(s.node)
	s.empty, s.filled, s.finished = make(chan *outgoing, len(buffers)), make(chan *outgoing, len(buffers)), make(chan *outgoing, len(buffers))
	s.pace = pace{depth: firstDepth, rails: len(s.node.NIDs()), most: len(buffers)}
	s.inputEnded = make(chan error, 1)
	for _, buffer := range buffers {
		c := &outgoing{buffer: buffer}
		c.op.Done = func(*transport.Op) { s.finished <- c }
		s.idle = append(s.idle, c)
	}
	stopped := make(chan struct{})
	go func() {
		s.inputEnded <- s.read(source, stopped)
		<-stopped
		free()
	}()
	start := time.Now()
	s.report(0, source.Size)
	err := s.run(ctx, source.Size)
	s.result.Elapsed = time.Since(start)
	for c := range s.flying {
		s.node.Cancel(&c.op)
	}
	for range s.flying {
		<-s.finished
	}
	close(stopped)
	return err
}

// read makes a chunk of each Read, so that a slow pipe's data leaves at once.
func (s *sender) read(source io.Reader, stopped <-chan struct{}) error {
	digest := xxhash.New()
	for {
		var c *outgoing
		select {
		case c = <-s.empty:
		case <-stopped:
			return errInterrupted
		}
		n, err := source.Read(c.buffer)
		if n > 0 {
			_, _ = digest.Write(c.buffer[:n]) // it never fails
			c.op.Request = transport.Request{
				Target: s.to.Target, Portal: chunkPortal, MatchBits: s.session, HdrData: s.end.chunks,
				Data: c.buffer[:n], Ack: true, Repeatable: true,
			}
			s.end.chunks++
			s.end.bytes += int64(n)
			s.filled <- c
		} else {
			s.empty <- c
		}
		if err == io.EOF {
			s.end.kind, s.end.session, s.end.digest = kindEnd, s.session, digest.Sum64()
			return nil
		} else if err != nil {
			return err
		}
	}
}

func (s *sender) run(ctx context.Context, size int64) error {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for {
		for ; s.reading < readAhead && len(s.idle) > 0; s.reading++ {
			s.empty <- s.idle[len(s.idle)-1]
			s.idle = s.idle[:len(s.idle)-1]
		}
		var sendable chan *outgoing
		if s.next < s.window && len(s.flying)+len(s.failed) < s.pace.depth {
			sendable = s.filled
		}
		select {
		case <-ctx.Done():
			return errInterrupted
		case c := <-sendable:
			s.next++
			s.reading--
			s.start(c)
		case c := <-s.finished:
			s.landed(c)
		case err := <-s.inputEnded:
			if err != nil {
				return err
			}
			s.status = s.end
			s.mail.post(s.to, s.status)
		case s.lastFailure = <-s.failures:
		case m := <-s.inbox:
			s.heard()
			if err := s.refusal(m.message, "ended the transfer"); err != nil {
				return err
			} else if m.kind == kindDone {
				return s.confirm(m.message)
			}
			s.window = max(s.window, m.chunks)
		case <-ticker.C:
			if err := s.tick(); err != nil {
				return err
			}
			s.report(s.result.Bytes, size)
		}
	}
}

func (s *sender) start(c *outgoing) {
	c.started, c.op.Timeout = time.Now(), s.patience
	if err := s.node.StartPut(&c.op); err != nil {
		s.lastFailure, s.failed = err, append(s.failed, c)
	} else {
		s.flying[c] = true
	}
}

func (s *sender) landed(c *outgoing) {
	delete(s.flying, c)
	if err := c.op.Err; err != nil {
		if errors.Is(err, transport.ErrTimeout) && c.op.Timeout == s.patience {
			s.patience, s.pace.depth = min(2*s.patience, max(s.timeout(), leastPatience)), leastDepth
		}
		s.lastFailure, s.failed = err, append(s.failed, c)
		return
	}
	took := time.Since(c.started)
	s.pace.acknowledged(len(c.op.Data), took)
	if took < slowAck {
		s.patience = firstPatience(s.Options)
	}
	s.result.Bytes += int64(len(c.op.Data))
	s.stuck.reset()
	s.heard()
	s.idle = append(s.idle, c)
}

func (s *sender) heard() {
	s.quiet.reset()
	s.lastFailure = nil
}

func (s *sender) tick() error {
	if len(s.flying)+len(s.failed) == 0 {
		s.stuck.reset()
	}
	nid, timeout := s.to.Target.NID, s.timeout()
	silent, stuck := s.quiet.exceeds(timeout), s.stuck.exceeds(timeout)
	switch lately := time.Duration(s.quiet) < min(goneAfter, timeout/2); {
	case time.Duration(s.quiet) >= goneAfter && isGone(s.lastFailure):
		return fmt.Errorf("the receiver has gone: %w", s.lastFailure)
	case silent && s.lastFailure != nil:
		return fmt.Errorf("nothing came from %s for %v: %w", nid, timeout, s.lastFailure)
	case silent:
		return fmt.Errorf("nothing came from %s for %v", nid, timeout)
	case stuck && lately:
		return fmt.Errorf("%s gets small messages but no data has reached it for %v; check that the MTU is the same all the way", nid, timeout)
	}
	again := s.failed
	s.failed = nil
	for _, c := range again {
		s.start(c)
	}
	s.mail.post(s.to, s.status)
	return nil
}

func isGone(err error) bool {
	failure, ok := errors.AsType[*transport.Error](err)
	return ok && (failure.Status == lnd.Rejected || errors.Is(err, syscall.ECONNREFUSED))
}

func (s *sender) confirm(m message) error {
	if s.status.kind != kindEnd || m.bytes != s.status.bytes || m.digest != s.status.digest {
		return fmt.Errorf("%s confirmed other data than was sent", s.to.Target.NID)
	}
	s.result.Bytes, s.result.Digest = m.bytes, m.digest
	return nil
}

// leave lets the receiver end at once, and tells it of any failure.
func (s *sender) leave(ctx context.Context, failure error) {
	// A receiver that has just confirmed is alive, so its ACK is worth a longer wait.
	m, patience := message{kind: kindLeave, session: s.session}, lingerTime
	if failure != nil {
		m.text, patience = failure.Error(), partingTime
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
	defer cancel()
	r := envelope(s.to, m)
	r.Ack = true
	_, _ = s.node.Put(ctx, r) // else the receiver ends after a silence
}
