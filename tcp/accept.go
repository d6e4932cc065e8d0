package tcp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp/internal/sock"
	"github.com/lnetgo/lnetgo/wire"
)

var errUnknownNID = errors.New("no such NID here")

// serve runs the listener's side of a handshake.
func (l *listener) serve(h *handshake, place *backend.Handshake) {
	n, hello, err := l.readGreeting(h.socket)
	switch {
	case !l.admission.EndHandshake(place):
	case errors.Is(err, errUnknownNID):
		l.unknownNIDs.Add(1)
		l.logger.Warn("refusing a connection", "from", h.from, "error", err)
	case err != nil:
		l.admission.Counters.Add(backend.HandshakeFailures, 1)
		l.logger.Warn("bad handshake", "from", h.from, "error", cause(err))
	case n.admit(h, &hello):
		return
	}
	h.socket.Release()
}

// readGreeting reads the acceptor request and the HELLO. If we do not know their
// version, it answers with one that we do, as a kernel does.
func (l *listener) readGreeting(socket io.ReadWriter) (n *ni, hello sockwire.Hello, err error) {
	request, err := readRequest(socket)
	if _, ok := errors.AsType[*sockwire.VersionError](err); ok {
		answer, _ := (&sockwire.Request{Version: 1}).AppendBinary(nil)
		_, _ = socket.Write(answer) // The connection closes either way.
	}
	if err != nil {
		return nil, hello, err
	}
	if n = l.find(request.NID); n == nil {
		return nil, hello, fmt.Errorf("%w: %s", errUnknownNID, request.NID)
	}
	hello, err = sockwire.ReadHello(socket)
	if _, ok := errors.AsType[*sockwire.VersionError](err); ok {
		answer := n.refusalHello(defaultVersion(n.addr), n.config.NID, n.baseIncarnation)
		_, _ = socket.Write(encodeHello(&answer))
	}
	switch {
	case err != nil:
	case !hello.Type.IsValid():
		err = fmt.Errorf("%w: it asks for a connection of type %s", sockwire.ErrBadHello, hello.Type)
	case hello.Version != sockwire.V4 && n.addr.Is6():
		err = fmt.Errorf("%w: version %d cannot name an IPv6 NID", sockwire.ErrBadHello, hello.Version)
	}
	return n, hello, err
}

// guardedVersion marks an acceptor request, otherwise of version 2, that a kernel
// turns down before it reads the HELLO. See dialer.greeting.
const guardedVersion = 0x80000002

func readRequest(r io.Reader) (sockwire.Request, error) {
	var prefix [sockwire.PrefixSize]byte
	n, err := io.ReadAtLeast(r, prefix[:], 4)
	if err == nil && binary.LittleEndian.Uint32(prefix[:]) == sockwire.RequestMagic {
		_, err = io.ReadFull(r, prefix[n:])
		if n = len(prefix); binary.LittleEndian.Uint32(prefix[4:]) == guardedVersion {
			binary.LittleEndian.PutUint32(prefix[4:], 2)
		}
	}
	if err != nil {
		return sockwire.Request{}, err
	}
	return sockwire.ReadRequest(io.MultiReader(bytes.NewReader(prefix[:n]), r))
}

func defaultVersion(addr netip.Addr) uint32 {
	if addr.Is6() {
		return sockwire.V4
	}
	return sockwire.V3
}

// refusalHello returns a listener's HELLO of type NONE.
func (n *ni) refusalHello(version uint32, to wire.NID, incarnation uint64) sockwire.Hello {
	return sockwire.Hello{
		Version: version, Type: sockwire.ConnNone, Src: n.config.NID, SrcPID: n.config.PID, SrcIncarnation: incarnation, Dst: to,
	}
}

func encodeHello(hello *sockwire.Hello) []byte {
	b, _ := hello.AppendBinary(nil) // Open and readGreeting have checked the NIDs.
	return b
}

// An incomingDial is an accepted connection whose HELLO has been read.
type incomingDial struct {
	*handshake
	hello *sockwire.Hello
	peer  wire.ProcessID // who we take the dialer for
}

func (c *incomingDial) privileged() bool { return c.from.Port() <= sock.MaxPrivilegedPort }

func (c *incomingDial) mayBeKernel() bool {
	return c.privileged() && !c.peer.PID.IsUser() && c.hello.SrcIncarnation&ownMark == 0
}

// answer returns our HELLO to c. A kernel gets what a kernel would send. Any other
// dialer also learns the PID that we know it by, which tells it whether we
// believed it, and the reason for a refusal.
func (n *ni) answer(c *incomingDial, incarnation uint64, why refusal) []byte {
	hello := n.refusalHello(c.hello.Version, c.peer.NID, incarnation)
	if why == notRefused {
		hello.Type = c.hello.Type.Invert()
	}
	if !c.mayBeKernel() {
		hello.DstPID, hello.DstIncarnation = c.peer.PID, uint64(why)
	}
	return encodeHello(&hello)
}

// identify decides who a dialer is, and whether it may connect.
func (n *ni) identify(c *incomingDial) refusal {
	net, from := n.config.NID.Net(), c.from.Addr()
	source := wire.NIDFromAddr(net, from)
	c.peer = wire.ProcessID{NID: c.hello.Src, PID: c.hello.SrcPID}
	if !c.privileged() && !c.peer.PID.IsUser() && !n.driver.onHighPort() {
		c.peer = wire.ProcessID{NID: source, PID: wire.UserFlag | wire.PID(c.from.Port())}
	}
	claimed, subnet := c.peer.NID, n.link.Subnet
	// A kernel whose interface has several addresses may dial from any of them.
	secondAddress := c.privileged() && subnet.Contains(from) && subnet.Contains(claimed.Addr())
	allowed := func(nid wire.NID) bool { return n.config.Allow.IsEmpty() || n.config.Allow.Contains(nid) }
	switch {
	case !hasUsableAddress(claimed) || claimed.Net() != net || claimed != source && !secondAddress && !n.driver.AllowNAT:
		n.counters.Add(backend.RefusedAddressMismatch, 1)
		return refusedAddress
	case !allowed(claimed) || !allowed(source) && !n.driver.AllowNAT:
		n.counters.Add(backend.RefusedNotAllowed, 1)
		return refusedNotAllowed
	}
	return notRefused
}

