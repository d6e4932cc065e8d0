// Package control shows and changes a running node, through a Unix socket that
// only its owner can use. Its commands and documents are lnetctl's.
//
// A connection carries one Request, as a line of JSON. The answer is a line of
// JSON that holds any error, and then the document, in YAML or JSON.
package control

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	version = 1
	// maxItems bounds the NIDs that one request's ranges may stand for.
	maxItems = 1024
	// MaxCredits bounds the credits of an NI.
	MaxCredits = 1 << 20
)

// A Request is a command with its flags. Each command reads only those it has.
type Request struct {
	Version int
	// Command is the words after "lnet", such as "peer show".
	Command string
	JSON    bool `json:",omitzero"`
	Verbose int  `json:",omitzero"`
	All     bool `json:",omitzero"`

	Net                  wire.Net     `json:",omitzero"`
	NID                  wire.NID     `json:",omitzero"`
	NIDs                 wire.NIDList `json:",omitzero"`
	Interfaces           []string     `json:",omitzero"`
	IP2Nets              string       `json:",omitzero"`
	Credits, PeerCredits int          `json:",omitzero"`

	NonMultiRail, ClearPreferred  bool     `json:",omitzero"`
	Preferred                     wire.NID `json:",omitzero"`
	Health, Hops, Priority, Index *int     `json:",omitzero"`

	Src, Dst, Router, Local wire.Pattern `json:",omitzero"`

	// Settings is the YAML of an import, and Delete makes it one that takes away.
	Settings     string `json:",omitzero"`
	Delete       bool   `json:",omitzero"`
	ConnsPerPeer int    `json:",omitzero"`
	// Positions says where the user wrote the parts of Settings.
	Positions config.Positions `json:",omitzero"`
	// Timeout is how long the client waits.
	Timeout time.Duration `json:",omitzero"`

	// RuleType is "drop", "delay" or, for both, empty.
	RuleType          string           `json:",omitzero"`
	Portals           []uint32         `json:",omitzero"`
	Types             []wire.MsgType   `json:",omitzero"`
	Statuses          []lnd.Status     `json:",omitzero"`
	Rate              int              `json:",omitzero"`
	Interval, Latency time.Duration    `json:",omitzero"`
	MatchBits         []uint64         `json:",omitzero"`
	Opcodes           []rpcwire.Opcode `json:",omitzero"`
	Count             int              `json:",omitzero"`
	Random            bool             `json:",omitzero"`
}

// A Controller carries out requests on one node.
type Controller struct {
	Node    *transport.Node
	Drivers config.Drivers
	Faults  *fault.Set
	// Flags are those of "lnet serve" that an export holds.
	Flags []config.Setting
	// NewInterface describes an NI that is to be added.
	NewInterface func(wire.NID) (transport.Interface, error)

	changing sync.Mutex // a change may take several calls
	// keptTimeouts has, by NID, the LND timeout of each NI that was open when the node's changed.
	keptTimeouts sync.Map
}

// A document is what a command shows.
type document interface {
	YAML() []byte
	MarshalJSON() ([]byte, error)
}

var views = map[string]func(*Controller, *Request) (document, error){
	"identify":      (*Controller).identify,
	"net show":      (*Controller).showNets,
	"peer show":     (*Controller).showPeers,
	"peer list":     (*Controller).listPeers,
	"route show":    (*Controller).showRoutes,
	"route explain": (*Controller).explain,
	"udsp show":     (*Controller).showPolicies,
	"fault show":    (*Controller).showFaults,
	"stats show":    (*Controller).showStats,
	"global show":   (*Controller).showGlobals,
	"routing show":  (*Controller).showRouting,
	"export":        (*Controller).export,
}

var changes = map[string]func(*Controller, context.Context, *Request) error{
	"import":      (*Controller).importSettings,
	"net add":     (*Controller).addNIs,
	"net del":     (*Controller).deleteNIs,
	"net set":     (*Controller).setNIs,
	"peer add":    (*Controller).addPeer,
	"peer del":    (*Controller).deletePeer,
	"peer set":    (*Controller).setPeers,
	"route add":   (*Controller).addRoutes,
	"route del":   (*Controller).deleteRoutes,
	"udsp add":    (*Controller).addPolicy,
	"udsp del":    (*Controller).deletePolicies,
	"fault add":   (*Controller).addFault,
	"fault del":   (*Controller).deleteFaults,
	"fault reset": (*Controller).resetFaults,
	"stats reset": func(c *Controller, _ context.Context, _ *Request) error { c.Node.ResetStats(); return nil },
}

// Do carries out r, and returns its document. A change has none.
func (c *Controller) Do(ctx context.Context, r *Request) ([]byte, error) {
	if change := changes[r.Command]; change != nil {
		c.changing.Lock()
		defer c.changing.Unlock()
		return nil, change(c, ctx, r)
	}
	view := views[r.Command]
	if r.Command == "discover" { // the one view that waits
		view = func(c *Controller, r *Request) (document, error) { return c.discover(ctx, r) }
	}
	if view == nil {
		return nil, invalid("this node knows no command %q", r.Command)
	}
	doc, err := view(c, r)
	switch {
	case err != nil:
		return nil, err
	case r.JSON:
		return doc.MarshalJSON()
	}
	return doc.YAML(), nil
}

func (c *Controller) export(*Request) (document, error) {
	settings := config.Export(c.Node, c.Drivers)
	settings.Serve = c.Flags
	return settings, nil
}

// failure is an error in our own words that matches a cause.
type failure struct {
	text  string
	cause error
}

func (f *failure) Error() string { return f.text }
func (f *failure) Unwrap() error { return f.cause }

// causes are the errors that keep their identity across the socket.
var causes = map[string]error{
	"invalid": transport.ErrInvalid, "not found": transport.ErrNotFound, "unsupported": errors.ErrUnsupported,
	"privilege": lnd.ErrPrivilege, "no interface": lnd.ErrNoInterface, "in use": lnd.ErrInUse, "memory lock": lnd.ErrMemoryLock,
}

func invalid(format string, args ...any) error {
	return &failure{fmt.Sprintf(format, args...), transport.ErrInvalid}
}

func notFound(format string, args ...any) error {
	return &failure{fmt.Sprintf(format, args...), transport.ErrNotFound}
}

func (r *Request) expandNIDs() ([]wire.NID, error) {
	nids, err := r.NIDs.Expand(maxItems)
	if err != nil {
		return nil, invalid("%v", err)
	}
	return nids, nil
}

// allOrNone does each item, and undoes them if one fails.
func allOrNone[T any](items []T, do, undo func(T) error) error {
	for i, item := range items {
		if err := do(item); err != nil {
			for _, done := range slices.Backward(items[:i]) {
				err = errors.Join(err, undo(done))
			}
			return err
		}
	}
	return nil
}

// each does every item, even after a failure.
func each[T any](items []T, do func(T) error) (err error) {
	for _, item := range items {
		err = errors.Join(err, do(item))
	}
	return err
}

func valueOr(v *int, otherwise int) int {
	if v == nil {
		return otherwise
	}
	return *v
}
