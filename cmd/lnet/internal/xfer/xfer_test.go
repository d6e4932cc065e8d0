package xfer

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// rig is a sender and a receiver with two rails each, on a fake clock.
type rig struct {
	*testing.T
	net      *transporttest.Network
	from, to *transport.Node
	sink     memorySink

	stopSender, stopReceiver context.CancelFunc
	sent, received           outcome
	wg                       sync.WaitGroup
}

type outcome struct {
	Result
	err   error
	after time.Duration
}

type memorySink struct {
	bytes.Buffer
	before    func() error // of each write
	commitErr error
	committed bool
}

func (s *memorySink) Write(b []byte) (int, error) {
	if s.before != nil {
		if err := s.before(); err != nil {
			return 0, err
		}
	}
	return s.Buffer.Write(b)
}

func (s *memorySink) Commit() error {
	s.committed = s.commitErr == nil
	return s.commitErr
}

func scenario(t *testing.T, name string, play func(*rig)) {
	t.Run(name, func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			r := &rig{T: t, net: transporttest.NewNetwork()}
			defer r.net.Close()
			r.to, r.from = r.net.Node("tcp", "tcp1"), r.net.Client("tcp", "tcp1")
			play(r)
		})
	})
}

func (r *rig) begin(source io.Reader) {
	r.listen()
	r.send(source)
}

func (r *rig) listen() {
	receiver, err := Listen(r.to, Options{})
	if err != nil {
		r.Fatal(err)
	}
	r.stopReceiver = r.background(&r.received, func(ctx context.Context) (Result, error) {
		defer receiver.Close()
		return receiver.Receive(ctx, &r.sink)
	})
}

func (r *rig) send(source io.Reader) {
	r.stopSender = r.background(&r.sent, func(ctx context.Context) (Result, error) {
		return Send(ctx, r.from, r.to.ID(), Source{Reader: source, Size: -1}, Options{})
	})
}

func (r *rig) background(o *outcome, side func(context.Context) (Result, error)) context.CancelFunc {
	ctx, cancel := context.WithCancel(r.Context())
	start := time.Now()
	r.wg.Go(func() {
		o.Result, o.err = side(ctx)
		o.after = time.Since(start)
	})
	return cancel
}

func (r *rig) wantWhole(data []byte) {
	r.Helper()
	r.wg.Wait()
	for _, o := range []outcome{r.sent, r.received} {
		if o.err != nil || o.Bytes != int64(len(data)) || o.Digest != xxhash.Sum64(data) {
			r.Fatalf("sent %+v (%v), received %+v (%v); want %d bytes", r.sent.Result, r.sent.err, r.received.Result, r.received.err, len(data))
		}
	}
	if !r.sink.committed || !bytes.Equal(r.sink.Bytes(), data) {
		r.Fatalf("the sink has other data, %d bytes; committed: %v", r.sink.Len(), r.sink.committed)
	}
	synctest.Wait()
	if buffers := r.to.Stats().Buffers + r.from.Stats().Buffers; buffers != 0 {
		r.Errorf("%d buffers are still attached", buffers)
	}
}

