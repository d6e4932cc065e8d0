package tcp_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"hash/crc32"
	"io"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

// dialAllTypes opens a kernel's three connections, named as it names them.
func dialAllTypes(n *node) (control, bulkIn, bulkOut *script) {
	hello := kernelHello(loopbackNID())
	return dialIn(n, hello), dialIn(n, withType(hello, sockwire.ConnBulkIn)), dialIn(n, withType(hello, sockwire.ConnBulkOut))
}

func TestSizeChoosesTheConnection(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	control, bulkIn, bulkOut := dialAllTypes(n)
	n.start(control.id(), 928)
	n.start(control.id(), 927)
	bulkIn.wantPut(928)
	control.wantPut(927)
	for _, s := range []*script{control, bulkIn, bulkOut} {
		s.put(30)
		n.wantMessage(30)
	}
}

func TestNoopsAreSkipped(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	s := dialIn(n, kernelHello(loopbackNID()))
	s.write(bytes.Join([][]byte{
		s.bytesOf(sockwire.Keepalive()), s.bytesOf(s.putFrame(1)), s.bytesOf(sockwire.Frame{Type: sockwire.FrameNoop}), s.bytesOf(s.putFrame(2)),
	}, nil))
	n.wantMessage(1)
	n.wantMessage(2)
}

func TestNudgeSendsANoopWithoutCookies(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	s := dialIn(n, kernelHello(loopbackNID()))
	var nudger sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer nudger.Wait()
	defer stop()
	nudger.Go(func() { // there is none until our HELLO is acknowledged
		for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
			n.Nudge(s.id())
		}
	})
	if f, _ := s.read(); f != (sockwire.Frame{Type: sockwire.FrameNoop}) {
		t.Errorf("a nudge is %+v", f)
	}
}

func (s *script) putWithCookie(size int, cookie uint64) {
	f := s.putFrame(size)
	f.Cookies[0] = cookie
	s.write(s.bytesOf(f))
}

func (s *script) wantZCAck(cookie uint64) {
	s.t.Helper()
	if f, _ := s.read(); f != sockwire.ZCAck(cookie) {
		s.t.Fatalf("read %+v, want the acknowledgement of cookie %d", f, cookie)
	}
}

func TestZeroCopyRequestsAreAcknowledged(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	control, _, bulkOut := dialAllTypes(n)
	// The acknowledgements must not wait behind bulk output, which nobody reads here.
	for range 16 {
		n.start(control.id(), wire.MTU)
	}
	bulkOut.putWithCookie(20_000, 2)
	bulkOut.wantZCAck(2)
	n.wantMessage(20_000)

	n.hold.Store(true)
	bulkOut.putWithCookie(20_000, 3)
	next(t, n.held, "a header").Drop()
	bulkOut.wantZCAck(3)
	n.Disconnect(control.id())
}

func TestZeroCopyAcknowledgementOvertakesTheQueueOfItsConnection(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	s := dialIn(n, kernelHello(loopbackNID()))
	const count, size = 256, 300_001
	for range count {
		n.start(s.id(), size)
	}
	s.wantPut(size)
	s.putWithCookie(20_000, 2)
	n.awaitCounter("zc_acks_total", 1)
	for ahead := 0; ; ahead++ {
		if f, _ := s.read(); f == sockwire.ZCAck(2) {
			break
		} else if ahead == count/8 {
			t.Fatal("the acknowledgement waits behind queued messages")
		}
		time.Sleep(time.Millisecond) // The socket stays full.
	}
	n.Disconnect(s.id())
}

func TestCloseLeavesAWholeFrameToAPeerThatHasPaused(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	s := dialIn(n, kernelHello(loopbackNID()))
	const size = 700_000
	n.start(s.id(), size)
	time.Sleep(200 * time.Millisecond) // The socket fills.
	n.Close()
	if r := n.result(); r.Status == lnd.OK || r.MayHaveArrived {
		s.wantPut(size)
	}
	s.wantEOF()
}

func TestCloseAcknowledgesAndDoesNotReset(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	s := dialIn(n, kernelHello(loopbackNID()))
	s.putWithCookie(20_000, 2)
	n.wantMessage(20_000)
	go n.Close()
	s.wantZCAck(2)
	s.wantEOF()
}

