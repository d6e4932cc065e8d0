package selector

import "errors"

// These errors say why Select finds no path. It does not wrap them, as that would allocate.
var (
	ErrNoRoute            = errors.New("no route to the peer's network")
	ErrSourceDown         = errors.New("the source interface is down")
	ErrPreferredUnhealthy = errors.New("the preferred local interface of this peer is unhealthy")
	ErrNoHealthyLocal     = errors.New("no healthy local interface reaches the peer")
	ErrPeerUnhealthy      = errors.New("the next hop has no healthy interface to resend to")
	ErrNoPath             = errors.New("no other path may be tried")
)

// These errors say why a change is refused. They are wrapped, so test them with errors.Is.
var (
	ErrExists     = errors.New("already exists")
	ErrStaticPeer = errors.New("belongs to a configured peer")
	ErrOwnNID     = errors.New("is a NID of this node")
)
