package abi

import (
	"encoding/binary"
	"net/netip"
	"structs"
)

// The commands of /dev/infiniband/rdma_cm.
const (
	CMCreateID     = 0  // RDMA_USER_CM_CMD_CREATE_ID
	CMDestroyID    = 1  // RDMA_USER_CM_CMD_DESTROY_ID
	CMBindIP       = 2  // RDMA_USER_CM_CMD_BIND_IP
	CMResolveIP    = 3  // RDMA_USER_CM_CMD_RESOLVE_IP
	CMResolveRoute = 4  // RDMA_USER_CM_CMD_RESOLVE_ROUTE
	CMQueryRoute   = 5  // RDMA_USER_CM_CMD_QUERY_ROUTE
	CMConnect      = 6  // RDMA_USER_CM_CMD_CONNECT
	CMListen       = 7  // RDMA_USER_CM_CMD_LISTEN
	CMAccept       = 8  // RDMA_USER_CM_CMD_ACCEPT
	CMReject       = 9  // RDMA_USER_CM_CMD_REJECT
	CMDisconnect   = 10 // RDMA_USER_CM_CMD_DISCONNECT
	CMInitQPAttr   = 11 // RDMA_USER_CM_CMD_INIT_QP_ATTR
	CMGetEvent     = 12 // RDMA_USER_CM_CMD_GET_EVENT
	CMSetOption    = 14 // RDMA_USER_CM_CMD_SET_OPTION
	CMNotify       = 15 // RDMA_USER_CM_CMD_NOTIFY
)

// Values inside those commands.
const (
	PortSpaceTCP    = 0x0106 // RDMA_PS_TCP
	OptionTOS       = 0      // RDMA_OPTION_ID_TOS
	OptionReuseAddr = 1      // RDMA_OPTION_ID_REUSEADDR
	FamilyIPv4      = 2      // AF_INET
)

// Values of CMEventResp.Event, which only librdmacm's header names.
const (
	CMEventAddrResolved    = 0  // RDMA_CM_EVENT_ADDR_RESOLVED
	CMEventAddrError       = 1  // RDMA_CM_EVENT_ADDR_ERROR
	CMEventRouteResolved   = 2  // RDMA_CM_EVENT_ROUTE_RESOLVED
	CMEventRouteError      = 3  // RDMA_CM_EVENT_ROUTE_ERROR
	CMEventConnectRequest  = 4  // RDMA_CM_EVENT_CONNECT_REQUEST
	CMEventConnectResponse = 5  // RDMA_CM_EVENT_CONNECT_RESPONSE
	CMEventConnectError    = 6  // RDMA_CM_EVENT_CONNECT_ERROR
	CMEventUnreachable     = 7  // RDMA_CM_EVENT_UNREACHABLE
	CMEventRejected        = 8  // RDMA_CM_EVENT_REJECTED
	CMEventEstablished     = 9  // RDMA_CM_EVENT_ESTABLISHED
	CMEventDisconnected    = 10 // RDMA_CM_EVENT_DISCONNECTED
	CMEventDeviceRemoval   = 11 // RDMA_CM_EVENT_DEVICE_REMOVAL
	CMEventAddrChange      = 14 // RDMA_CM_EVENT_ADDR_CHANGE
)

// CMHeader starts a command.
type CMHeader struct {
	_   structs.HostLayout `c:"rdma_ucm_cmd_hdr"`
	Cmd uint32
	In  uint16
	Out uint16
}

// Sockaddr is an IPv4 socket address in a slot that could hold an IPv6 one.
type Sockaddr struct {
	_      structs.HostLayout `c:"sockaddr_in6"`
	Family uint16             `c:"sin6_family"`
	Port   [2]byte            `c:"sin6_port"`
	IPv4   [4]byte            `c:"sin6_flowinfo"`
	_      [5]uint32
}

// NewSockaddr converts an IPv4 address. Any other gives the empty Sockaddr.
func NewSockaddr(a netip.AddrPort) (s Sockaddr) {
	if a.Addr().Is4() {
		s.Family, s.IPv4 = FamilyIPv4, a.Addr().As4()
		binary.BigEndian.PutUint16(s.Port[:], a.Port())
	}
	return s
}

