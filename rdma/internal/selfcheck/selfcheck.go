// Package selfcheck tests a device against itself: it connects two queue pairs
// and verifies all that o2iblnd will ask of them.
package selfcheck

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// A Step is one finished part of the check.
type Step struct {
	Name string
	Took time.Duration
	Err  error
}

const (
	maxWrite    = 1 << 20
	messageSize = 4096
	// rounds takes every ring, the send ring of up to 64 blocks included, round several times.
	rounds = 48
)

var errNotApplicable = errors.New("the step does not apply to this device")

type check struct {
	ctx      context.Context
	from, to *End
	random   *rand.ChaCha8
	window   verbs.Window // of the receiving end
	revoked  verbs.Remote // the window's last, which opened the start of that end's memory
	id       uint64       // of the last request
}

// Run checks the device that has an address. It stops at the first step that fails.
func Run(ctx context.Context, stack verbs.Stack, addr netip.Addr) (done []Step) {
	c := &check{ctx: ctx, from: &End{}, to: &End{}, random: rand.NewChaCha8([32]byte{})}
	defer func() { _ = c.close() }()
	for _, step := range []struct {
		name string
		run  func() error
	}{
		{"open the device and register memory", func() error { return c.open(stack, addr) }},
		{"connect two queue pairs", func() error { return Connect(ctx, c.from, c.to) }},
		{"sends, polled", func() error { return c.repeat(c.sends, Polled) }},
		{"sends, event-driven", func() error { return c.repeat(c.sends, EventDriven) }},
		{"sends past the 16-bit counters", c.wrapCounters},
		{"RDMA writes, polled", func() error { return c.repeat(c.write, Polled) }},
		{"RDMA writes, event-driven", func() error { return c.repeat(c.write, EventDriven) }},
		{"refuse a write with a revoked key", c.staleWrite},
		{"disconnect and release", c.disconnect},
	} {
		start := time.Now()
		err := step.run()
		if err == errNotApplicable {
			continue
		}
		if done = append(done, Step{step.name, time.Since(start), err}); err != nil {
			break
		}
	}
	return done
}

func (c *check) open(stack verbs.Stack, addr netip.Addr) error {
	for _, end := range []**End{&c.from, &c.to} {
		e, err := NewEnd(stack, addr)
		if err != nil {
			return err
		}
		*end = e
	}
	return nil
}

func (c *check) close() error { return errors.Join(c.from.Close(), c.to.Close()) }

func (c *check) repeat(f func(round int, mode Mode) error, mode Mode) error {
	for round := range rounds {
		if err := f(round, mode); err != nil {
			return fmt.Errorf("round %d: %w", round, err)
		}
	}
	return nil
}

func (c *check) nextID() uint64 {
	c.id++
	return c.id
}

func (c *check) fill(b []byte) []byte {
	_, _ = c.random.Read(b)
	return b
}

// exchange posts a batch, of which only the last is signalled, and verifies that
// its sends arrive. They land in the second half of the receiver's memory.
func (c *check) exchange(batch []verbs.Send, mode Mode) error {
	var recvs []verbs.Recv
	var sent [][]byte
	for i := range batch {
		batch[i].ID, batch[i].Key = c.nextID(), c.from.Region.Key()
		if batch[i].Op == verbs.OpSend {
			buffer := c.to.Memory[maxWrite+i*messageSize:][:messageSize]
			recvs = append(recvs, verbs.Recv{ID: c.nextID(), Key: c.to.Region.Key(), Data: buffer})
			sent = append(sent, batch[i].Data)
		}
	}
	last := &batch[len(batch)-1]
	last.Signal = true
	if err := c.to.QP.PostRecv(recvs); err != nil {
		return err
	}
	if mode == EventDriven {
		if err := c.from.CQ.Arm(); err != nil {
			return err
		}
	}
	if err := c.from.QP.PostSend(batch); err != nil {
		return err
	}
	if mode == EventDriven { // even if a poll would do, so that a lost event shows
		if err := c.from.wait(c.ctx); err != nil {
			return err
		}
	}
	if _, err := c.from.Expect(c.ctx, mode, last.ID); err != nil {
		return fmt.Errorf("sender: %w", err)
	}
	for i, r := range recvs {
		got, err := c.to.Expect(c.ctx, mode, r.ID)
		if err != nil {
			return fmt.Errorf("receiver: %w", err)
		}
		if int(got.Bytes) != len(sent[i]) || !bytes.HasPrefix(r.Data, sent[i]) {
			return fmt.Errorf("a message of %d bytes arrived as %d bytes, or changed", len(sent[i]), got.Bytes)
		}
	}
	return nil
}

