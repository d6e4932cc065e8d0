package abi

import "structs"

// The commands of the write interface, which MethodInvokeWrite carries too.
const (
	CmdGetContext    = 0  // IB_USER_VERBS_CMD_GET_CONTEXT
	CmdQueryDevice   = 1  // IB_USER_VERBS_CMD_QUERY_DEVICE
	CmdQueryPort     = 2  // IB_USER_VERBS_CMD_QUERY_PORT
	CmdAllocPD       = 3  // IB_USER_VERBS_CMD_ALLOC_PD
	CmdRegMR         = 9  // IB_USER_VERBS_CMD_REG_MR
	CmdDeregMR       = 13 // IB_USER_VERBS_CMD_DEREG_MR
	CmdAllocMW       = 14 // IB_USER_VERBS_CMD_ALLOC_MW
	CmdDeallocMW     = 16 // IB_USER_VERBS_CMD_DEALLOC_MW
	CmdCreateChannel = 17 // IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL
	CmdCreateCQ      = 18 // IB_USER_VERBS_CMD_CREATE_CQ
	CmdDestroyCQ     = 20 // IB_USER_VERBS_CMD_DESTROY_CQ
	CmdReqNotifyCQ   = 23 // IB_USER_VERBS_CMD_REQ_NOTIFY_CQ
	CmdCreateQP      = 24 // IB_USER_VERBS_CMD_CREATE_QP
	CmdModifyQP      = 26 // IB_USER_VERBS_CMD_MODIFY_QP
	CmdDestroyQP     = 27 // IB_USER_VERBS_CMD_DESTROY_QP
	CmdPostSend      = 28 // IB_USER_VERBS_CMD_POST_SEND
)

// Values inside commands. Some are named only by libibverbs' header.
const (
	AccessLocalWrite   = 1       // IB_UVERBS_ACCESS_LOCAL_WRITE
	AccessRemoteWrite  = 2       // IB_UVERBS_ACCESS_REMOTE_WRITE
	AccessWindowBind   = 16      // IB_UVERBS_ACCESS_MW_BIND
	AccessRelaxed      = 1 << 20 // IB_UVERBS_ACCESS_RELAXED_ORDERING
	CoreOptionalAccess = 1       // IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS
	CapWindowType2B    = 1 << 24 // IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B
	WindowType2        = 2       // IBV_MW_TYPE_2
	QPTypeRC           = 2       // IB_UVERBS_QPT_RC
	PortActive         = 4       // IBV_PORT_ACTIVE

	StateInit  = 1 // IBV_QPS_INIT
	StateRTR   = 2 // IBV_QPS_RTR
	StateRTS   = 3 // IBV_QPS_RTS
	StateError = 6 // IBV_QPS_ERR
	MaskState  = 1 // IBV_QP_STATE
)

// Types of AsyncEvent.
const (
	EventCQError     = 0  // IBV_EVENT_CQ_ERR
	EventQPFatal     = 1  // IBV_EVENT_QP_FATAL
	EventQPRequest   = 2  // IBV_EVENT_QP_REQ_ERR
	EventQPAccess    = 3  // IBV_EVENT_QP_ACCESS_ERR
	EventEstablished = 4  // IBV_EVENT_COMM_EST
	EventDeviceFatal = 8  // IBV_EVENT_DEVICE_FATAL
	EventPortActive  = 9  // IBV_EVENT_PORT_ACTIVE
	EventPortError   = 10 // IBV_EVENT_PORT_ERR
)

// AsyncEvent is what a read of the asynchronous event file gives.
type AsyncEvent struct {
	_         structs.HostLayout `c:"ib_uverbs_async_event_desc"`
	Element   uint64             // a user handle or a port
	EventType uint32
	_         uint32
}

// CmdHeader starts a command sent with write.
type CmdHeader struct {
	_        structs.HostLayout `c:"ib_uverbs_cmd_hdr"`
	Command  uint32
	InWords  uint16
	OutWords uint16
}

// Query is the request of every command that has only a response.
type Query struct {
	_        structs.HostLayout `c:"ib_uverbs_query_device"`
	Response uint64
}

// GetContextResp answers CmdGetContext.
type GetContextResp struct {
	_              structs.HostLayout `c:"ib_uverbs_get_context_resp"`
	AsyncFD        uint32
	NumCompVectors uint32
}

// QueryDeviceResp answers CmdQueryDevice.
type QueryDeviceResp struct {
	_              structs.HostLayout `c:"ib_uverbs_query_device_resp"`
	_              [7]uint64
	MaxQPWR        uint32 `c:"max_qp_wr"`
	DeviceCapFlags uint32
	MaxSGE         uint32
	_              [2]uint32
	MaxCQE         uint32
	_              [91]byte
	PhysPortCnt    uint8
	_              [4]byte
}

// QueryPort is the request of CmdQueryPort.
type QueryPort struct {
	_        structs.HostLayout `c:"ib_uverbs_query_port"`
	Response uint64
	PortNum  uint8
	_        [7]byte
}

// QueryPortResp answers CmdQueryPort.
type QueryPortResp struct {
	_         structs.HostLayout `c:"ib_uverbs_query_port_resp"`
	_         [26]byte
	State     uint8
	_         uint8
	ActiveMTU uint8 // 128 << ActiveMTU bytes
	_         [8]byte
	LinkLayer uint8
	_         [2]byte
}

