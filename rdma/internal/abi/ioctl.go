package abi

import "structs"

// Ioctl is the only request number of a uverbs device.
const Ioctl = 0xC0181B01 // RDMA_VERBS_IOCTL

// IoctlHeader starts a call of a method. Its attributes follow.
type IoctlHeader struct {
	_        structs.HostLayout `c:"ib_uverbs_ioctl_hdr"`
	Length   uint16
	ObjectID uint16
	MethodID uint16
	NumAttrs uint16
	_        uint64
	DriverID uint32
	_        uint32
}

// Attr is one argument of a method.
type Attr struct {
	_     structs.HostLayout `c:"ib_uverbs_attr"`
	ID    uint16             `c:"attr_id"`
	Len   uint16
	Flags uint16
	_     uint16
	Data  uint64
}

// Attribute flags, and the attributes that carry a driver's own data.
const (
	AttrMandatory = 1      // UVERBS_ATTR_F_MANDATORY
	AttrDriverIn  = 0x1000 // UVERBS_ATTR_UHW_IN
	AttrDriverOut = 0x1001 // UVERBS_ATTR_UHW_OUT
)

// Driver ids.
const (
	DriverUnknown = 0  // RDMA_DRIVER_UNKNOWN
	DriverMLX5    = 1  // RDMA_DRIVER_MLX5
	DriverMLX4    = 2  // RDMA_DRIVER_MLX4
	DriverRXE     = 14 // RDMA_DRIVER_RXE
	DriverSIW     = 18 // RDMA_DRIVER_SIW
)

// The device object.
const (
	ObjectDevice = 0 // UVERBS_OBJECT_DEVICE

	MethodInvokeWrite = 0 // UVERBS_METHOD_INVOKE_WRITE
	AttrCoreIn        = 0 // UVERBS_ATTR_CORE_IN
	AttrCoreOut       = 1 // UVERBS_ATTR_CORE_OUT
	AttrWriteCmd      = 2 // UVERBS_ATTR_WRITE_CMD

	MethodGetContext   = 3 // UVERBS_METHOD_GET_CONTEXT
	AttrContextVectors = 0 // UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS
	AttrContextSupport = 1 // UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT
)

// The asynchronous event object.
const (
	ObjectAsyncEvent      = 16 // UVERBS_OBJECT_ASYNC_EVENT
	MethodAsyncEventAlloc = 0  // UVERBS_METHOD_ASYNC_EVENT_ALLOC
	AttrAsyncEventFD      = 0  // UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE
)

// The completion queue object.
const (
	ObjectCQ         = 3 // UVERBS_OBJECT_CQ
	MethodCQCreate   = 0 // UVERBS_METHOD_CQ_CREATE
	AttrCQHandle     = 0 // UVERBS_ATTR_CREATE_CQ_HANDLE
	AttrCQEntries    = 1 // UVERBS_ATTR_CREATE_CQ_CQE
	AttrCQUserHandle = 2 // UVERBS_ATTR_CREATE_CQ_USER_HANDLE
	AttrCQChannel    = 3 // UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL
	AttrCQVector     = 4 // UVERBS_ATTR_CREATE_CQ_COMP_VECTOR
	AttrCQEntriesOut = 6 // UVERBS_ATTR_CREATE_CQ_RESP_CQE
)

// The queue pair object.
const (
	ObjectQP         = 4  // UVERBS_OBJECT_QP
	MethodQPCreate   = 0  // UVERBS_METHOD_QP_CREATE
	AttrQPHandle     = 0  // UVERBS_ATTR_CREATE_QP_HANDLE
	AttrQPPD         = 2  // UVERBS_ATTR_CREATE_QP_PD_HANDLE
	AttrQPSendCQ     = 4  // UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE
	AttrQPRecvCQ     = 5  // UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE
	AttrQPUserHandle = 7  // UVERBS_ATTR_CREATE_QP_USER_HANDLE
	AttrQPCaps       = 8  // UVERBS_ATTR_CREATE_QP_CAP
	AttrQPType       = 9  // UVERBS_ATTR_CREATE_QP_TYPE
	AttrQPCapsOut    = 13 // UVERBS_ATTR_CREATE_QP_RESP_CAP
	AttrQPNumberOut  = 14 // UVERBS_ATTR_CREATE_QP_RESP_QP_NUM
)

// QPCaps sizes a queue pair.
type QPCaps struct {
	_             structs.HostLayout `c:"ib_uverbs_qp_cap"`
	MaxSendWR     uint32
	MaxRecvWR     uint32
	MaxSendSGE    uint32
	MaxRecvSGE    uint32
	MaxInlineData uint32
}