func (r *rig) wantFailure(sender, receiver string) {
	r.Helper()
	r.wg.Wait()
	wantError(r.T, r.sent.err, sender)
	wantError(r.T, r.received.err, receiver)
	if r.sink.committed {
		r.Error("the sink was committed")
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

// trickle gives its data a kibibyte at a time, with a pause before each.
type trickle struct {
	data  []byte
	pause time.Duration
}

func (s *trickle) Read(b []byte) (int, error) {
	if len(s.data) == 0 {
		return 0, io.EOF
	}
	time.Sleep(s.pause)
	n := copy(b[:1024], s.data)
	s.data = s.data[n:]
	return n, nil
}

func isChunk(m lndtest.Message) bool {
	return m.Header.Type == wire.Put && m.Header.Portal == chunkPortal
}

func TestSizes(t *testing.T) {
	for name, size := range map[string]int{"empty": 0, "a byte": 1, "a chunk": chunkSize, "and a byte": chunkSize + 1, "many": 9*chunkSize - 1} {
		scenario(t, name, func(r *rig) {
			data := noise(size)
			r.begin(iotest.DataErrReader(bytes.NewReader(data[:size%1000])))
			r.wantWhole(data[:size%1000])
			r.sink = memorySink{}
			r.begin(bytes.NewReader(data))
			r.wantWhole(data)
			if r.sent.after >= tick {
				r.Errorf("it waited %v for a timer", r.sent.after)
			}
		})
	}
}

func TestSurvives(t *testing.T) {
	data := noise(600 << 10)
	const pause = 5 * time.Millisecond
	steady := func() io.Reader { return &trickle{data, pause} }

	scenario(t, "a sink that blocks for long", func(r *rig) {
		var chunks atomic.Int64
		r.net.Observe(func(m lndtest.Message) {
			if isChunk(m) {
				chunks.Add(1)
			}
		})
		r.sink.before = sync.OnceValue(func() error {
			time.Sleep(3 * DefaultTimeout)
			if got := chunks.Load(); got != int64(windows[0]) {
				r.Errorf("%d chunks came while it blocked, want the window", got)
			}
			return nil
		})
		r.begin(steady())
		r.wantWhole(data)
		if dropped := r.to.Stats().Dropped; dropped.Bytes > 0 {
			r.Errorf("the receiver dropped %+v", dropped)
		}
	})
	scenario(t, "a source that blocks for long", func(r *rig) {
		r.begin(&trickle{data[:1024], 3 * DefaultTimeout})
		r.wantWhole(data[:1024])
	})
	for rail := range 2 {
		scenario(t, "a dead rail", func(r *rig) {
			var longest time.Duration
			last := time.Now()
			r.sink.before = func() error {
				longest, last = max(longest, time.Since(last)), time.Now()
				return nil
			}
			r.begin(steady())
			// Between two chunks, so that the next is caught. If only an ACK is, the
			// credit that it holds steers the rest away, and nothing stalls.
			time.Sleep(time.Second + pause/2)
			r.net.Cut(r.to.NIDs()[rail])
			r.wantWhole(data)
			if longest >= time.Second || longest < 100*time.Millisecond {
				r.Errorf("it stalled for %v", longest)
			}
		})
	}
	scenario(t, "a stopped receiver", func(r *rig) {
		r.begin(steady())
		time.Sleep(time.Second)
		for _, nid := range r.to.NIDs() {
			r.net.Pause(nid)
			time.AfterFunc(2*time.Second, func() { r.net.Resume(nid) })
		}
		r.wantWhole(data)
	})
	scenario(t, "reset connections", func(r *rig) {
		r.begin(steady())
		for i := range 10 {
			time.Sleep(200 * time.Millisecond)
			r.net.Reset(r.to.NIDs()[i%2], wire.AnyNID())
		}
		r.wantWhole(data)
	})
	scenario(t, "losses, repeats and delays", func(r *rig) {
		var count atomic.Int64
		r.net.Intercept(func(m lndtest.Message) lndtest.Action {
			if m.Header.Type != wire.Put || m.Header.Portal == wire.PingPortal {
				return lndtest.Action{}
			}
			n := count.Add(1)
			action := lndtest.Action{Drop: n%97 == 0 || !isChunk(m) && n%3 == 0, Delay: time.Duration(n%4) * time.Millisecond}
			if n%41 == 0 {
				action.Fail = lnd.Result{Status: lnd.RemoteError, MayHaveArrived: true}
			}
			return action
		})
		r.begin(steady())
		r.wantWhole(data)
	})
	scenario(t, "a router", func(r *rig) {
		r.net.Router("tcp", "o2ib")
		r.from = r.net.Client("o2ib")
		r.begin(bytes.NewReader(data))
		r.wantWhole(data)
	})
	scenario(t, "a second sender", func(r *rig) {
		r.begin(steady())
		time.Sleep(time.Second)
		_, err := Send(r.Context(), r.net.Client("tcp"), r.to.ID(), Source{Reader: strings.NewReader("other")}, Options{})
		wantError(r.T, err, "refused the transfer: it is busy with one from")
		r.wantWhole(data)
	})
}

func TestFails(t *testing.T) {
	// It is long enough to outlast a timeout, and no Read outlasts a test by much.
	endless := func(r *rig) io.Reader {
		r.Cleanup(func() { time.Sleep(time.Second) })
		return &trickle{noise(1 << 20), 100 * time.Millisecond}
	}
	scenario(t, "a full disk", func(r *rig) {
		r.sink.before = func() error { return syscall.ENOSPC }
		r.begin(endless(r))
		r.wantFailure("ended the transfer: no space left", "no space left")
	})
	scenario(t, "a failed commit", func(r *rig) {
		r.sink.commitErr = errors.New("quota\x1b[2J")
		r.begin(strings.NewReader("data"))
		r.wantFailure(`ended the transfer: quota\x1b[2J`, "quota")
	})
	scenario(t, "an unreadable source", func(r *rig) {
		r.begin(io.MultiReader(strings.NewReader("data"), iotest.ErrReader(errors.New("bad sector"))))
		r.wantFailure("bad sector", "the sender gave up: bad sector")
	})
	scenario(t, "damage on the way", func(r *rig) {
		r.net.Intercept(func(m lndtest.Message) lndtest.Action {
			if isChunk(m) {
				m.Payload.First()[0]++
			}
			return lndtest.Action{}
		})
		r.begin(strings.NewReader("data"))
		r.wantFailure("damaged", "damaged")
	})
	scenario(t, "a dead sender", func(r *rig) {
		r.begin(endless(r))
		time.Sleep(time.Second)
		r.net.Isolate(r.from)
		r.wantFailure("nothing came from", "nothing came from")
		if longest := max(r.sent.after, r.received.after); longest > DefaultTimeout+3*time.Second {
			r.Errorf("it took %v", longest)
		}
	})
	scenario(t, "a path that passes only small messages", func(r *rig) {
		r.net.Drop(isChunk)
		r.begin(strings.NewReader("data"))
		r.wantFailure("MTU", "MTU")
	})
	scenario(t, "an interrupted sender", func(r *rig) {
		r.begin(endless(r))
		time.Sleep(time.Second)
		r.stopSender()
		r.wantFailure("interrupted", "the sender gave up: interrupted")
	})
	scenario(t, "an interrupted receiver", func(r *rig) {
		r.begin(endless(r))
		time.Sleep(time.Second)
		r.stopReceiver()
		r.wantFailure("ended the transfer: interrupted", "interrupted")
	})
}

func TestWrongTarget(t *testing.T) {
	refused := func(r *rig, text string) {
		r.send(strings.NewReader("data"))
		r.wg.Wait()
		wantError(r.T, r.sent.err, text)
	}
	scenario(t, "declines", func(r *rig) {
		if err := Decline(r.to, "it only serves"); err != nil {
			r.Fatal(err)
		}
		refused(r, "refused the transfer: it only serves")
	})
	scenario(t, "knows no transfers", func(r *rig) { refused(r, "run 'lnet recv' there") })
	scenario(t, "is a kernel", func(r *rig) {
		r.net.Intercept(func(m lndtest.Message) lndtest.Action {
			if m.Header.Type == wire.Put {
				r.Errorf("it was sent a PUT on portal %d", m.Header.Portal)
			} else if b := m.Payload.First(); m.Header.Type == wire.Reply {
				b[len(b)-2]++ // the mark of our own nodes
			}
			return lndtest.Action{}
		})
		refused(r, "is a kernel's LNet")
	})
	scenario(t, "has another version", func(r *rig) {
		r.net.Intercept(func(m lndtest.Message) lndtest.Action {
			if m.Header.Type == wire.Put && m.Header.Portal == controlPortal {
				m.Payload.First()[0] = version + 1
			}
			return lndtest.Action{}
		})
		r.listen()
		time.AfterFunc(time.Minute, r.stopReceiver)
		refused(r, "speaks version 2")
		if r.received.Peer.IsValid() {
			r.Error("the receiver began a transfer")
		}
	})
}