// RegMR is the request of CmdRegMR.
type RegMR struct {
	_           structs.HostLayout `c:"ib_uverbs_reg_mr"`
	Response    uint64
	Start       uint64
	Length      uint64
	IOVA        uint64 `c:"hca_va"`
	PDHandle    uint32
	AccessFlags uint32
}

// RegMRResp answers CmdRegMR.
type RegMRResp struct {
	_      structs.HostLayout `c:"ib_uverbs_reg_mr_resp"`
	Handle uint32             `c:"mr_handle"`
	Lkey   uint32
	Rkey   uint32
}

// DeregMR is the request of CmdDeregMR.
type DeregMR struct {
	_      structs.HostLayout `c:"ib_uverbs_dereg_mr"`
	Handle uint32             `c:"mr_handle"`
}

// AllocMW is the request of CmdAllocMW.
type AllocMW struct {
	_        structs.HostLayout `c:"ib_uverbs_alloc_mw"`
	Response uint64
	PDHandle uint32
	MWType   uint8
	_        [3]byte
}

// AllocMWResp answers CmdAllocMW.
type AllocMWResp struct {
	_      structs.HostLayout `c:"ib_uverbs_alloc_mw_resp"`
	Handle uint32             `c:"mw_handle"`
	Rkey   uint32
}

// DeallocMW is the request of CmdDeallocMW.
type DeallocMW struct {
	_      structs.HostLayout `c:"ib_uverbs_dealloc_mw"`
	Handle uint32             `c:"mw_handle"`
}

// CreateCQ is the request of CmdCreateCQ.
type CreateCQ struct {
	_           structs.HostLayout `c:"ib_uverbs_create_cq"`
	Response    uint64
	UserHandle  uint64
	CQE         uint32
	CompVector  uint32
	CompChannel int32
	_           uint32
}

// CreateCQResp answers CmdCreateCQ.
type CreateCQResp struct {
	_      structs.HostLayout `c:"ib_uverbs_create_cq_resp"`
	Handle uint32             `c:"cq_handle"`
	CQE    uint32
}

// Destroy is the request of CmdDestroyCQ and of CmdDestroyQP.
type Destroy struct {
	_        structs.HostLayout `c:"ib_uverbs_destroy_qp"`
	Response uint64
	Handle   uint32 `c:"qp_handle"`
	_        uint32
}

// ReqNotifyCQ is the request of CmdReqNotifyCQ.
type ReqNotifyCQ struct {
	_      structs.HostLayout `c:"ib_uverbs_req_notify_cq"`
	Handle uint32             `c:"cq_handle"`
	_      uint32
}

// CreateQP is the request of CmdCreateQP.
type CreateQP struct {
	_            structs.HostLayout `c:"ib_uverbs_create_qp"`
	Response     uint64
	UserHandle   uint64
	PDHandle     uint32
	SendCQHandle uint32
	RecvCQHandle uint32
	_            uint32
	Caps         QPCaps `c:"max_send_wr..max_inline_data"`
	_            uint8
	QPType       uint8
	_            [2]byte
}

// CreateQPResp answers CmdCreateQP.
type CreateQPResp struct {
	_      structs.HostLayout `c:"ib_uverbs_create_qp_resp"`
	Handle uint32             `c:"qp_handle"`
	QPN    uint32
	Caps   QPCaps `c:"max_send_wr..max_inline_data"`
	_      uint32
}

// QPDest is the path of a queue pair, as CmdModifyQP takes it.
type QPDest struct {
	_            structs.HostLayout `c:"ib_uverbs_qp_dest"`
	Dgid         [16]byte
	FlowLabel    uint32
	Dlid         uint16
	_            uint16
	SgidIndex    uint8
	HopLimit     uint8
	TrafficClass uint8
	SL           uint8
	SrcPathBits  uint8
	StaticRate   uint8
	IsGlobal     uint8
	PortNum      uint8
}

// ModifyQP is the request of CmdModifyQP.
type ModifyQP struct {
	_               structs.HostLayout `c:"ib_uverbs_modify_qp"`
	Dest            QPDest
	AltDest         QPDest
	QPHandle        uint32
	AttrMask        uint32
	_               uint32
	RQPSN           uint32 `c:"rq_psn"`
	SQPSN           uint32 `c:"sq_psn"`
	DestQPNum       uint32
	QPAccessFlags   uint32
	PkeyIndex       uint16
	AltPkeyIndex    uint16
	QPState         uint8
	_               uint8
	PathMTU         uint8
	PathMigState    uint8
	_               uint8
	MaxRdAtomic     uint8
	MaxDestRdAtomic uint8
	MinRNRTimer     uint8
	PortNum         uint8
	Timeout         uint8
	RetryCnt        uint8
	RNRRetry        uint8
	AltPortNum      uint8
	AltTimeout      uint8
	_               [2]byte
}

// PostSend is the request of CmdPostSend. With no work request it is a doorbell.
type PostSend struct {
	_        structs.HostLayout `c:"ib_uverbs_post_send"`
	Response uint64
	QPHandle uint32
	_        [2]uint32
	WQESize  uint32
}

// SendWRSize is the least that PostSend.WQESize may be.
const SendWRSize = 56 // sizeof(struct ib_uverbs_send_wr)
