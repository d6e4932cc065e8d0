package rpcwire

// The portals of Lustre's services.
const (
	PortalConnMgrRequest    = 1
	PortalConnMgrReply      = 2
	PortalOSCReply          = 4
	PortalOSTIO             = 6
	PortalOSTCreate         = 7
	PortalOSTBulk           = 8
	PortalMDCReply          = 10
	PortalMDSRequest        = 12
	PortalMDSIO             = 13
	PortalMDSBulk           = 14
	PortalLDLMCBRequest     = 15
	PortalLDLMCBReply       = 16
	PortalLDLMCancelRequest = 17
	PortalLDLMCancelReply   = 18
	PortalMDSSetattr        = 22
	PortalMDSReadpage       = 23
	PortalOut               = 24
	PortalMGCReply          = 25
	PortalMGSRequest        = 26
	PortalMGSReply          = 27
	PortalOSTRequest        = 28
	PortalFLDRequest        = 29
	PortalSeqMetadata       = 30
	PortalSeqData           = 31
	PortalSeqController     = 32
	PortalMGSBulk           = 33
)

// Role is the part that a portal plays in RPCs.
type Role uint8

// The roles.
const (
	CarriesOther Role = iota
	CarriesRequests
	CarriesReplies
	CarriesBulk
)

var portals = [...]struct {
	name string
	role Role
}{
	0:                       {"LNET_RESERVED", CarriesOther},
	PortalConnMgrRequest:    {"CONNMGR_REQUEST", CarriesRequests},
	PortalConnMgrReply:      {"CONNMGR_REPLY", CarriesReplies},
	PortalOSCReply:          {"OSC_REPLY", CarriesReplies},
	PortalOSTIO:             {"OST_IO", CarriesRequests},
	PortalOSTCreate:         {"OST_CREATE", CarriesRequests},
	PortalOSTBulk:           {"OST_BULK", CarriesBulk},
	PortalMDCReply:          {"MDC_REPLY", CarriesReplies},
	PortalMDSRequest:        {"MDS_REQUEST", CarriesRequests},
	PortalMDSIO:             {"MDS_IO", CarriesRequests},
	PortalMDSBulk:           {"MDS_BULK", CarriesBulk},
	PortalLDLMCBRequest:     {"LDLM_CB_REQUEST", CarriesRequests},
	PortalLDLMCBReply:       {"LDLM_CB_REPLY", CarriesReplies},
	PortalLDLMCancelRequest: {"LDLM_CANCEL_REQUEST", CarriesRequests},
	PortalLDLMCancelReply:   {"LDLM_CANCEL_REPLY", CarriesReplies},
	PortalMDSSetattr:        {"MDS_SETATTR", CarriesRequests},
	PortalMDSReadpage:       {"MDS_READPAGE", CarriesRequests},
	PortalOut:               {"OUT", CarriesRequests},
	PortalMGCReply:          {"MGC_REPLY", CarriesReplies},
	PortalMGSRequest:        {"MGS_REQUEST", CarriesRequests},
	PortalMGSReply:          {"MGS_REPLY", CarriesReplies},
	PortalOSTRequest:        {"OST_REQUEST", CarriesRequests},
	PortalFLDRequest:        {"FLD_REQUEST", CarriesRequests},
	PortalSeqMetadata:       {"SEQ_METADATA", CarriesRequests},
	PortalSeqData:           {"SEQ_DATA", CarriesRequests},
	PortalSeqController:     {"SEQ_CONTROLLER", CarriesRequests},
	PortalMGSBulk:           {"MGS_BULK", CarriesBulk},
	50:                      {"SRPC_REQUEST", CarriesOther},
	51:                      {"SRPC_FRAMEWORK_REQUEST", CarriesOther},
	52:                      {"SRPC_RDMA", CarriesOther},
}

// PortalName returns the name that Lustre or its selftest gives a portal, such
// as "OST_IO" for 6, or "" if it has none.
func PortalName(portal uint32) string {
	if portal >= uint32(len(portals)) {
		return ""
	}
	return portals[portal].name
}

// PortalRole returns what a portal carries.
func PortalRole(portal uint32) Role {
	if portal >= uint32(len(portals)) {
		return CarriesOther
	}
	return portals[portal].role
}
