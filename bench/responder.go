package bench

import (
	"encoding/binary"
	"errors"
	"slices"
	"sync"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// verifiedBuffers is how many PUTs a responder checks at once. More wait their turn.
const verifiedBuffers = 8

// A Responder makes a node a target of Run. It uses portals 62 and 63, and 2 MiB of
// Memory, of which peers may write the half that is never read.
type Responder struct {
	node         *transport.Node
	sink, source *transport.Memory
	attached     sync.WaitGroup

	mu       sync.Mutex
	closed   bool
	prepared bool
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
	return errors.Join(r.publishFaults(), r.node.SetLazy(dataPortal, true))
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
	if e.Kind != transport.EventGet || r.prepared {
		return
	}
	r.prepared = true
	for range verifiedBuffers {
		data := make([]byte, wire.MTU)
		r.postVerified(&data)
	}
}

func (r *Responder) postVerified(data *[]byte) {
	_, err := r.attach(transport.Buffer{
		Portal: dataPortal, MatchBits: verifiedBits, IgnoreBits: ^uint64(kindMask),
		Options: transport.OpPut, Threshold: 1, Data: *data, Handler: r.onPut, Tag: data,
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
	r.postVerified(e.Tag.(*[]byte))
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
