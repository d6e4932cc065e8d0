package tcp

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp/internal/sock"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// minHangUpWait is the least time that a listener gets to refuse a source port.
	minHangUpWait = 200 * time.Millisecond
	// hangUpPoll is the step in which that time is counted, so that a pause of this
	// whole host uses up only one step.
	hangUpPoll = 20 * time.Millisecond
)

// open dials one connection and adds it to the session. After a failure it says
// whether asking again may help.
func (d *dialer) open(kind sockwire.ConnType) (r lnd.Result, retry bool) {
	first := kind == sockwire.ConnControl
	start := time.Now()
	d.kind, d.helloUnsent = kind, true
	socket, r := d.connect(first)
	if socket == nil {
		return r, false
	}
	d.report(lnd.Connected, wire.NID{})
	hello := d.hello(kind)
	answer, err := d.exchange(socket, &hello)
	if err != nil {
		d.release(socket)
		if isHangUp(err) && first {
			return d.explainHangUp(&hello, time.Since(start))
		}
		return d.handshakeFailure(err), false
	}
	d.report(lnd.Answered, wire.NID{})
	if r, retry = d.checkAnswer(&hello, &answer); r.Status == lnd.OK {
		d.report(lnd.Established, answer.Dst)
		r = d.adopt(socket, &answer)
	}
	if r.Status != lnd.OK {
		d.release(socket)
	}
	return r, retry
}

func (d *dialer) report(passed lnd.Milestone, knownAs wire.NID) {
	d.n.config.Trace.Report(lnd.Progress{Peer: d.s.peer.NID, Passed: passed, HighPort: d.highPort, KnownAs: knownAs})
}

func (d *dialer) hello(kind sockwire.ConnType) sockwire.Hello {
	version := d.version
	switch {
	case d.n.addr.Is6():
		version = sockwire.V4
	case version == 0 && d.highPort:
		// A kernel allows a high port only this one connection. From version 3 it would
		// look for another to send its keepalives on, and log each failure.
		version = sockwire.V2
	case version == 0:
		version = sockwire.V3
	}
	if version == sockwire.V2 && kind == sockwire.ConnControl && d.highPort {
		kind = sockwire.ConnAny
	}
	c := &d.n.config
	return sockwire.Hello{Version: version, Type: kind, Src: c.NID, SrcPID: c.PID, SrcIncarnation: d.s.incarnation(), Dst: d.s.peer.NID}
}

// greeting returns the acceptor request and the HELLO. Where the HELLO would halt
// a kernel that happens to use our port, the request is one that it turns down.
func (d *dialer) greeting(hello *sockwire.Hello) ([]byte, error) {
	request := sockwire.NewRequest(hello.Dst)
	b, err := request.AppendBinary(nil)
	if err != nil {
		return nil, err
	}
	if d.kernelMayAssert() {
		binary.LittleEndian.PutUint32(b[4:], guardedVersion)
	}
	return hello.AppendBinary(b)
}

func (d *dialer) exchange(socket *sock.Socket, hello *sockwire.Hello) (answer sockwire.Hello, err error) {
	d.s.mu.Lock()
	d.s.dial.stage = lnd.StageHandshake
	d.s.mu.Unlock()
	b, err := d.greeting(hello)
	if err == nil {
		err = d.waitUpTo(socket, d.n.config.Timeout)
	}
	if err == nil {
		var written int
		written, err = socket.Write(b)
		d.helloUnsent = written == 0
	}
	if err != nil {
		return answer, err
	}
	return sockwire.ReadHello(answerReader{d, socket, isFirst(hello.Type)})
}

// greetBeforeClosing sends the greeting on a connection that Close has interrupted
// just after it connected, as happens in a starved process. A kernel logs an error
// for a connection that closes without one.
func (d *dialer) greetBeforeClosing(socket *sock.Socket) {
	if connected, _ := socket.Connected(); !connected {
		return
	}
	hello := d.hello(d.kind)
	if b, err := d.greeting(&hello); err == nil && socket.SetDeadline(time.Time{}) == nil {
		_, _ = socket.Write(b) // An unused socket has room for it.
	}
}

// answerReader reads from a listener, and notices if the path falls silent.
type answerReader struct {
	*dialer
	socket *sock.Socket
	first  bool
}

func (r answerReader) Read(b []byte) (int, error) {
	for {
		if err := r.waitUpTo(r.socket, checkInterval); err != nil {
			return 0, err
		}
		if n, err := r.socket.Read(b); !errors.Is(err, os.ErrDeadlineExceeded) {
			return n, err
		}
		d := r.socket.Delivery()
		r.setSilent(d.Awaiting && d.SinceHeard >= silenceAfter(d), r.first)
	}
}

func (d *dialer) handshakeFailure(err error) lnd.Result {
	rejected := func(cure, format string, args ...any) lnd.Result {
		return failure(lnd.Rejected, lnd.StageHandshake, cure, format, args...)
	}
	magic, wrongMagic := errors.AsType[*sockwire.MagicError](err)
	_, wrongVersion := errors.AsType[*sockwire.VersionError](err)
	switch {
	case err == errUnwanted:
		return unwanted()
	case isHangUp(err):
		return rejected("check its network number, and that it allows our NID",
			"%s %w, so it likely has no NID %s", d.remote, ErrHungUp, d.s.peer.NID)
	case wrongMagic && binary.LittleEndian.Uint32(magic.Bytes[:]) == sockwire.RequestMagic:
		if d.kernelMayAssert() {
			return d.noPrivilegedPort(lnd.Rejected, lnd.StageHandshake, nil)
		}
		return rejected("", "%s %w: it turned the acceptor request down", d.remote, ErrVersion)
	case wrongMagic:
		return rejected("check the acceptor port", "%s %w: its answer starts with %+q", d.remote, ErrNotLNet, magic.Bytes[:])
	case wrongVersion:
		return rejected("", "%s %w: %w", d.remote, ErrVersion, err)
	case err == io.ErrUnexpectedEOF || errors.Is(err, sockwire.ErrBadHello):
		return rejected("check the acceptor port", "%s %w: %w", d.remote, ErrNotLNet, err)
	case errors.Is(err, os.ErrDeadlineExceeded):
		d.s.mu.Lock()
		defer d.s.mu.Unlock()
		return d.s.dialProgress(lnd.ConnectError)
	}
	return failure(lnd.ConnectError, lnd.StageHandshake, "", "%s: %w", d.remote, cause(err))
}

