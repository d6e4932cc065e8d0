package tcp

import (
	"cmp"
	"errors"
	"net/netip"
	"os"
	"time"

	"github.com/lnetgo/lnetgo/internal/backend"
	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp/internal/sock"
)

const (
	// These bound the attempts that are answered with NONE, for the first connection
	// and for the first of each bulk type.
	maxFirstRefusals = 8
	maxBulkRefusals  = 3

	// These are how long Close lets a handshake run with a peer that has not answered
	// yet, and with one that has.
	firstDialGrace = 250 * time.Millisecond
	bulkDialGrace  = 2 * time.Second
)

// dialState is what a session knows of its dialer. The session's lock guards it.
type dialState struct {
	done         chan struct{} // nil if the session never dialled
	active       bool          // a dial is under way, and not just waiting for its turn
	probeWaiting bool          // a probe is queued, so no back-off applies
	stage        lnd.Stage
	began        time.Time    // the present connection's
	socket       *sock.Socket // the one whose handshake is under way
	interrupted  bool
	hungUp       lnd.Result
}

// interrupt makes the dialer give up at once.
func (d *dialState) interrupt() {
	if d.interrupted = true; d.socket != nil {
		_ = d.socket.SetDeadline(longAgo)
	}
}

// A dialer opens a session's connections, one after another.
type dialer struct {
	s        *session
	n        *ni
	remote   netip.AddrPort
	deadline time.Time

	version          uint32 // zero until the first source port is known
	ports            portPolicy
	highPort         bool // the last connection came from a port above 1023
	portsExhausted   bool // we have the privilege, but every such port is in use
	identityAccepted bool // the listener knows us by our own NID and PID
	peerIsOurs       bool // the listener is not a kernel

	kind        sockwire.ConnType // the present connection's
	helloUnsent bool              // nothing has been written on it
}

// startDial starts the dialer of a new session, and releases the lock that
// newSession took.
func (s *session) startDial(last backend.Backoff, probeWaiting bool) {
	defer s.mu.Unlock()
	s.dial = dialState{done: make(chan struct{}), probeWaiting: probeWaiting, stage: lnd.StageConnect}
	if time.Since(last.At) < backend.MaxBackoff && !probeWaiting {
		s.dial.hungUp = last.Diagnosis
	}
	d := &dialer{s: s, n: s.ni, remote: s.remote(), version: uint32(s.ni.driver.Version)}
	s.workers.Go(func() { d.run(time.Until(last.NextDial())) })
}

func (s *session) remote() netip.AddrPort {
	return netip.AddrPortFrom(s.peer.NID.Addr(), s.ni.driver.port())
}

// dialProgress returns the result of a message that ends while it waits for the
// dial. Its error says how far the dial has come.
func (s *session) dialProgress(status lnd.Status) lnd.Result {
	if s.dial.stage == lnd.StageHandshake {
		return failure(status, lnd.StageHandshake, mutePortCure, "%s took the connection but sent no HELLO: %w", s.remote(), os.ErrDeadlineExceeded)
	}
	return failure(status, lnd.StageConnect, silentPortCure, "no answer from %s: %w", s.remote(), os.ErrDeadlineExceeded)
}

// errUnwanted stops a dialer that its session does not need any more.
var errUnwanted = errors.New("the dial is no longer wanted")

func unwanted() lnd.Result {
	return lnd.Result{Status: lnd.Canceled, Err: &lnd.Error{Stage: lnd.StageConnect, Err: errUnwanted}}
}

func (d *dialer) run(delay time.Duration) {
	s := d.s
	defer close(s.dial.done)
	for {
		d.pause(delay, true)
		r := d.openFirst()
		if r.Status == lnd.OK {
			d.openBulk()
		}
		s.mu.Lock()
		s.dial.active = false
		// A message may have come since the dial was found to be unwanted.
		again := r.Status == lnd.Canceled && s.waiting.Len() > 0 && !s.dial.interrupted
		if len(s.conns) == 0 && !again {
			s.end(r, stop)
		}
		s.mu.Unlock()
		if !again {
			return
		}
	}
}

