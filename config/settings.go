// Package config reads the LNet configuration that a Lustre site already has,
// and starts a node from it.
//
// [Load] takes the YAML of "lnetctl export" (Lustre 2.12 to 2.17), the lines of a
// modprobe.d file or an lnet_routes.conf, and gives [Settings]: what the file means
// on one [Host]. [Parse] reads several together.
// [Settings.NodeConfig] turns that into the configuration of a node, and
// [Export] a running node back into Settings, which can be written as YAML that
// "lnetctl import" accepts.
package config

import (
	"fmt"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Limits on one file, or for ranges on all that are read together. Whatever exceeds them is refused before it costs memory.
const (
	// MaxFileSize is the size of the largest file, in bytes.
	MaxFileSize = 16 << 20
	// MaxExpansion is how many NIDs, networks and routes its ranges may stand
	// for, and how many values its YAML aliases may.
	MaxExpansion = 16384
	// MaxYAMLItems is how many keys and list items its YAML may have.
	MaxYAMLItems = 1 << 20
)

// Settings is what a configuration says. It holds only what was written, and
// no defaults.
type Settings struct {
	NIs      []NI
	Routes   []transport.Route
	Peers    []transport.StaticPeer
	Policies []transport.Policy // the "udsp" section
	// Global holds the keys of lnetctl's "global" section, such as
	// "retry_count", and "routing", which is 1 on a router.
	Global map[string]int
	// Buffers holds a router's buffer counts: "tiny", "small" and "large".
	Buffers map[string]int
	// Options holds the module options that the fields above cannot, under
	// names such as "lnet.accept_port" and "ksocklnd.sock_timeout".
	Options map[string]string
	// Own holds the settings that Lustre has no key for, such as "allow" and the
	// limits. They override the fields above. Set checks one as it adds it.
	Own map[string]string
	// Serve holds flags of "lnet serve", which a node itself knows nothing of.
	Serve []Setting
	// Warnings tells of known traps, and of each setting that a node of ours
	// ignores, in the order of the file.
	Warnings []Warning

	// ofKernel reports that a kernel's module options gave the acceptor's port.
	ofKernel  bool
	positions Positions
}

// Positions says where things were written. A setting is listed by its key or option,
// without any module's name; an NI or a peer by its NID; and a route by RouteName.
type Positions map[string]Position

// RouteName returns NET=GATEWAY.
func RouteName(r transport.Route) string { return r.Net.String() + "=" + r.Gateway.String() }

// Positions returns those of the files that s was read from.
func (s *Settings) Positions() Positions { return s.positions }

// CheckMatched fails if the files leave the NIs to ip2nets rules, and none matches the
// host. A kernel then has no network, and does not fall back on the first interface.
func (s *Settings) CheckMatched() error {
	if at, ok := s.positions["ip2nets"]; ok && len(s.NIs) == 0 {
		return &Error{at, fmt.Errorf("%w: no ip2nets rule matches this host, so LNet has no network", lnd.ErrNoInterface)}
	}
	return nil
}

// Setting is a name and its value, and where they were written.
type Setting struct {
	Position
	Name, Value string
}

// NI is one local network interface.
type NI struct {
	Net wire.Net
	// Interface is the name of the host's interface, such as "eth0".
	Interface string
	// NID is zero if the host lacks the interface and the file gave no NID.
	NID wire.NID
	// Tunables holds the keys of lnetctl's "tunables" and "lnd tunables".
	Tunables map[string]int
}

// Position is a place in a configuration file.
type Position struct {
	File string
	Line int // 0 for the file as a whole
}

// String returns FILE:LINE, or FILE alone.
func (p Position) String() string {
	if p.Line == 0 {
		return p.File
	}
	return fmt.Sprintf("%s:%d", p.File, p.Line)
}

// Error is why a configuration was refused, and where.
type Error struct {
	Position
	Err error
}

func (e *Error) Error() string { return fmt.Sprintf("%s: %v", e.Position, e.Err) }

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// Warning is something in a configuration that may not do what its author meant.
type Warning struct {
	Position
	Text string
}

// String returns FILE:LINE: TEXT.
func (w Warning) String() string { return w.Position.String() + ": " + w.Text }
