package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/internal/o2ibwire"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// noListener reports whether a reject means that nothing listens. A host that uses
// the port only at another of its addresses sends an empty reject.
func noListener(e *verbs.ConnError) bool {
	return e.Reason == verbs.ReasonNoListener ||
		e.Reason == verbs.ReasonConsumer && !slices.ContainsFunc(e.Data, func(b byte) bool { return b != 0 })
}

// rejected reads a reject, and amends the request if asking again could help.
func (d *dial) rejected(e *verbs.ConnError) (f *failure, why o2ibwire.Reason, again bool) {
	n, asked := d.ni, &d.request.Params
	if e.Reason == verbs.ReasonBadMTU {
		return failed(lnd.Rejected, lnd.StageConnect, fmt.Errorf("%s refused the connection: %w", d.peer.nid, ErrMTU),
			fmt.Sprintf("give %s and the peer's interface the same MTU", d.ni.info.Device)), 0, false
	}
	if e.Reason != verbs.ReasonConsumer {
		return failed(lnd.Rejected, lnd.StageConnect, fmt.Errorf("%s: %w", d.peer.nid, e), ""), 0, e.Reason == verbs.ReasonStale
	}
	refusal := &RejectError{Peer: d.peer.nid, Unprivileged: n.unprivileged.Load()}
	var reject o2ibwire.Reject
	if reject.Decode(e.Data) != nil {
		return failed(lnd.Rejected, lnd.StageHandshake, refusal, fmt.Sprintf("check that LNet is what listens on its port %d", n.port)), 0, false
	}
	offered := reject.Params
	refusal.Reason, refusal.QueueDepth = reject.Why.String(), int(offered.QueueDepth)
	d.request.Dst.Stamp = reject.Incarnation
	var err error = refusal
	var cure string
	switch reject.Why {
	case o2ibwire.RejectConnRace, o2ibwire.RejectStale:
		again = true
	case o2ibwire.RejectQueueDepth:
		cure = fmt.Sprintf("it offers a queue depth of %d for our %d; raise its peer_credits", offered.QueueDepth, asked.QueueDepth)
		if again = offered.QueueDepth >= minDepth && offered.QueueDepth < asked.QueueDepth; again {
			n.log.Info("the peer accepts only a lower queue depth", "peer", d.peer.nid, "asked", asked.QueueDepth, "offered", offered.QueueDepth)
			n.counters.depthLowered.Add(1)
		}
	case o2ibwire.RejectFragments:
		again = offered.MaxFrags > 0 && min(offered.MaxFrags, o2ibwire.MaxFragments) != asked.MaxFrags
	case o2ibwire.RejectNoResources:
		cure = "it is out of memory or at a limit; see its log"
	case o2ibwire.RejectEarly:
		cure = "its LNet is still starting; try again"
	case o2ibwire.RejectIncompatible:
		cure = fmt.Sprintf("it wants o2iblnd version %#x, and only %#x is supported", reject.Version, o2ibwire.Version)
	case o2ibwire.RejectFatal:
		cure = "check the network number, and that it allows our NID"
		if refusal.Unprivileged && reject.Incarnation != 0 { // It has the NID; see checkRequest.
			err, cure = withSentinel{refusal, lnd.ErrPrivilege}, "it wants a source port below 1024; grant CAP_NET_BIND_SERVICE"
		} else if refusal.Unprivileged {
			cure += "; if it wants a source port below 1024, grant CAP_NET_BIND_SERVICE"
		}
	}
	if again {
		d.learn(&reject)
	}
	return failed(lnd.Rejected, lnd.StageHandshake, err, cure), reject.Why, again
}

// learn amends the request by the limits that a reject states. Every reject of a
// kernel that has the NID states both.
func (d *dial) learn(r *o2ibwire.Reject) {
	asked, offered := d.request.Params, r.Params
	limits := peerLimits{stamp: r.Incarnation, depth: offered.QueueDepth, frags: cmp.Or(offered.MaxFrags, asked.MaxFrags)}
	if limits.depth < minDepth {
		limits.depth = asked.QueueDepth
	}
	d.adopt(limits)
	d.ni.rememberLimits(d.peer.nid, limits)
}

