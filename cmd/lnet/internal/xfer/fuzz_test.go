package xfer

import (
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
)

func FuzzMessage(f *testing.F) {
	f.Add(message{kind: kindOffer, session: 1, bytes: -1}.encode())
	f.Add(message{kind: kindRefuse, session: 1, text: "no\x1b\xff"}.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := decode(b)
		if err != nil || m.version != version {
			return
		}
		if escape.Line(m.text) != m.text {
			t.Fatalf("the text %q is not printable", m.text)
		}
		if again, err := decode(m.encode()); (again != m || err != nil) && len(m.text) <= maxMessageSize-fixedSize {
			t.Fatalf("%+v came back as %+v, %v", m, again, err)
		}
	})
}

// fuzzScripts plays each input between two new nodes, with a window that a few chunks fill.
func fuzzScripts(f *testing.F, play func(*testing.T, *rig, []byte)) {
	usual := windows
	windows = []int{3}
	defer func() { windows = usual }()
	f.Fuzz(func(t *testing.T, script []byte) {
		synctest.Test(t, func(t *testing.T) {
			r := &rig{T: t, net: transporttest.NewNetwork()}
			defer r.net.Close()
			r.to, r.from = r.net.Node("tcp"), r.net.Client("tcp")
			play(t, r, script)
		})
	})
}

// FuzzReceiver plays any sender, two bytes a step. Whatever it does, the receiver
// ends, and commits only the stream that an end message described.
func FuzzReceiver(f *testing.F) {
	const chunk, pause, described = 0, 8, "\x00\x01\x02"
	offer, end, leave := byte(kindOffer), byte(kindEnd), byte(kindLeave)
	f.Add([]byte{offer, 0, chunk, 0, chunk, 1, chunk, 2, end, 3, leave, 0})
	f.Add([]byte{offer, 0, end, 3, chunk, 2, chunk, 2, chunk, 200, pause, 9, chunk, 0, chunk, 1, chunk, 0, chunk, 3})
	f.Add([]byte{end, 3, offer, 0, offer | 0x80, 0, chunk, 0, chunk, 1, end, 2})
	fuzzScripts(f, func(t *testing.T, r *rig, script []byte) {
		r.listen()
		to := transport.Request{Target: r.to.ID()}
		for ; len(script) >= 2; script = script[2:] {
			verb, session, n := script[0]&0x0f, uint64(script[0]>>7), script[1]
			request := envelope(to, message{
				kind: kind(verb), session: session, chunks: uint64(n), bytes: int64(len(described)), digest: xxhash.Sum64String(described),
			})
			switch verb {
			case pause:
				time.Sleep(time.Duration(n) * tick)
				continue
			case chunk:
				request.Portal, request.MatchBits, request.HdrData, request.Data = chunkPortal, session, uint64(n), []byte{n}
			}
			if _, err := r.from.Put(t.Context(), request); err != nil {
				t.Fatal(err)
			}
			synctest.Wait()
		}
		time.Sleep(2 * DefaultTimeout)
		r.stopReceiver()
		r.wg.Wait()
		if began := r.received.Peer.IsValid(); began && r.received.err == errInterrupted {
			t.Error("the receiver outlasted its timeout")
		}
		if r.sink.committed != (r.received.err == nil) || r.sink.committed && r.sink.String() != described {
			t.Errorf("committed: %v, %q; error: %v", r.sink.committed, r.sink.String(), r.received.err)
		}
	})
}

// FuzzSender plays any receiver, which answers each control message with the next
// two bytes. The sender ends, and succeeds only once its own stream is confirmed.
func FuzzSender(f *testing.F) {
	const stream, right = "stream", 1
	grant, done, refuse := byte(kindGrant), byte(kindDone), byte(kindRefuse)
	f.Add([]byte{grant, 1, grant, 1, grant, 255, done, right})
	f.Add([]byte{done, right, grant, 0, done, 2})
	f.Add([]byte{grant | 0x80, 1, grant, 9, byte(kindOffer), 0, refuse, 0})
	fuzzScripts(f, func(t *testing.T, r *rig, script []byte) {
		var mu sync.Mutex
		confirmed := false
		mail := &mailbox{node: r.to}
		mail.deliver = func(m message, back transport.Request) {
			mu.Lock()
			defer mu.Unlock()
			if len(script) < 2 {
				return
			}
			verb, otherSession, n := kind(script[0]&0x0f), uint64(script[0]>>7), uint64(script[1])
			script = script[2:]
			confirmed = confirmed || verb == kindDone && otherSession == 0 && n == right
			mail.post(back, message{
				kind: verb, session: m.session + otherSession, chunks: n, bytes: int64(len(stream)), digest: xxhash.Sum64String(stream) * n,
			})
		}
		if err := mail.open(); err != nil {
			t.Fatal(err)
		}
		r.send(strings.NewReader(stream))
		r.wg.Wait()
		mu.Lock()
		defer mu.Unlock()
		if r.sent.err == nil && !confirmed {
			t.Error("the sender succeeded without a confirmation")
		}
	})
}
