package capture

import "github.com/lnetgo/lnetgo/wire"

// portalRole is the part that a portal plays in remote procedure calls.
type portalRole uint8

const (
	otherPortal portalRole = iota
	requestPortal
	replyPortal
)

var portals = [wire.MaxPortals]struct {
	name string
	role portalRole
}{
	0:  {"LNET_RESERVED", otherPortal},
	1:  {"CONNMGR_REQUEST", requestPortal},
	2:  {"CONNMGR_REPLY", replyPortal},
	4:  {"OSC_REPLY", replyPortal},
	6:  {"OST_IO", requestPortal},
	7:  {"OST_CREATE", requestPortal},
	8:  {"OST_BULK", otherPortal},
	10: {"MDC_REPLY", replyPortal},
	12: {"MDS_REQUEST", requestPortal},
	13: {"MDS_IO", requestPortal},
	14: {"MDS_BULK", otherPortal},
	15: {"LDLM_CB_REQUEST", requestPortal},
	16: {"LDLM_CB_REPLY", replyPortal},
	17: {"LDLM_CANCEL_REQUEST", requestPortal},
	18: {"LDLM_CANCEL_REPLY", replyPortal},
	22: {"MDS_SETATTR", requestPortal},
	23: {"MDS_READPAGE", requestPortal},
	24: {"OUT", requestPortal},
	25: {"MGC_REPLY", replyPortal},
	26: {"MGS_REQUEST", requestPortal},
	27: {"MGS_REPLY", replyPortal},
	28: {"OST_REQUEST", requestPortal},
	29: {"FLD_REQUEST", requestPortal},
	30: {"SEQ_METADATA", requestPortal},
	31: {"SEQ_DATA", requestPortal},
	32: {"SEQ_CONTROLLER", requestPortal},
	33: {"MGS_BULK", otherPortal},
	50: {"SRPC_REQUEST", otherPortal},
	51: {"SRPC_FRAMEWORK_REQUEST", otherPortal},
	52: {"SRPC_RDMA", otherPortal},
}

// PortalName returns the name that Lustre or its selftest gives a portal, such
// as "OST_IO" for 6, or "" if it has none.
func PortalName(portal uint32) string {
	if portal >= wire.MaxPortals {
		return ""
	}
	return portals[portal].name
}

func roleOf(h *wire.Header) portalRole {
	if h.Type != wire.Put || h.Portal >= wire.MaxPortals {
		return otherPortal
	}
	return portals[h.Portal].role
}