// lacksRoute reports whether the routing table has no way to the peer. rdma_cm does
// not say so: without a route it looks for the peer on the link, and times out.
func (d *dial) lacksRoute() bool {
	n := d.ni
	if !n.driver.onHost() {
		return false
	}
	_, err := hostnet.SourceFor(n.local.NID.Addr(), d.peer.nid.Addr())
	return errors.Is(err, syscall.ENETUNREACH) || errors.Is(err, syscall.EHOSTUNREACH)
}

// classify turns any error of a dial but a peer's reject into a failure.
func (d *dial) classify(err error) *failure {
	n, nid, stage := d.ni, d.peer.nid, d.currentStage()
	const silentCure = "check that it is up and has RDMA, and for RoCE that UDP port 4791 is open"
	e, fromPeer := errors.AsType[*verbs.ConnError](err)
	named := fmt.Errorf("%s: %w", nid, err)
	switch {
	case errors.Is(err, ErrProtocol):
		return failedWith(lnd.Rejected, hostError(stage, err))
	case errors.Is(err, verbs.ErrDeviceGone):
		return failed(lnd.LocalDropped, stage, err, deviceGoneCure)
	case errors.Is(err, context.DeadlineExceeded):
		return failed(lnd.ConnectError, stage, withSentinel{fmt.Errorf("no answer from %s in %s", nid, n.timeout), err}, silentCure)
	case errors.Is(err, syscall.EADDRNOTAVAIL), errors.Is(err, verbs.ErrNoDevice):
		return failedWith(lnd.LocalNoRoute, hostError(stage, err))
	case errors.Is(err, verbs.ErrDisconnected):
		return failed(lnd.ConnectError, stage, named, "")
	case !fromPeer:
		return failedWith(lnd.LocalError, hostError(stage, err))
	// Only on InfiniBand does the resolution of a route ask anybody: the subnet manager.
	case e.Kind == verbs.ErrRoute && errors.Is(err, syscall.ETIMEDOUT):
		return failed(lnd.Unreachable, stage, named, "the path query got no answer; check that a subnet manager runs (`sminfo`)")
	case e.Kind == verbs.ErrRoute && errors.Is(err, syscall.EINVAL):
		return failed(lnd.Unreachable, stage, named, fmt.Sprintf(
			"the subnet manager knows no path; check that both ports are in the partition (P_Key) of %s, and one of them a full member", n.info.Device))
	case e.Kind == verbs.ErrAddr && d.lacksRoute():
		named = withSentinel{fmt.Errorf("%s: %w", nid, syscall.ENETUNREACH), err}
		fallthrough
	case e.Kind == verbs.ErrRoute, errors.Is(err, syscall.ENETUNREACH):
		return failed(lnd.Unreachable, stage, named, fmt.Sprintf("check that %s has a route to it", n.info.Device))
	case e.Kind == verbs.ErrAddr:
		return failed(lnd.AddressError, stage, named, fmt.Sprintf("check the address, and that the host answers on %s", n.info.Device))
	case e.Kind == verbs.ErrUnreachable && errors.Is(err, syscall.ECONNREFUSED):
		return failed(lnd.ConnectError, stage, fmt.Errorf("%s: %w: UDP port 4791 is closed", nid, ErrNoRoCE),
			"check that it has a RoCE v2 device or an `lnet serve` on that address, and that no firewall rejects the port")
	case e.Kind == verbs.ErrUnreachable:
		return failed(lnd.Unreachable, stage, named, silentCure)
	case noListener(e):
		return failed(lnd.ConnectError, stage, fmt.Errorf("%w on rdma_cm port %d of %s", ErrNoListener, n.port, nid.Addr()),
			"check that LNet is up there with an o2ib NID on that address, and the port")
	}
	return failed(lnd.ConnectError, stage, named, "")
}