func TestCloseWithUnreadInputDeliversAllThatWasSent(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	s := dialIn(n, kernelHello(loopbackNID()))
	n.hold.Store(true)
	s.put(100)
	rx := next(t, n.held, "a header")
	s.put(5000) // stays in the socket
	for range 4 {
		n.start(s.id(), 60_000)
		n.wantSent()
	}
	go n.Close()
	for range 4 {
		s.wantPut(60_000)
	}
	s.wantEOF()
	rx.Drop()
}

func TestBadFramesCloseOnlyTheirSendersConnections(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	for name, spoil := range map[string]func(b []byte){
		"frame type":       func(b []byte) { b[0] = 0xc2 },
		"message type":     func(b []byte) { b[24+24] = 4 },
		"over the MTU":     func(b []byte) { binary.LittleEndian.PutUint32(b[24+28:], wire.MTU+1) },
		"GET with payload": func(b []byte) { b[24+24], b[24+28] = byte(wire.Get), 1 },
		"unknown cookie":   func(b []byte) { b[16] = 2 },
		"checksum":         func(b []byte) { b[4] = 1 },
	} {
		t.Log(name)
		control, bulkIn, bulkOut := dialAllTypes(n)
		neighbour := control.mine
		neighbour.SrcPID = wire.UserFlag | 1
		other := dialIn(n, neighbour)

		b := bulkOut.bytesOf(bulkOut.putFrame(0))
		spoil(b)
		bulkOut.write(b)
		for _, s := range []*script{control, bulkIn, bulkOut} {
			s.wantClosed()
		}
		if r := n.wantPath(lnd.Lost); r.Status != lnd.RemoteError {
			t.Errorf("lost with %+v", r)
		}
		other.put(3)
		n.wantMessage(3)
	}
	n.awaitCounter("protocol_errors_total", 6)
}

func TestStalledFrameTimesOutButIdlenessDoesNot(t *testing.T) {
	c := server(loopbackNID())
	c.Timeout = 600 * time.Millisecond
	n := open(t, &tcp.Driver{Port: testenv.FreePort(t)}, c)
	idle := dialIn(n, kernelHello(loopbackNID()))
	idle.put(wire.MTU)
	n.wantMessage(wire.MTU)

	var stalled []*script
	for _, sent := range []int{50, 500} { // in the header, and in the payload
		s := dialIn(n, kernelHello(loopbackNID()))
		s.write(s.bytesOf(s.putFrame(1000))[:sent])
		stalled = append(stalled, s)
	}
	for _, s := range stalled {
		s.wantClosed()
	}
	if m := next(t, n.messages, "the broken message"); m.result.Status != lnd.RemoteTimeout {
		t.Errorf("the receive ended with %+v", m.result)
	}
	idle.put(1)
	n.wantMessage(1)
}

func TestSiblingsAreReadAfterOneCloses(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	control, bulkIn, bulkOut := dialAllTypes(n)
	n.hold.Store(true)
	control.put(1)
	rx := next(t, n.held, "a header")
	n.hold.Store(false)
	control.put(2)
	bulkOut.Close()
	bulkIn.wantEOF()
	n.accept(rx)
	n.wantMessage(1)
	n.wantMessage(2)
	n.wantPath(lnd.Lost)
}

// kernelChecksum follows the protocol's description, not package sockwire.
func kernelChecksum(frame []byte, version uint32) uint32 {
	covered := bytes.Clone(frame)
	clear(covered[4:8])
	if version != sockwire.V2 {
		covered = covered[sockwire.Format{Version: version}.HeaderSize():]
	}
	return ^crc32.ChecksumIEEE(covered)
}