// pause waits, unless the first connection is no longer needed or is needed at once.
func (d *dialer) pause(delay time.Duration, first bool) {
	s := d.s
	for until := time.Now().Add(delay); time.Until(until) > 0; {
		s.mu.Lock()
		over := s.dial.interrupted || first && (s.closing || s.dial.probeWaiting || len(s.conns) > 0)
		s.dial.probeWaiting = false
		s.mu.Unlock()
		if over {
			return
		}
		select {
		case <-s.wakeDialer:
		case <-time.After(time.Until(until)):
		}
	}
}

// openFirst opens the connection that carries everything until there are more.
func (d *dialer) openFirst() lnd.Result {
	if !hasUsableAddress(d.s.peer.NID) || d.remote.Addr().Is4() != d.n.addr.Is4() {
		return failure(lnd.AddressError, lnd.StageRoute, "check the NID",
			"%s is not a host's address that %s can dial", d.s.peer.NID, d.n.config.NID)
	}
	d.deadline = time.Now().Add(d.n.config.Timeout)
	var delay time.Duration
	for refused := 1; ; refused++ {
		r, retry := d.open(sockwire.ConnControl)
		if delay = backend.NextBackoff(delay); !retry || refused == maxFirstRefusals || time.Until(d.deadline) < 2*delay {
			return r
		}
		d.s.mu.Lock()
		d.s.dial.active = false
		d.s.mu.Unlock()
		d.pause(delay, true)
	}
}

// openBulk opens the typed connections. If one fails, the session makes do with
// those that it has.
func (d *dialer) openBulk() {
	if !d.identityAccepted {
		return // The peer would take each connection for another process.
	}
	// On a host of one of our own nodes, port 988 is likelier to be a kernel's.
	if port := d.n.driver.bulkPort(); port != DefaultPort || !d.peerIsOurs {
		d.remote = netip.AddrPortFrom(d.remote.Addr(), port)
	}
	for round := 1; round <= cmp.Or(d.n.driver.CurrentConnsPerPeer(), d.n.connsPerPeer); round++ {
		for _, kind := range []sockwire.ConnType{sockwire.ConnBulkIn, sockwire.ConnBulkOut} {
			if r := d.openMissing(kind, round); r.Status != lnd.OK {
				d.n.config.Logger.Debug("no more connections", "peer", d.s.peer, "error", r.Err)
				return
			}
		}
	}
}

func (d *dialer) openMissing(kind sockwire.ConnType, want int) lnd.Result {
	s := d.s
	var delay time.Duration
	for refused := 1; ; refused++ {
		s.mu.Lock()
		// Closing a version 4 session that lacks a type can halt Lustre 2.16 and 2.17.0.
		owed := want == 1 && d.version == sockwire.V4 && !d.peerIsOurs
		have, over := s.count(kind), s.closing && !owed
		s.mu.Unlock()
		if over {
			return unwanted()
		} else if have >= want {
			return lnd.Result{}
		}
		r, retry := d.openOnEitherPort(kind)
		if !retry || want > 1 || refused == maxBulkRefusals {
			return r
		}
		delay = backend.NextBackoff(delay)
		d.pause(delay, false)
	}
}

// openOnEitherPort falls back from the bulk port to the first connection's, where
// every release takes every type. Releases before 2.17 have no other.
func (d *dialer) openOnEitherPort(kind sockwire.ConnType) (r lnd.Result, retry bool) {
	d.deadline = time.Now().Add(d.n.config.Timeout)
	if r, retry = d.open(kind); r.Status == lnd.OK || r.Status == lnd.Canceled || retry || !d.onBulkPort() {
		return r, retry
	}
	d.n.config.Logger.Debug("not using the bulk port", "peer", d.s.peer, "error", r.Err)
	d.remote = d.s.remote()
	return d.openOnEitherPort(kind)
}

func (d *dialer) onBulkPort() bool { return d.remote.Port() != d.n.driver.port() }

// awaitDialer gives a closing session's handshakes time to finish.
func (s *session) awaitDialer() {
	if s.dial.done == nil {
		return
	}
	for start := time.Now(); ; {
		s.mu.Lock()
		left := firstDialGrace - time.Since(s.dial.began)
		if len(s.conns) > 0 {
			left = bulkDialGrace - max(time.Since(start), time.Since(s.dial.began))
		}
		if left <= 0 || s.watch.silent {
			s.dial.interrupt()
			signal(s.wakeDialer)
			left = time.Hour
		}
		s.mu.Unlock()
		select {
		case <-s.dial.done:
			return
		case <-time.After(left):
		}
	}
}
