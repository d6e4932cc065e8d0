package xfer

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/lnetgo/lnetgo/transport"
)

// lingerTime is how long a receiver that has ended waits for a silent sender to
// ask how it went.
const lingerTime = 3 * time.Second

// grantSteps is the number of grants in which the window moves by its own width.
const grantSteps = 6

// A Sink takes the stream.
type Sink interface {
	io.Writer
	// Commit keeps what was written. It is called only if that is whole and verified.
	Commit() error
}

// incoming is one buffer of the receiver, and the chunk in it.
type incoming struct {
	buffer []byte
	id     transport.BufferID
	// A spare is used only while repeated or half-received chunks take up the others.
	spare bool

	number uint64
	data   []byte // nil unless a chunk came whole
	back   transport.Request
}

type letter struct {
	message
	back transport.Request
}

// A Receiver takes one transfer.
type Receiver struct {
	options Options
	node    *transport.Node
	mail    mailbox
	inbox   chan letter

	session uint64
	back    transport.Request // the way that the sender last came
	end     *message
	left    bool // the sender has
	quiet   silence
	result  Result

	order   sequencer[*incoming]
	granted uint64 // the limit that the sender was last told
	posted  map[*incoming]bool
	// A buffer goes from the node to arrived, and through the writer from ordered
	// to written. Each channel has room for all of them.
	arrived, ordered, written chan *incoming
	verify                    chan message
	verdict                   chan error
}

// Listen makes node hold offers for Receive. Close the Receiver afterwards.
func Listen(node *transport.Node, o Options) (*Receiver, error) {
	r := &Receiver{options: o, node: node, inbox: make(chan letter, mailSlots), posted: map[*incoming]bool{}}
	r.mail = mailbox{node: node, deliver: func(m message, back transport.Request) { offer(r.inbox, letter{m, back}) }}
	return r, r.mail.open()
}

// Close withdraws the Receiver from its node.
func (r *Receiver) Close() { r.mail.close() }

// Receive waits for a sender, however long, and takes its stream into sink. It
// may be called once. After a failure, one call of sink may still be under way.
func (r *Receiver) Receive(ctx context.Context, sink Sink) (Result, error) {
	size, err := r.awaitOffer(ctx)
	if err != nil {
		return Result{}, err
	}
	start := time.Now()
	r.options.report(0, size)
	err = r.transfer(ctx, sink, size)
	r.result.Elapsed = time.Since(start)
	r.linger(ctx, err)
	return r.result, err
}

func (r *Receiver) awaitOffer(ctx context.Context) (size int64, err error) {
	for {
		select {
		case <-ctx.Done():
			return 0, errInterrupted
		case l := <-r.inbox:
			if l.version == version && l.kind == kindOffer {
				r.session, r.back, r.result.Peer = l.session, l.back, l.back.Target.NID
				return max(l.bytes, -1), nil
			}
			r.mail.refuse(l.message, l.back, "the receiver was restarted, and knows nothing of it")
		}
	}
}

func (r *Receiver) transfer(ctx context.Context, sink Sink, size int64) error {
	buffers, free := allocate(r.node)
	r.order.width = len(buffers)
	all := append(buffers, heapBuffers(len(buffers))...)
	r.arrived, r.ordered, r.written = make(chan *incoming, len(all)), make(chan *incoming, len(all)), make(chan *incoming, len(all))
	r.verify, r.verdict = make(chan message, 1), make(chan error, 1)
	stopped := make(chan struct{})
	go func() {
		r.verdict <- r.write(sink, stopped)
		<-stopped
		free()
	}()
	defer close(stopped)
	defer r.withdraw()
	for i, buffer := range all {
		if err := r.attach(&incoming{buffer: buffer, spare: i >= len(buffers)}); err != nil {
			return err
		}
	}
	r.grant()
	return r.run(ctx, size)
}

// attach posts c for any one chunk. The latest goes first, as it is still in the cache.
func (r *Receiver) attach(c *incoming) (err error) {
	c.id, err = r.node.Attach(transport.Buffer{
		Portal: chunkPortal, MatchBits: r.session, Data: c.buffer, Options: transport.OpPut, Threshold: 1, Before: !c.spare,
		Handler: func(e *transport.Event) {
			if c.data = nil; e.Kind == transport.EventPut && e.Err == nil {
				c.number, c.data, c.back = e.HdrData, e.Data, e.Back()
			}
			r.arrived <- c
		},
	})
	if err == nil {
		r.posted[c] = true
	}
	return err
}