func TestChecksums(t *testing.T) {
	n := newServer(t, &tcp.Driver{Checksum: true})
	for version := uint32(sockwire.V2); version <= sockwire.V4; version++ {
		hello := kernelHello(loopbackNID())
		hello.Version = version
		s := dialIn(n, hello)
		var b []byte
		for _, size := range []int{0, 9, 300_000} {
			n.start(s.id(), size)
			if f, b := s.read(); version == sockwire.V2 && f.Checksum != kernelChecksum(b, version) || version != sockwire.V2 && f.Checksum != 0 {
				t.Errorf("version %d: %d bytes were sent with the checksum %#x", version, size, f.Checksum)
			}
			b = s.bytesOf(s.putFrame(size))
			binary.LittleEndian.PutUint32(b[4:], kernelChecksum(b, version))
			s.write(b)
			n.wantMessage(size)
		}
		b[len(b)/2]++
		s.write(b)
		if m := next(t, n.messages, "the corrupt message"); m.result.Status != lnd.RemoteError {
			t.Errorf("version %d: a corrupt message ended with %+v", version, m.result)
		}
		s.wantClosed()
	}
}

func TestAbortsKeepTheConnection(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	s := dialIn(n, kernelHello(loopbackNID()))

	n.hold.Store(true)
	b := s.bytesOf(s.putFrame(5000))
	s.write(b[:1000])
	n.Abort(s.id(), n.accept(next(t, n.held, "a header")))
	if m := next(t, n.messages, "the aborted receive"); m.result.Status != lnd.Canceled {
		t.Fatalf("the receive ended with %+v", m.result)
	}
	n.hold.Store(false)
	s.write(b[1000:])
	s.put(7)
	n.wantMessage(7)

	// More than the sockets hold, so that the writer stops, almost surely mid-frame.
	const count = 48
	var txs []*lnd.Tx
	for range count {
		txs = append(txs, n.start(s.id(), wire.MTU-1))
	}
	s.wantPut(wire.MTU - 1)
	n.wantSent()
	for i := range txs {
		n.Abort(s.id(), txs[count-1-i].ID)
	}
	arriving := 0
	for range count - 1 {
		if r := n.result(); r.Status == lnd.OK || r.MayHaveArrived {
			arriving++
		}
	}
	for _, tx := range txs {
		clear(tx.Payload.First())
	}
	n.start(s.id(), 7)
	for range arriving {
		s.wantPut(wire.MTU - 1)
	}
	if s.wantPut(7); arriving == count-1 {
		t.Error("no send was aborted")
	}
}

// What has entered a socket may have arrived, and so cannot move to another path.
func TestLittleWaitsInTheSocketOfAPeerThatDoesNotRead(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	s := dialIn(n, kernelHello(loopbackNID()))
	const count, size = 64, 100_000
	var txs []*lnd.Tx
	for range count {
		txs = append(txs, n.start(s.id(), size))
	}
	n.wantSent()
	time.Sleep(200 * time.Millisecond) // The socket fills.
	for _, tx := range slices.Backward(txs) {
		n.Abort(s.id(), tx.ID)
	}
	written := size
	for range count - 1 {
		if n.result().Status == lnd.OK {
			written += size
		}
	}
	if written > wire.MTU {
		t.Errorf("the two sockets took %d bytes", written)
	}
}

func TestUnsentMessagesCanBeResent(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	s := dialIn(n, kernelHello(loopbackNID()))
	const count = 48
	for range count {
		n.start(s.id(), wire.MTU)
	}
	s.Close()
	var last lnd.Result
	for range count {
		// Those that come too late for this connection dial, and are refused.
		if last = n.result(); last.MayHaveArrived || last.Status != lnd.OK && last.Status != lnd.RemoteDropped && last.Status != lnd.ConnectError {
			t.Fatalf("a send ended with %+v", last)
		}
	}
	if last.Status == lnd.OK {
		t.Error("everything was sent to a peer that read nothing")
	}
}