// AddrPort returns the address, or the zero one if it is not IPv4.
func (s *Sockaddr) AddrPort() netip.AddrPort {
	if s.Family != FamilyIPv4 {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(netip.AddrFrom4(s.IPv4), binary.BigEndian.Uint16(s.Port[:]))
}

// CMCreateIDReq is the body of CMCreateID.
type CMCreateIDReq struct {
	_        structs.HostLayout `c:"rdma_ucm_create_id"`
	UID      uint64
	Response uint64
	PS       uint16
	QPType   uint8
	_        [5]byte
}

// CMQueryReq is the body of CMDestroyID, CMQueryRoute and CMInitQPAttr.
type CMQueryReq struct {
	_        structs.HostLayout `c:"rdma_ucm_init_qp_attr"`
	Response uint64
	ID       uint32
	QPState  uint32
}

// CMValueReq is the body of CMResolveRoute (a timeout), CMListen (a backlog),
// CMNotify (an event) and CMDisconnect (nothing).
type CMValueReq struct {
	_     structs.HostLayout `c:"rdma_ucm_listen"`
	ID    uint32
	Value uint32 `c:"backlog"`
}

// CMBindReq is the body of CMBindIP.
type CMBindReq struct {
	_    structs.HostLayout `c:"rdma_ucm_bind_ip"`
	_    uint64
	Addr Sockaddr
	ID   uint32
}

// CMResolveReq is the body of CMResolveIP.
type CMResolveReq struct {
	_         structs.HostLayout `c:"rdma_ucm_resolve_ip"`
	SrcAddr   Sockaddr
	DstAddr   Sockaddr
	ID        uint32
	TimeoutMS uint32
}

// CMRouteResp answers CMQueryRoute.
type CMRouteResp struct {
	_          structs.HostLayout `c:"rdma_ucm_query_route_resp"`
	NodeGUID   [8]byte
	_          [16]uint64
	SrcAddr    Sockaddr
	DstAddr    Sockaddr
	_          uint32
	PortNum    uint8
	_          [3]byte
	IbdevIndex uint32
	_          uint32
}

// ConnParam is one side's terms for a connection.
type ConnParam struct {
	_                  structs.HostLayout `c:"rdma_ucm_conn_param"`
	QPNum              uint32
	_                  uint32
	PrivateData        [256]byte
	PrivateDataLen     uint8
	_                  uint8
	ResponderResources uint8
	InitiatorDepth     uint8
	FlowControl        uint8
	RetryCount         uint8
	RNRRetryCount      uint8
	Valid              uint8
}

// CMConnectReq is the body of CMConnect.
type CMConnectReq struct {
	_         structs.HostLayout `c:"rdma_ucm_connect"`
	ConnParam ConnParam
	ID        uint32
	_         [3]uint32
}

// CMAcceptReq is the body of CMAccept.
type CMAcceptReq struct {
	_         structs.HostLayout `c:"rdma_ucm_accept"`
	UID       uint64
	ConnParam ConnParam
	ID        uint32
	_         [3]uint32
}

// CMRejectReq is the body of CMReject.
type CMRejectReq struct {
	_              structs.HostLayout `c:"rdma_ucm_reject"`
	ID             uint32
	PrivateDataLen uint8
	_              [3]byte
	PrivateData    [256]byte
}

// CMOptionReq is the body of CMSetOption, at the level of the id.
type CMOptionReq struct {
	_       structs.HostLayout `c:"rdma_ucm_set_option"`
	Optval  uint64
	ID      uint32
	_       uint32
	Optname uint32
	Optlen  uint32
}

// CMEventResp answers CMGetEvent.
type CMEventResp struct {
	_      structs.HostLayout `c:"rdma_ucm_event_resp"`
	UID    uint64
	ID     uint32
	Event  uint32
	Status int32
	Param  ConnParam `c:"param.conn"`
	_      [11]uint32
}

// AHAttr is the path of a queue pair, as CMInitQPAttr gives it.
type AHAttr struct {
	_            structs.HostLayout `c:"ib_uverbs_ah_attr"`
	Dgid         [16]byte           `c:"grh.dgid"`
	FlowLabel    uint32             `c:"grh.flow_label"`
	SgidIndex    uint8              `c:"grh.sgid_index"`
	HopLimit     uint8              `c:"grh.hop_limit"`
	TrafficClass uint8              `c:"grh.traffic_class"`
	_            uint8
	Dlid         uint16
	SL           uint8
	SrcPathBits  uint8
	StaticRate   uint8
	IsGlobal     uint8
	PortNum      uint8
	_            uint8
}

// QPAttr answers CMInitQPAttr.
type QPAttr struct {
	_               structs.HostLayout `c:"ib_uverbs_qp_attr"`
	QPAttrMask      uint32
	QPState         uint32
	_               uint32
	PathMTU         uint32
	PathMigState    uint32
	_               uint32
	RQPSN           uint32 `c:"rq_psn"`
	SQPSN           uint32 `c:"sq_psn"`
	DestQPNum       uint32
	QPAccessFlags   uint32
	AHAttr          AHAttr
	AltAHAttr       AHAttr
	_               [5]uint32
	PkeyIndex       uint16
	AltPkeyIndex    uint16
	_               [2]uint8
	MaxRdAtomic     uint8
	MaxDestRdAtomic uint8
	MinRNRTimer     uint8
	PortNum         uint8
	Timeout         uint8
	RetryCnt        uint8
	RNRRetry        uint8
	AltPortNum      uint8
	AltTimeout      uint8
	_               [5]byte
}

// RDMA netlink: the client, its commands and their attributes.
const (
	NetlinkClient     = 5  // RDMA_NL_NLDEV
	NetlinkGet        = 1  // RDMA_NLDEV_CMD_GET
	NetlinkGetCMIDs   = 11 // RDMA_NLDEV_CMD_RES_CM_ID_GET
	NetlinkGetChardev = 15 // RDMA_NLDEV_CMD_GET_CHARDEV

	NetlinkIndex       = 1  // RDMA_NLDEV_ATTR_DEV_INDEX
	NetlinkName        = 2  // RDMA_NLDEV_ATTR_DEV_NAME
	NetlinkState       = 27 // RDMA_NLDEV_ATTR_RES_STATE
	NetlinkPID         = 28 // RDMA_NLDEV_ATTR_RES_PID
	NetlinkModule      = 29 // RDMA_NLDEV_ATTR_RES_KERN_NAME
	NetlinkCMIDs       = 30 // RDMA_NLDEV_ATTR_RES_CM_ID
	NetlinkCMID        = 31 // RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY
	NetlinkPortSpace   = 32 // RDMA_NLDEV_ATTR_RES_PS
	NetlinkSource      = 33 // RDMA_NLDEV_ATTR_RES_SRC_ADDR
	NetlinkDestination = 34 // RDMA_NLDEV_ATTR_RES_DST_ADDR
	NetlinkChardevType = 69 // RDMA_NLDEV_ATTR_CHARDEV_TYPE
	NetlinkDriverID    = 73 // RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID
)

// CMStateListen is the NetlinkState of a listener. No exported header names it.
const CMStateListen = 8