// admit answers a HELLO, and reports whether the socket now belongs to a session.
func (n *ni) admit(h *handshake, hello *sockwire.Hello) bool {
	c := &incomingDial{handshake: h, hello: hello}
	why, incarnation := n.identify(c), n.baseIncarnation
	if why == notRefused {
		if why, incarnation = n.join(c); why == notRefused {
			return true
		}
	}
	known, listed := refusals[why]
	if listed {
		n.config.Logger.Warn("refusing a connection", "from", h.from, "peer", c.peer, "reason", known.why, "setting", known.setting)
	}
	// A kernel sends NONE only for a race or a spare connection, and otherwise
	// just closes. Up to 2.16 a dialer that gets NONE never gives up. From 2.17 it
	// fails its messages after three, with a positive errno and the blame on itself.
	kernelSendsNone := why == refusedRace || known.atLimit && !isFirst(hello.Type)
	if why != refusedClosing && (kernelSendsNone || !c.mayBeKernel()) {
		_, _ = h.socket.Write(n.answer(c, incarnation, why))
	}
	return false
}

// join adds an accepted connection to the peer's session. With a refusal it
// returns the incarnation to give.
func (n *ni) join(c *incomingDial) (refusal, uint64) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return refusedClosing, n.baseIncarnation
	}
	hello, from := c.hello, c.from.Addr()
	s, incarnation := n.sessions[c.peer], n.baseIncarnation
	if s != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		incarnation = s.incarnation()
		if !s.ended && s.losesRace(hello) {
			n.counters.races.Add(1)
			return refusedRace, incarnation
		}
		if !s.ended && s.hasRestarted(hello) {
			s.endForRestart()
		}
	}
	if s != nil && c.mayBeKernel() && s.lacksBulk(hello.Type.Invert()) {
		n.admission.AdmitPastLimit(from)
	} else if err := n.admission.Admit(from); err != nil && err.Counter == backend.RefusedMaxConns {
		return refusedMaxConns, incarnation
	} else if err != nil {
		return refusedMaxPerAddress, incarnation
	}
	c.socket.OnRelease(func() { n.admission.Release(from) })
	if s == nil || s.ended {
		s = n.newSession(c.peer)
		defer s.mu.Unlock()
		if c.mayBeKernel() && hello.Type == sockwire.ConnControl {
			time.AfterFunc(min(bulkWarningDelay, n.config.Timeout), s.warnIfNoBulk)
		}
	}
	n.backoffs.Record(c.peer, backend.Outcome{})
	c.socket.SetTOS(n.addr, n.driver.TOS)
	accepted := newConn(s, c.socket, from, hello)
	accepted.accepted, accepted.prefix = true, n.answer(c, s.incarnation(), notRefused)
	n.counters.Add(backend.Accepts, 1)
	s.attach(accepted, hello)
	return notRefused, 0
}

// bulkWarningDelay is how long a kernel that has dialled us may take to open its bulk
// connections before we suspect that it dials them at another port.
const bulkWarningDelay = 5 * time.Second

func (s *session) warnIfNoBulk() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := s.ni; !s.ended && len(s.conns) == 1 {
		n.tasks.Go(func() {
			n.config.Logger.Warn("a peer opened no bulk connection; from Lustre 2.17 they have a port of their own, by default 988",
				"peer", s.peer, "setting", bulkPortSetting)
		})
	}
}

// isFirst reports whether kind is a type that a dialer opens before any other.
func isFirst(kind sockwire.ConnType) bool {
	return kind == sockwire.ConnControl || kind == sockwire.ConnAny
}

// losesRace reports whether the peer's dial must give way to ours. The higher NID
// wins, unless our dial is getting no answer.
func (s *session) losesRace(hello *sockwire.Hello) bool {
	if len(s.conns) > 0 && hello.SrcIncarnation != s.peerIncarnation {
		return false
	}
	if s.dial.active && !s.watch.silent && s.peer.NID.Compare(s.ni.config.NID) < 0 {
		return true
	}
	// Our dial finished first. A kernel would close its own as a duplicate, and with
	// it all the others. If it has lost our connection without our knowing, the NOOP
	// makes it send a reset.
	if len(s.conns) > 0 && !s.conns[0].accepted && isFirst(hello.Type) && s.peer.NID != s.ni.config.NID {
		s.nudge()
		return true
	}
	return false
}

// hasRestarted reports whether a dialer no longer has the session's connections.
func (s *session) hasRestarted(hello *sockwire.Hello) bool {
	if len(s.conns) == 0 {
		return false
	}
	secondControl := hello.Type == sockwire.ConnControl && s.conns[0].kind == hello.Type && s.conns[0].accepted
	return secondControl || !s.matches(hello)
}

func (s *session) matches(hello *sockwire.Hello) bool {
	return hello.SrcIncarnation == s.peerIncarnation && hello.Version == s.version
}

func (s *session) endForRestart() {
	s.ni.counters.restarts.Add(1)
	s.end(failure(lnd.RemoteDropped, lnd.StageTransfer, "", "%s has restarted or given up its connections", s.peer), drain)
}
