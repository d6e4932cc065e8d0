package tcp_test

import (
	"cmp"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

// A script is a raw connection on which a test plays the peer.
type script struct {
	*net.TCPConn
	t            testing.TB
	mine, theirs sockwire.Hello
}

func adopt(t testing.TB, c net.Conn, err error) *script {
	t.Helper()
	if err == nil {
		t.Cleanup(func() { c.Close() })
		err = c.SetDeadline(time.Now().Add(patience))
	}
	if err != nil {
		t.Fatal(err)
	}
	return &script{TCPConn: c.(*net.TCPConn), t: t}
}

// connect connects to n from an address and a port, which may be zero.
func connect(n *node, from netip.Addr, port int) *script {
	n.t.Helper()
	d := net.Dialer{LocalAddr: &net.TCPAddr{IP: from.AsSlice(), Port: port}}
	c, err := d.Dial("tcp", netip.AddrPortFrom(n.id.NID.Addr(), uint16(cmp.Or(n.driver.Port, tcp.DefaultPort))).String())
	return adopt(n.t, c, err)
}

// kernelHello is how a kernel at nid opens its first connection.
func kernelHello(nid wire.NID) sockwire.Hello {
	return sockwire.Hello{Version: sockwire.V3, Src: nid, SrcPID: wire.LustrePID, SrcIncarnation: 1, Type: sockwire.ConnControl}
}

func withType(h sockwire.Hello, kind sockwire.ConnType) sockwire.Hello {
	h.Type = kind
	return h
}

func encoded(t testing.TB, v interface{ AppendBinary([]byte) ([]byte, error) }) []byte {
	t.Helper()
	b, err := v.AppendBinary(nil)
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func (s *script) write(b []byte) {
	s.t.Helper()
	if _, err := s.Write(b); err != nil {
		s.t.Fatal(err)
	}
}

// ask sends the acceptor request and a HELLO.
func (s *script) ask(listener wire.NID, hello sockwire.Hello) *script {
	s.t.Helper()
	request := sockwire.NewRequest(listener)
	request.BigEndian, hello.Dst = hello.BigEndian, listener
	s.mine = hello
	s.write(append(encoded(s.t, &request), encoded(s.t, &hello)...))
	return s
}

func (s *script) wantAnswer(kind sockwire.ConnType) *script {
	s.t.Helper()
	var err error
	if s.theirs, err = sockwire.ReadHello(s); err != nil || s.theirs.Type != kind || s.theirs.Version != s.mine.Version {
		s.t.Fatalf("the answer is %+v, %v; want type %s", s.theirs, err, kind)
	}
	return s
}

// dialIn opens a connection that n must accept.
func dialIn(n *node, hello sockwire.Hello) *script {
	n.t.Helper()
	return connect(n, hello.Src.Addr(), 0).ask(n.id.NID, hello).wantAnswer(hello.Type.Invert())
}

// A scriptedListener stands where a node will dial.
type scriptedListener struct {
	*net.TCPListener
	t  testing.TB
	id wire.ProcessID
}

func listen(t testing.TB, nid wire.NID, port int) *scriptedListener {
	t.Helper()
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: nid.Addr().AsSlice(), Port: port})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { l.Close() })
	return &scriptedListener{l, t, wire.ProcessID{NID: nid, PID: wire.LustrePID}}
}

func (l *scriptedListener) accept() *script {
	l.t.Helper()
	if err := l.SetDeadline(time.Now().Add(patience)); err != nil {
		l.t.Fatal(err)
	}
	c, err := l.Accept()
	return adopt(l.t, c, err)
}

// hear takes the next dial up to its HELLO, and prepares a kernel's answer in mine.
func (l *scriptedListener) hear() *script {
	l.t.Helper()
	s := l.accept()
	request, err := sockwire.ReadRequest(s)
	if err != nil || request.NID != l.id.NID {
		l.t.Fatalf("the request is %+v, %v", request, err)
	}
	if s.theirs, err = sockwire.ReadHello(s); err != nil {
		l.t.Fatal(err)
	}
	s.mine = kernelHello(l.id.NID)
	s.mine.Version, s.mine.Type, s.mine.Dst = s.theirs.Version, s.theirs.Type.Invert(), s.theirs.Src
	return s
}

