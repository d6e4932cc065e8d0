package tcp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp/internal/sock"
	"github.com/lnetgo/lnetgo/wire"
)

var errUnknownNID = errors.New("no such NID here")

// serve runs the listener's side of a handshake.
func (l *listener) serve(h *handshake) {
	n, hello, err := l.readGreeting(h.socket)
	switch {
	case !l.finish(h):
	case errors.Is(err, errUnknownNID):
		l.counters[countRefusedNID].Add(1)
		l.logger.Warn("refusing a connection", "from", h.from, "error", err)
	case err != nil:
		l.counters[countBadHandshakes].Add(1)
		l.logger.Warn("bad handshake", "from", h.from, "error", cause(err))
	case n.admit(h, &hello):
		return
	}
	h.socket.Release()
}

// readGreeting reads the acceptor request and the HELLO. To a version that we
// lack it answers with one of ours, as a kernel does.
func (l *listener) readGreeting(socket io.ReadWriter) (n *ni, hello sockwire.Hello, err error) {
	request, err := readRequest(socket)
	if _, ok := errors.AsType[*sockwire.VersionError](err); ok {
		answer, _ := (&sockwire.Request{Version: 1}).AppendBinary(nil)
		_, _ = socket.Write(answer) // a courtesy before closing
	}
	if err != nil {
		return nil, hello, err
	}
	if n = l.find(request.NID); n == nil {
		return nil, hello, fmt.Errorf("%w: %s", errUnknownNID, request.NID)
	}
	hello, err = sockwire.ReadHello(socket)
	if _, ok := errors.AsType[*sockwire.VersionError](err); ok {
		self := wire.ProcessID{NID: n.config.NID}
		_, _ = socket.Write(n.answer(defaultVersion(n.addr), self, sockwire.ConnNone, n.born, notRefused))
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

// answer returns a listener's HELLO. A kernel leaves DstPID zero; ours is the
// PID that we know the dialer by, which tells it whether we believed it.
func (n *ni) answer(version uint32, to wire.ProcessID, kind sockwire.ConnType, incarnation uint64, why refusal) []byte {
	hello := sockwire.Hello{
		Version: version, Type: kind, Src: n.config.NID, SrcPID: n.config.PID, SrcIncarnation: incarnation,
		Dst: to.NID, DstPID: to.PID, DstIncarnation: uint64(why),
	}
	b, _ := hello.AppendBinary(nil) // Open and readGreeting have checked the names
	return b
}

// identify decides who a dialer is.
func (n *ni) identify(from netip.AddrPort, hello *sockwire.Hello) (wire.ProcessID, refusal) {
	net := n.config.NID.Net()
	peer := wire.ProcessID{NID: hello.Src, PID: hello.SrcPID}
	if from.Port() > sock.MaxPrivilegedPort && !peer.PID.IsUser() && !n.driver.onHighPort() {
		peer = wire.ProcessID{NID: wire.NIDFromAddr(net, from.Addr()), PID: wire.UserFlag | wire.PID(from.Port())}
	}
	switch {
	case !hasUsableAddress(peer.NID) || peer.NID.Net() != net || peer.NID.Addr() != from.Addr() && !n.driver.AllowNAT:
		return peer, refusedAddress
	case !n.config.Allow.IsEmpty() && !n.config.Allow.Contains(peer.NID):
		return peer, refusedNotAllowed
	}
	return peer, notRefused
}

// admit answers a HELLO, and reports whether the socket now belongs to a session.
func (n *ni) admit(h *handshake, hello *sockwire.Hello) bool {
	peer, why := n.identify(h.from, hello)
	incarnation := n.born
	if why == notRefused {
		if why, incarnation = n.join(h, peer, hello); why == notRefused {
			return true
		}
	}
	known, listed := refusals[why]
	if listed {
		n.counters[known.counter].Add(1)
		n.config.Logger.Warn("refusing a connection", "from", h.from, "peer", peer, "reason", known.why)
	}
	// A kernel takes NONE to mean "try again", and would never give up.
	mayBeKernel := h.from.Port() <= sock.MaxPrivilegedPort && !peer.PID.IsUser()
	if why != refusedClosing && (!listed || known.atLimit || !mayBeKernel) {
		_, _ = h.socket.Write(n.answer(hello.Version, peer, sockwire.ConnNone, incarnation, why))
	}
	return false
}

// join adds an accepted connection to the peer's session. With a refusal it
// returns the incarnation to give.
func (n *ni) join(h *handshake, peer wire.ProcessID, hello *sockwire.Hello) (refusal, uint64) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return refusedClosing, n.born
	}
	s, incarnation := n.sessions[peer], n.born
	if s != nil {
		s.mu.Lock()
		defer s.mu.Unlock()
		incarnation = s.incarnation()
		if !s.ended && s.losesRace(hello) {
			n.counters[countRaces].Add(1)
			return refusedRace, incarnation
		}
		if !s.ended && s.startsAfresh(hello) {
			s.restarted()
		}
	}
	if why := n.driver.accepted.enter(n.driver, h.from.Addr()); why != notRefused {
		return why, incarnation
	}
	if s == nil || s.ended {
		s = n.newSession(peer)
		s.mu.Lock()
		defer s.mu.Unlock()
	}
	delete(n.backoffs, peer)
	h.socket.SetTOS(n.addr, n.driver.TOS)
	c := newConn(s, h.socket, h.from.Addr(), hello)
	c.accepted = true
	h.socket.OnRelease = func() { n.driver.accepted.leave(h.from.Addr()) }
	c.lead = n.answer(hello.Version, peer, c.kind, s.incarnation(), notRefused)
	n.counters[countAccepted].Add(1)
	s.attach(c, hello)
	return notRefused, 0
}

// isFirst reports the types that a dialer opens before any other.
func isFirst(kind sockwire.ConnType) bool {
	return kind == sockwire.ConnControl || kind == sockwire.ConnAny
}

// losesRace reports whether the peer's dial must give way to ours. The higher
// NID wins, unless its own dial is getting nowhere.
func (s *session) losesRace(hello *sockwire.Hello) bool {
	if len(s.conns) > 0 && hello.SrcIncarnation != s.peerIncarnation {
		return false
	}
	if s.dial.active && !s.watch.silent && s.peer.NID.Compare(s.ni.config.NID) < 0 {
		return true
	}
	// Ours finished first; a kernel would close the duplicate, and so all. Should
	// it have lost ours without our knowing, the NOOP draws a reset.
	if len(s.conns) > 0 && !s.conns[0].accepted && isFirst(hello.Type) && s.peer.NID != s.ni.config.NID {
		s.nudge()
		return true
	}
	return false
}

// startsAfresh reports whether a dialer no longer has the session's connections.
func (s *session) startsAfresh(hello *sockwire.Hello) bool {
	if len(s.conns) == 0 {
		return false
	}
	secondControl := hello.Type == sockwire.ConnControl && s.conns[0].kind == hello.Type && s.conns[0].accepted
	return secondControl || !s.matches(hello)
}

func (s *session) matches(hello *sockwire.Hello) bool {
	return hello.SrcIncarnation == s.peerIncarnation && hello.Version == s.version
}

func (s *session) restarted() {
	s.ni.counters[countRestarts].Add(1)
	s.end(failure(lnd.RemoteDropped, lnd.StageTransfer, "", "%s has restarted or given up its connections", s.peer), drain)
}
