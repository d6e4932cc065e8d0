package bench

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// ErrNoResponder means that a target answers pings but does not run Serve.
var ErrNoResponder = errors.New("it does not run lnet serve")

// greetResponders checks each target. Only nodes of this project are sent
// anything but a ping.
func (r *run) greetResponders(ctx context.Context, node *transport.Node) {
	errs := make([]error, len(r.spec.Targets))
	var all sync.WaitGroup
	for i, target := range r.spec.Targets {
		if r.absent[target] != nil {
			continue
		}
		all.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, r.spec.Timeout)
			defer cancel()
			errs[i] = greetResponder(ctx, node, r.spec, r.spec.pathTo(target))
		})
	}
	all.Wait()
	for i, target := range r.spec.Targets {
		if errs[i] != nil {
			r.absent[target] = errs[i]
		}
	}
}

func greetResponder(ctx context.Context, node *transport.Node, spec *Spec, r transport.Request) error {
	target := r.Target.NID
	info, err := node.PingWith(ctx, transport.PingRequest{Target: r.Target, Source: r.Source})
	switch {
	case err != nil || spec.Op == Ping:
		return err
	case !info.Native:
		return fmt.Errorf("%s is a kernel node: %w; load lnet_selftest there and use --selftest", target, ErrNoResponder)
	}
	r.Portal, r.MatchBits, r.Repeatable, r.Data = controlPortal, greetingBits, true, make([]byte, len(greeting()))
	if spec.Verify {
		r.MatchBits = prepareBits
	}
	length, err := node.Get(ctx, r)
	version, ours := bytes.CutPrefix(r.Data[:length], []byte(greetingMagic))
	switch {
	case errors.Is(err, transport.ErrTimeout), err == nil && (!ours || len(version) != 2):
		return fmt.Errorf("%s answers pings but not benchmarks: %w", target, ErrNoResponder)
	case err != nil:
		return err
	case binary.LittleEndian.Uint16(version) != protocolVersion:
		return fmt.Errorf("%s speaks version %d of the benchmark protocol, and this build version %d; run the same release at both ends",
			target, binary.LittleEndian.Uint16(version), protocolVersion)
	}
	return nil
}

// nativeLoad is PUTs to, or GETs from, a Responder; or pings of any node.
type nativeLoad struct {
	node    *transport.Node
	spec    *Spec
	op      Op
	run     uint64
	memory  *transport.Memory
	pattern []byte
}

func newNativeLoad(node *transport.Node, spec *Spec, op Op) (workload, error) {
	l := &nativeLoad{node: node, spec: spec, op: op, run: rand.Uint64()&^kindMask | verifiedBits}
	var err error
	switch {
	case op == Put:
		if l.memory, err = node.Alloc(spec.Size + maxShift); err == nil {
			l.pattern = l.memory.Bytes()
		}
	case op == Get && spec.Verify:
		l.pattern = make([]byte, spec.Size+maxShift)
	default: // one sink for all, since nobody reads it
		l.memory, err = node.AllocPeerWritable(max(spec.Size, pingSink))
	}
	if err != nil {
		return nil, err
	}
	fillPattern(l.pattern)
	return l, nil
}

// pingSink is what a kernel's discovery asks for.
const pingSink = 272

func (l *nativeLoad) close() error {
	if l.memory == nil {
		return nil
	}
	return l.memory.Free()
}

type nativeCaller struct {
	load *nativeLoad
	op   transport.Op
}

func (l *nativeLoad) newCaller(path transport.Request, done func(error)) caller {
	c := &nativeCaller{load: l}
	r := &c.op.Request
	*r = path
	r.Portal, r.Ack, r.Repeatable, r.Exact = dataPortal, true, true, l.op == Get
	switch {
	case l.op == Ping:
		r.Portal, r.MatchBits, r.Data = wire.PingPortal, wire.PingMatchBits, l.memory.Bytes()
	case l.op == Get && l.spec.Verify:
		r.MatchBits, r.Data = sourceBits, make([]byte, l.spec.Size)
	case l.op == Get:
		r.MatchBits, r.Data = sourceBits, l.memory.Bytes()[:l.spec.Size]
	case l.spec.Verify:
		r.MatchBits = l.run
	default:
		r.MatchBits, r.Data = sinkBits, l.pattern[:l.spec.Size]
	}
	c.op.Done = func(op *transport.Op) { done(c.judge(op)) }
	return c
}

func (c *nativeCaller) start(sequence int64) error {
	l := c.load
	if l.spec.Verify {
		shift := shiftOf(uint64(sequence))
		c.op.HdrData = uint64(sequence)
		if l.op == Put {
			c.op.Data = l.pattern[shift : shift+l.spec.Size]
		} else {
			c.op.Offset = uint32(shift)
			clear(c.op.Data) // what an earlier message left must not pass for this one's
		}
	}
	if l.op == Put {
		return l.node.StartPut(&c.op)
	}
	return l.node.StartGet(&c.op)
}

func (c *nativeCaller) cancel() { c.load.node.Cancel(&c.op) }

func (c *nativeCaller) judge(op *transport.Op) error {
	l := c.load
	switch {
	case op.Err != nil || l.op == Ping:
		return op.Err
	case op.Length != l.spec.Size:
		return fmt.Errorf("%d of %d bytes moved", op.Length, l.spec.Size)
	case l.op == Get && l.spec.Verify:
		if offset := firstDifference(op.Data, l.pattern[op.Offset:]); offset >= 0 {
			return &VerifyError{op.Target.NID, int64(op.HdrData), offset}
		}
	}
	return nil
}

func (l *nativeLoad) audit(r transport.Request) error {
	if l.op != Put {
		return nil
	}
	r.Portal, r.MatchBits, r.Data = controlPortal, faultsBits, make([]byte, maxFaults*faultSize)
	r.Repeatable, r.Timeout = true, l.spec.Timeout
	length, err := l.node.Get(context.Background(), r)
	if err != nil {
		return fmt.Errorf("asking for the outcome of verification: %w", err)
	}
	le := binary.LittleEndian
	for fault := range slices.Chunk(r.Data[:length-length%faultSize], faultSize) {
		if le.Uint64(fault) == l.run {
			return &VerifyError{r.Target.NID, int64(le.Uint64(fault[8:])), int(le.Uint64(fault[16:]))}
		}
	}
	return nil
}