func (s *script) answer() *script {
	s.t.Helper()
	s.write(encoded(s.t, &s.mine))
	return s
}

func (s *script) refuse() {
	s.t.Helper()
	s.mine.Type = sockwire.ConnNone
	s.answer().Close()
}

// wantNoDial checks that no connection waits. The dialer must have closed.
func (l *scriptedListener) wantNoDial() {
	l.t.Helper()
	if err := l.SetDeadline(time.Now().Add(20 * time.Millisecond)); err != nil {
		l.t.Fatal(err)
	}
	if c, err := l.Accept(); !errors.Is(err, os.ErrDeadlineExceeded) {
		l.t.Fatalf("another dial came: %v, %v", c, err)
	}
}

func (s *script) id() wire.ProcessID { return wire.ProcessID{NID: s.mine.Src, PID: s.mine.SrcPID} }

func (s *script) sourcePort() int { return s.RemoteAddr().(*net.TCPAddr).Port }

// putFrame returns the frame of a PUT of that size from the script.
func (s *script) putFrame(size int) sockwire.Frame {
	return sockwire.Frame{Type: sockwire.FrameLNet, Header: put(s.id(), wire.ProcessID{NID: s.theirs.Src, PID: s.theirs.SrcPID}, size)}
}

// bytesOf returns a frame, with the pattern as its payload.
func (s *script) bytesOf(f sockwire.Frame) []byte {
	s.t.Helper()
	b := make([]byte, sockwire.MaxHeaderSize)
	n, err := s.mine.Format().Encode(b, &f)
	if err != nil {
		s.t.Fatal(err)
	}
	return append(b[:n], pattern(int(f.Header.PayloadLength))...)
}

func (s *script) put(size int) { s.write(s.bytesOf(s.putFrame(size))) }

// read returns the next frame, and all its bytes.
func (s *script) read() (f sockwire.Frame, b []byte) {
	s.t.Helper()
	more := func(n int) {
		b = append(b, make([]byte, n)...)
		if _, err := io.ReadFull(s, b[len(b)-n:]); err != nil {
			s.t.Fatalf("reading a frame: %v", err)
		}
	}
	format := s.theirs.Format()
	more(sockwire.NoopSize)
	_, err := format.Decode(b, &f)
	if err == io.ErrUnexpectedEOF {
		more(format.HeaderSize() - len(b))
		_, err = format.Decode(b, &f)
	}
	if err != nil {
		s.t.Fatal(err)
	}
	more(int(f.Header.PayloadLength))
	return f, b
}

func (s *script) wantPut(size int) sockwire.Frame {
	s.t.Helper()
	f, b := s.read()
	if f.Header.Type != wire.Put || f.ZCRequest() != 0 || string(b[min(len(b), s.theirs.Format().HeaderSize()):]) != string(pattern(size)) {
		s.t.Fatalf("read %+v, want a PUT of %d bytes of the pattern", f, size)
	}
	return f
}

// wantClosed checks that the other end says nothing more and closes, in any way.
func (s *script) wantClosed() {
	s.t.Helper()
	if b, err := io.ReadAll(s); len(b) > 0 || err != nil && !errors.Is(err, syscall.ECONNRESET) {
		s.t.Fatalf("read %q, %v; want the connection closed", b, err)
	}
}

// wantEOF is wantClosed, where a reset would make a kernel log an error.
func (s *script) wantEOF() {
	s.t.Helper()
	if b, err := io.ReadAll(s); len(b) > 0 || err != nil {
		s.t.Fatalf("read %q, %v; want the end of the stream", b, err)
	}
}

// newServer returns a listening node on a high port of the loopback.
func newServer(t testing.TB, d *tcp.Driver) *node {
	t.Helper()
	d.Port = testenv.FreePort(t)
	return open(t, d, server(loopbackNID()))
}

// newDialer returns a node and the listener that it will dial.
func newDialer(t testing.TB, d *tcp.Driver) (*node, *scriptedListener) {
	t.Helper()
	d.Port = testenv.FreePort(t)
	return open(t, d, client(loopbackNID())), listen(t, loopbackNID(), d.Port)
}