// explainHangUp finds the likeliest of the reasons that a listener has for closing
// in silence: our version, our source port, or a NID that it lacks.
func (d *dialer) explainHangUp(hello *sockwire.Hello, took time.Duration) (r lnd.Result, retry bool) {
	r = d.handshakeFailure(io.EOF)
	if hello.Version == sockwire.V4 && d.n.addr.Is4() {
		d.version = sockwire.V3 // A reset may have overtaken the answer that names this version.
		return r, true
	}
	if !d.highPort {
		return r, false
	}
	d.s.mu.Lock()
	known := d.s.dial.hungUp
	d.s.mu.Unlock()
	if known.Err != nil {
		return known, false
	}
	if d.closesBeforeRequest(hello, minHangUpWait+3*took) {
		r = d.noPrivilegedPort(lnd.Rejected, lnd.StageHandshake, ErrHungUp)
	}
	d.s.mu.Lock()
	d.s.dial.hungUp = r
	d.s.mu.Unlock()
	return r, false
}

// closesBeforeRequest reports whether the listener refuses our source port. It
// connects again and at first sends nothing, because a port is refused before
// anything is read.
func (d *dialer) closesBeforeRequest(hello *sockwire.Hello, wait time.Duration) bool {
	d.ports = highPort
	socket, _ := d.connect(true)
	if socket == nil {
		return false
	}
	defer d.release(socket)
	for range min(wait, time.Second) / hangUpPoll {
		if d.waitUpTo(socket, hangUpPoll) != nil {
			return false
		}
		if _, err := socket.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
			return isHangUp(err)
		}
	}
	// A kernel's only acceptor thread is waiting for the request. Sending it frees
	// that thread, and makes the kernel log the real reason.
	if b, err := d.greeting(hello); err == nil && d.waitUpTo(socket, wait) == nil {
		_, _ = socket.Write(b)
	}
	return false
}

// checkAnswer checks the listener's HELLO, and after a failure says whether another
// attempt may help.
func (d *dialer) checkAnswer(hello, answer *sockwire.Hello) (r lnd.Result, retry bool) {
	rejected := func(cure, format string, args ...any) lnd.Result {
		return failure(lnd.Rejected, lnd.StageHandshake, cure, format, args...)
	}
	d.peerIsOurs = answer.DstPID != 0
	d.identityAccepted = !d.highPort || d.peerIsOurs && answer.DstPID == hello.SrcPID
	switch from := (wire.ProcessID{NID: answer.Src, PID: answer.SrcPID}); {
	case from != d.s.peer:
		return rejected("check the NID, and any NAT on the path", "%s %w: it is %s, not %s", d.remote, ErrWrongPeer, from, d.s.peer), false
	case answer.Type == sockwire.ConnNone:
		if answer.Version != hello.Version {
			d.version = answer.Version
		}
		why, listed := refusals[refusal(answer.DstIncarnation)]
		if !listed || !d.peerIsOurs {
			return rejected("check that no other host or program uses our NID", "%s %w again and again", d.s.peer.NID, ErrRefused), true
		}
		if why.atLimit {
			return rejected(why.cure, "%s %w: %w: %s", d.s.peer.NID, ErrRefused, lnd.ErrLimit, why.why), false
		}
		if refusal(answer.DstIncarnation) == refusedAddress {
			return rejected(why.cure, "%s %w from %s: %w", d.s.peer.NID, ErrRefused, hello.Src, ErrWrongSource), false
		}
		return rejected(why.cure, "%s %w from %s: %s", d.s.peer.NID, ErrRefused, hello.Src, why.why), false
	case answer.Type != hello.Type.Invert():
		return rejected("", "%s %w: it answered %s with %s", d.remote, ErrNotLNet, hello.Type, answer.Type), false
	}
	return lnd.Result{}, false
}

// adopt adds a connection to the session.
func (d *dialer) adopt(socket *sock.Socket, answer *sockwire.Hello) lnd.Result {
	s := d.s
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.ended && len(s.conns) > 0 && !s.matches(answer) {
		if d.onBulkPort() {
			return failure(lnd.Rejected, lnd.StageHandshake, "", "%s %w: another LNet has that port", d.remote, ErrWrongPeer)
		}
		s.endForRestart()
	}
	if s.ended {
		return unwanted()
	}
	c := newConn(s, socket, d.remote.Addr(), answer)
	if !d.identityAccepted && answer.Dst != d.n.config.NID {
		c.alias = answer.Dst
	}
	switch d.version = answer.Version; {
	case d.highPort:
		d.ports = highPort
	case !d.peerIsOurs || !d.n.config.PID.IsUser() && !d.n.driver.onHighPort():
		d.ports = cmp.Or(d.ports, privilegedPort)
	}
	s.dial.socket = nil
	s.attach(c, answer)
	return lnd.Result{}
}