// withdraw returns once the node has let go of every buffer.
func (r *Receiver) withdraw() {
	for c := range r.posted {
		_ = r.node.Unlink(c.id) // its event may be on the way
	}
	for range r.posted {
		<-r.arrived
	}
}

func (r *Receiver) run(ctx context.Context, size int64) (err error) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for verifying := false; err == nil; {
		if !verifying && r.end != nil && r.order.done >= r.end.chunks {
			verifying = true
			r.verify <- *r.end
		}
		select {
		case <-ctx.Done():
			err = errInterrupted
		case c := <-r.arrived:
			err = r.take(c)
		case c := <-r.written:
			r.order.done++
			r.result.Bytes += int64(len(c.data))
			// Each grant wakes both sides, so the window moves in steps. A poll gets any rest.
			if err = r.attach(c); len(r.written) == 0 && r.order.limit()-r.granted >= uint64(r.order.width/grantSteps) {
				r.grant()
			}
		case l := <-r.inbox:
			if !r.read(l) {
				continue
			} else if r.left {
				err = fmt.Errorf("the sender gave up: %s", cmp.Or(l.text, "it did not say why"))
			} else {
				r.grant()
			}
		case <-ticker.C:
			if timeout := r.options.timeout(); r.quiet.exceeds(timeout) {
				err = fmt.Errorf("nothing came from %s for %v", r.result.Peer, timeout)
			}
			r.options.report(r.result.Bytes, size)
		case err := <-r.verdict:
			if err == nil {
				r.result.Digest = r.end.digest
			}
			return err
		}
	}
	return err
}

// take passes on the chunks that c puts in order.
func (r *Receiver) take(c *incoming) error {
	delete(r.posted, c)
	if c.data == nil {
		return r.attach(c)
	}
	r.back = c.back
	r.quiet.reset()
	if !r.order.add(c.number, c) {
		return r.attach(c)
	}
	for next, ok := r.order.pop(); ok; next, ok = r.order.pop() {
		r.ordered <- next
	}
	return nil
}

// read takes in a control message, and reports whether our sender wrote it.
func (r *Receiver) read(l letter) bool {
	if l.version != version || l.session != r.session {
		r.mail.refuse(l.message, l.back, "it is busy with one from "+r.result.Peer.String())
		return false
	} else if !l.kind.fromSender() {
		return false
	}
	r.back, r.left = l.back, l.kind == kindLeave
	r.quiet.reset()
	if l.kind == kindEnd && r.end == nil {
		r.end = &l.message
	}
	return true
}

func (r *Receiver) grant() {
	r.granted = r.order.limit()
	r.mail.post(r.back, message{kind: kindGrant, session: r.session, chunks: r.granted})
}

// write runs beside the rest, which must go on answering while the sink blocks.
func (r *Receiver) write(sink Sink, stopped <-chan struct{}) error {
	digest, total := xxhash.New(), int64(0)
	for {
		select {
		case <-stopped:
			return errInterrupted
		case c := <-r.ordered:
			_, _ = digest.Write(c.data) // it never fails
			total += int64(len(c.data))
			if _, err := sink.Write(c.data); err != nil {
				return err
			}
			r.written <- c
		case end := <-r.verify:
			if total != end.bytes || digest.Sum64() != end.digest {
				return fmt.Errorf("the data was damaged on the way: %d bytes with xxhash %016x were sent, and %d with %016x came",
					end.bytes, end.digest, total, digest.Sum64())
			}
			return sink.Commit()
		}
	}
}

// linger tells the sender how the transfer ended, until it has heard.
func (r *Receiver) linger(ctx context.Context, failure error) {
	last := message{kind: kindDone, session: r.session, bytes: r.result.Bytes, digest: r.result.Digest}
	if failure != nil {
		last = message{kind: kindRefuse, session: r.session, text: failure.Error()}
	}
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	var waited, interrupted silence
	for fresh := true; !r.left; {
		if fresh {
			r.mail.post(r.back, last)
		}
		select {
		case l := <-r.inbox:
			fresh = r.read(l)
		case <-ticker.C:
			timeout := r.options.timeout()
			if r.quiet.exceeds(min(lingerTime, timeout)) || waited.exceeds(timeout) || ctx.Err() != nil && interrupted.exceeds(partingTime) {
				return
			}
			fresh = false
		}
	}
}