// sends moves a batch of messages, inline and not, whose sizes straddle the
// edges of queue entries.
func (c *check) sends(round int, mode Mode) error {
	sizes := []int{0, 1, 12, 13, 44, 45, 108, 109, 172, 173, MaxInline, MaxInline + 1, 1025, messageSize}
	batch := make([]verbs.Send, 1+round%7)
	for i := range batch {
		size := sizes[(3*round+i)%len(sizes)]
		batch[i] = verbs.Send{Data: c.fill(c.from.Memory[i*messageSize:][:size]), Inline: size <= MaxInline && (round+i)%3 > 0}
	}
	return c.exchange(batch, mode)
}

// wrapCounters sends until the counters that an mlx5 adapter shares with us have
// wrapped. Soft-RoCE has none.
func (c *check) wrapCounters() error {
	if c.from.Device.Info().Driver != "mlx5" {
		return errNotApplicable
	}
	batch := make([]verbs.Send, QueueDepth-1)
	for sent := 0; sent <= 1<<16; sent += len(batch) {
		for i := range batch {
			batch[i] = verbs.Send{Data: c.fill(c.from.Memory[i*messageSize:][:8])}
		}
		if err := c.exchange(batch, Polled); err != nil {
			return fmt.Errorf("after %d messages: %w", sent, err)
		}
	}
	return nil
}

// write does what a bulk transfer does: grant, write, announce and revoke.
func (c *check) write(round int, mode Mode) (err error) {
	if c.window == nil {
		if c.window, err = c.to.QP.NewWindow(); err != nil {
			return err
		}
	}
	size := []int{1, 100, MaxInline, 4097, 3 * 4096, 20000}[round%6]
	offset := (rounds - 1 - round) * 61
	if round == 0 {
		size, offset = maxWrite, 0
	}
	// Beyond the largest sink lie the receive buffers, which may change.
	around := c.to.Memory[:min(offset+size+64, maxWrite)]
	clear(around)
	source := c.fill(c.from.Memory[:size])
	if c.revoked, err = c.window.Aim(around[offset:][:size], c.to.Region.Key()); err != nil {
		return err
	}
	if err := c.turnWindow(verbs.OpGrant, mode); err != nil {
		return fmt.Errorf("grant a key: %w", err)
	}
	err = c.exchange([]verbs.Send{
		{Op: verbs.OpWrite, Data: source, Remote: c.revoked, Inline: size <= MaxInline && mode == Polled},
		{Data: []byte("done"), Inline: true},
	}, mode)
	if err != nil {
		return err
	}
	if err := c.turnWindow(verbs.OpRevoke, mode); err != nil {
		return fmt.Errorf("revoke a key: %w", err)
	}
	want := make([]byte, len(around))
	if copy(want[offset:], source); !bytes.Equal(around, want) {
		return fmt.Errorf("a write of %d bytes stored the wrong ones", size)
	}
	return nil
}

func (c *check) turnWindow(op verbs.Op, mode Mode) error {
	if err := c.to.QP.PostSend([]verbs.Send{{ID: c.nextID(), Op: op, Window: c.window, Signal: true}}); err != nil {
		return err
	}
	_, err := c.to.Expect(c.ctx, mode, c.id)
	return err
}

func (c *check) staleWrite() error {
	c.to.Memory[0] = 0
	err := c.exchange([]verbs.Send{{Op: verbs.OpWrite, Data: []byte{1}, Inline: true, Remote: c.revoked}}, EventDriven)
	switch {
	case err == nil || c.to.Memory[0] != 0:
		return errors.New("the write was allowed")
	case errors.Is(err, verbs.RemoteAccess):
		return nil
	}
	return err
}

func (c *check) disconnect() error {
	if err := c.from.Conn.Disconnect(); err != nil {
		return err
	}
	select {
	case <-c.to.Conn.Done():
		return c.close()
	case <-c.ctx.Done():
		return fmt.Errorf("the other end was not told: %w", context.Cause(c.ctx))
	}
}