// kernelFrames returns the HELLO and the frames of a captured stream. It leaves
// out acknowledgements of cookies, which we never issue.
func kernelFrames(t testing.TB, stream *capturetest.Stream) (hello sockwire.Hello, frames []byte, want []*message, cookies []uint64) {
	r := bytes.NewReader(stream.Data)
	var err error
	if stream.Dialer {
		_, err = sockwire.ReadRequest(r)
	}
	if err == nil {
		hello, err = sockwire.ReadHello(r)
	}
	for b := stream.Data[len(stream.Data)-r.Len():]; err == nil && len(b) > 0; {
		var f sockwire.Frame
		var size int
		size, err = hello.Format().Decode(b, &f)
		end := size + int(f.Header.PayloadLength)
		if f.Type == sockwire.FrameLNet {
			want = append(want, &message{Header: f.Header, data: b[size:end]})
		}
		if f.ZCRequest() != 0 {
			cookies = append(cookies, f.ZCRequest())
		}
		if frames = append(frames, b[:end]...); !f.ZCAcks().IsEmpty() {
			clear(frames[len(frames)-end:][8:24])
		}
		b = b[end:]
	}
	if err != nil {
		t.Fatal(err)
	}
	return hello, frames, want, cookies
}

func TestReplaysKernelStreams(t *testing.T) {
	n := newServer(t, &tcp.Driver{})
	var messages int
	for _, name := range capturetest.Names(t, "tcp-*.pcap") {
		for _, stream := range capturetest.Streams(t, name) {
			if len(stream.Data) == 0 {
				continue
			}
			hello, frames, want, cookies := kernelFrames(t, stream)
			hello.Src = loopbackNID()
			s := dialIn(n, hello)
			s.write(frames)
			for _, w := range want {
				if m := next(t, n.messages, "a message"); m.Header != w.Header || !bytes.Equal(m.data, w.data) {
					t.Fatalf("%s: received %+v, want %+v", name, m.Header, w.Header)
				}
				messages++
			}
			for _, cookie := range cookies {
				s.wantZCAck(cookie)
			}
			s.Close()
			n.wantPath(lnd.Lost)
		}
	}
	if messages != 249 || n.counter("zc_acks_total") < 2 {
		t.Errorf("replayed %d messages with %d cookies", messages, n.counter("zc_acks_total"))
	}
}

// discarder takes some of every message, and counts what is outstanding.
type discarder struct {
	*node
	open chan struct{}
}

func (d discarder) Arrived(rx lnd.Rx) {
	if length := rx.Header().PayloadLength; length%3 == 0 {
		rx.Drop()
	} else {
		d.open <- struct{}{}
		rx.Accept(d.lastID.Add(1), lnd.Bytes(make([]byte, min(length, 1000))))
	}
}

func (d discarder) Received(uint64, lnd.Result)                           { <-d.open }
func (d discarder) PathChanged(wire.ProcessID, lnd.PathState, lnd.Result) {}

// FuzzStream feeds a listener all that follows the acceptor request. Whatever that
// is, the connection must end with the stream, and every receive with it.
func FuzzStream(f *testing.F) {
	for _, name := range []string{"tcp-ping-2.17.pcap", "tcp-discovery-multirail-2.17.pcap", "tcp-ipv6-2.17.pcap"} {
		for _, stream := range capturetest.Streams(f, name) {
			if len(stream.Data) > 0 {
				hello, frames, _, _ := kernelFrames(f, stream)
				hello.Src = wire.MustParseNID("192.0.2.1@tcp")
				f.Add(append(encoded(f, &hello), frames...))
			}
		}
	}
	d, c := &tcp.Driver{Port: testenv.FreePort(f), AllowNAT: true}, server(loopbackNID())
	h := discarder{&node{driver: d, id: wire.ProcessID{NID: c.NID}}, make(chan struct{}, 1)}
	var err error
	if h.NI, err = d.Open(f.Context(), c, h); err != nil {
		f.Fatal(err)
	}
	defer h.Close()
	f.Fuzz(func(t *testing.T, stream []byte) {
		h.t = t
		s := connect(h.node, loopbackNID().Addr(), 0)
		// The listener may close at any byte, so none of these need succeed.
		_, _ = s.Write(append(encoded(t, &sockwire.Request{Version: 1, NID: c.NID}), stream...))
		_ = s.CloseWrite()
		_, _ = io.Copy(io.Discard, s)
		for start := time.Now(); h.counter("connections")+h.counter("handshakes") > 0 || len(h.open) > 0; time.Sleep(50 * time.Microsecond) {
			if time.Since(start) > patience {
				t.Fatal("the connection or a receive outlived the stream")
			}
		}
	})
}
