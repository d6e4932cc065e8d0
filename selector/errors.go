package selector

import "errors"

// Why Select finds no path. It returns them bare, as wrapping would allocate.
var (
	ErrNoRoute        = errors.New("no route to the peer's network")
	ErrSourceDown     = errors.New("the source interface is down")
	ErrPinUnhealthy   = errors.New("the preferred local interface of this peer is unhealthy")
	ErrNoHealthyLocal = errors.New("no healthy local interface reaches the peer")
	ErrPeerUnhealthy  = errors.New("the next hop has no healthy interface to resend to")
	ErrNoPath         = errors.New("no other path may be tried")
)

// Why a change is refused. They come wrapped, for errors.Is.
var (
	ErrExists     = errors.New("already exists")
	ErrStaticPeer = errors.New("belongs to a configured peer")
	ErrOwnNID     = errors.New("is a NID of this node")
)
