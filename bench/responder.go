package bench

import (
	"encoding/binary"
	"errors"
	"slices"
	"sync"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// verifiedBuffers is how many PUTs a responder checks at once. More wait their turn.
	verifiedBuffers = 8
	// maxReserved is how many clients also have a buffer of their own, since one that
	// stalls in the middle of its PUTs can hold all the others.
	maxReserved = 128
)

// A verifier is one buffer for verified PUTs.
type verifier struct {
	data []byte
	id   transport.BufferID
	// client is the only node that may use it, or zero, and hop is the way it comes by.
	client, hop wire.NID
	withdrawn   bool
}

// A Responder makes a node a target of Run. It uses portals 62 and 63, and 2 MiB of
// Memory, of which peers may write the half that is never read.
type Responder struct {
	node         *transport.Node
	sink, source *transport.Memory
	attached     sync.WaitGroup

	mu       sync.Mutex
	closed   bool
	common   []*verifier
	reserved []*verifier // the oldest first
	buffers  map[transport.BufferID]struct{}
	faults   []byte
	faultsID transport.BufferID
	onPut    func(*transport.Event)
}

// Serve answers benchmarks on node until Close, or until the node closes.
func Serve(node *transport.Node) (*Responder, error) {
	r := &Responder{node: node, buffers: make(map[transport.BufferID]struct{})}
	r.onPut = r.verify
	if err := r.open(); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func (r *Responder) open() (err error) {
	if r.sink, err = r.node.AllocPeerWritable(wire.MTU); err != nil {
		return err
	}
	if r.source, err = r.node.Alloc(patternSize); err != nil {
		return err
	}
	fillPattern(r.source.Bytes())
	const put, get = transport.OpPut | transport.ManageRemote, transport.OpGet | transport.ManageRemote | transport.Truncate
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range []transport.Buffer{
		{Portal: dataPortal, MatchBits: sinkBits, Options: put, Data: r.sink.Bytes()},
		{Portal: dataPortal, MatchBits: sourceBits, Options: get, Data: r.source.Bytes()},
		{Portal: controlPortal, MatchBits: greetingBits, Options: get, Data: greeting()},
		{Portal: controlPortal, MatchBits: prepareBits, Options: get, Data: greeting(), Handler: r.prepare},
	} {
		if _, err := r.attach(b); err != nil {
			return err
		}
	}
	return errors.Join(r.publishFaults(), r.node.SetLazyFor(dataPortal, verifiedBits, ^uint64(kindMask)))
}

// attach posts a buffer that Close will withdraw.
func (r *Responder) attach(b transport.Buffer) (transport.BufferID, error) {
	if r.closed {
		return transport.BufferID{}, transport.ErrClosed
	}
	id, err := r.node.Attach(b)
	if err == nil {
		r.buffers[id] = struct{}{}
	}
	return id, err
}

// prepare posts the buffers for verified PUTs, which most nodes never need.
func (r *Responder) prepare(e *transport.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e.Kind != transport.EventGet {
		return
	}
	for len(r.common) < verifiedBuffers {
		v := &verifier{data: make([]byte, wire.MTU)}
		r.common = append(r.common, v)
		r.postVerified(v)
	}
	v := &verifier{client: e.Initiator.NID, hop: e.Sender.NID}
	if i := slices.IndexFunc(r.reserved, func(old *verifier) bool { return old.client == v.client }); i >= 0 {
		v = r.reserved[i]
		r.reserved = append(slices.Delete(r.reserved, i, i+1), v)
		return
	}
	if len(r.reserved) == maxReserved {
		r.withdrawOne()
	}
	v.data, r.reserved = make([]byte, wire.MTU), append(r.reserved, v)
	r.postVerified(v)
}

// withdrawOne takes away the oldest reserved buffer of the last hop that has the most.
func (r *Responder) withdrawOne() {
	held := make(map[wire.NID]int)
	for _, v := range r.reserved {
		held[v.hop]++
	}
	v := slices.MaxFunc(r.reserved, func(a, b *verifier) int { return held[a.hop] - held[b.hop] })
	r.reserved = slices.DeleteFunc(r.reserved, func(other *verifier) bool { return other == v })
	v.withdrawn = true
	_ = r.node.Unlink(v.id) // it may have just been used up
}

// postVerified puts the common buffers first, so that the reserved ones are seldom
// touched, and take no real memory.
func (r *Responder) postVerified(v *verifier) {
	if v.withdrawn {
		return
	}
	var err error
	v.id, err = r.attach(transport.Buffer{
		Portal: dataPortal, MatchBits: verifiedBits, IgnoreBits: ^uint64(kindMask),
		From: wire.ProcessID{NID: v.client}, Before: !v.client.IsValid(),
		Options: transport.OpPut, Threshold: 1, Data: v.data, Handler: r.onPut, Tag: v,
	})
	if err == nil { // otherwise the responder or its node has closed
		r.attached.Add(1)
	}
}

// verify runs before the PUT's ACK leaves, so a fault is on record by the time
// that the client asks.
func (r *Responder) verify(e *transport.Event) {
	defer r.attached.Done()
	offset := -1
	if e.Kind == transport.EventPut && e.Err == nil {
		offset = firstDifference(e.Data, r.source.Bytes()[shiftOf(e.HdrData):])
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.buffers, e.Buffer)
	if offset >= 0 {
		r.recordFault(e.MatchBits, e.HdrData, offset)
	}
	r.postVerified(e.Tag.(*verifier))
}

// recordFault keeps the first fault of each of the latest runs that had one.
func (r *Responder) recordFault(run, sequence uint64, offset int) {
	le := binary.LittleEndian
	for fault := range slices.Chunk(r.faults, faultSize) {
		if le.Uint64(fault) == run {
			return
		}
	}
	kept := slices.Clone(r.faults[max(0, len(r.faults)-(maxFaults-1)*faultSize):])
	r.faults = le.AppendUint64(le.AppendUint64(le.AppendUint64(kept, run), sequence), uint64(offset))
	_ = r.publishFaults() // fails only once closed
}

// publishFaults replaces the buffer, since a GET may be reading the old one.
func (r *Responder) publishFaults() (err error) {
	old := r.faultsID
	r.faultsID, err = r.attach(transport.Buffer{
		Portal: controlPortal, MatchBits: faultsBits, Before: true, Data: r.faults,
		Options: transport.OpGet | transport.ManageRemote | transport.Truncate,
	})
	delete(r.buffers, old)
	_ = r.node.Unlink(old) // the first time there is none
	return err
}

// Close withdraws the responder's buffers and frees its memory. If a transfer is
// still using that, the memory stays and the error wraps transport.ErrInFlight;
// that cannot happen once the node has closed.
func (r *Responder) Close() (err error) {
	r.mu.Lock()
	r.closed = true
	// These fail only where there is nothing left to undo.
	_ = r.node.SetLazy(dataPortal, false)
	for id := range r.buffers {
		_ = r.node.Unlink(id)
	}
	r.mu.Unlock()
	r.attached.Wait()
	for _, memory := range []*transport.Memory{r.sink, r.source} {
		if memory != nil {
			err = errors.Join(err, memory.Free())
		}
	}
	return err
}
