package capture

import (
	"errors"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// RPCKind is the part that a message plays in a Lustre RPC.
type RPCKind string

// The kinds. RPCError is the reply to a request that was not served at all.
const (
	RPCRequest    RPCKind = "request"
	RPCReply      RPCKind = "reply"
	RPCEarlyReply RPCKind = "early_reply"
	RPCError      RPCKind = "error"
)

// RPC is what a PUT to one of Lustre's request or reply portals carries.
type RPC struct {
	Kind RPCKind
	// Body is nil if the capture does not show it: the snap length cut it, it moved
	// by RDMA write, or its security flavor wraps it. If the snap length left only
	// its start, the fields after Status may be zero.
	Body *rpcwire.Body
}

// PortalName returns the name that Lustre or its selftest gives a portal, such
// as "OST_IO" for 6, or "" if it has none.
func PortalName(portal uint32) string { return rpcwire.PortalName(portal) }

func mayHoldRPC(h *wire.Header) bool {
	role := rpcwire.PortalRole(h.Portal)
	return h.Type == wire.Put && (role == rpcwire.CarriesRequests || role == rpcwire.CarriesReplies)
}

// readRPC returns what the start of a payload says, or nil if it is no RPC.
func (d *decoder) readRPC(h *wire.Header, payload []byte) *RPC {
	const leastSize, headerSize, throughStatus, bodySize = 192, 32, 24, 184
	if h.PayloadLength < leastSize {
		return nil
	}
	isRequest := rpcwire.PortalRole(h.Portal) == rpcwire.CarriesRequests
	m, whole := &d.message, len(payload) >= min(int(h.PayloadLength), rpcwire.HeadSize)
	head := payload
	if !whole {
		head = make([]byte, rpcwire.HeadSize)
		copy(head, payload)
	}
	err := m.DecodeHead(head)
	if whole && err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	d.rpc = RPC{Kind: RPCReply}
	if body := (headerSize + 4*int(m.Order().Uint32(head)) + 7) &^ 7; err == nil && len(payload) >= body+throughStatus {
		if d.rpc.Body = &m.Body; len(payload) < body+bodySize && !whole {
			clear(m.Body.JobID[:]) // part of a name would mislead
		}
	}
	switch body := d.rpc.Body; {
	case body != nil && isRequest != (body.Type == rpcwire.TypeRequest):
		return nil
	case isRequest:
		d.rpc.Kind = RPCRequest
	case h.Offset == 0 && body != nil && m.Checksum != 0, h.Offset == 0 && body == nil && h.PayloadLength <= rpcwire.EarlyReplySize:
		d.rpc.Kind = RPCEarlyReply
	case body != nil && body.Type == rpcwire.TypeError:
		d.rpc.Kind = RPCError
	}
	return &d.rpc
}
