package abi

import "structs"

// Values inside mlx5's driver data.
const (
	MLX5Lib4KUAR      = 1       // MLX5_LIB_CAP_4K_UAR
	MLX5LibDynamicUAR = 2       // MLX5_LIB_CAP_DYN_UAR
	MLX5CQUARPage     = 2       // MLX5_IB_CREATE_CQ_FLAGS_UAR_PAGE_INDEX
	MLX5QPUARPage     = 1 << 10 // MLX5_QP_FLAG_UAR_PAGE_INDEX
	MLX5MapRegular    = 0       // MLX5_IB_MMAP_REGULAR_PAGE
	MLX5MapUncached   = 3       // MLX5_IB_MMAP_NC_PAGE
)

// The object for a UAR, a page of doorbell registers.
const (
	MLX5ObjectUAR      = 0x1008 // MLX5_IB_OBJECT_UAR
	MLX5MethodUARAlloc = 0x1000 // MLX5_IB_METHOD_UAR_OBJ_ALLOC
	MLX5AttrUARHandle  = 0x1000 // MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE
	MLX5AttrUARType    = 0x1001 // MLX5_IB_ATTR_UAR_OBJ_ALLOC_TYPE
	MLX5AttrUAROffset  = 0x1002 // MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET
	MLX5AttrUARLength  = 0x1003 // MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH
	MLX5AttrUARPage    = 0x1004 // MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID
	MLX5UARUncached    = 1      // MLX5_IB_UAPI_UAR_ALLOC_TYPE_NC
)

// MLX5Context is the driver data that creates a context.
type MLX5Context struct {
	_                   structs.HostLayout `c:"mlx5_ib_alloc_ucontext_req_v2"`
	TotalNumBfregs      uint32
	NumLowLatencyBfregs uint32
	Flags               uint32
	CompMask            uint32
	MaxCQEVersion       uint8
	Reserved            [7]byte `c:"reserved0..reserved2"`
	LibCaps             uint64
}

// MLX5ContextResp answers MLX5Context.
type MLX5ContextResp struct {
	_              structs.HostLayout `c:"mlx5_ib_alloc_ucontext_resp"`
	QPTabSize      uint32
	BFRegSize      uint32
	TotBfregs      uint32
	CacheLineSize  uint32
	MaxSQDescSz    uint16
	MaxRQDescSz    uint16
	MaxSendWqebb   uint32
	MaxRecvWR      uint32
	_              uint32
	NumPorts       uint16
	_              uint16
	_              uint32
	ResponseLength uint32
	CQEVersion     uint8
	_              [3]byte
	_              uint64
	LogUARSize     uint32
	NumUarsPerPage uint32
	_              [2]uint32
}

// MLX5CreateCQ is the driver data that creates a completion queue.
type MLX5CreateCQ struct {
	_            structs.HostLayout `c:"mlx5_ib_create_cq"`
	BufAddr      uint64
	DBAddr       uint64
	CQESize      uint32
	CQECompEn    uint8
	_            uint8
	Flags        uint16
	UARPageIndex uint16
	Reserved     [6]byte `c:"reserved0..reserved1"`
}

// MLX5CreateCQResp answers MLX5CreateCQ.
type MLX5CreateCQResp struct {
	_   structs.HostLayout `c:"mlx5_ib_create_cq_resp"`
	CQN uint32
	_   uint32
}

// MLX5CreateQP is the driver data that creates a queue pair.
type MLX5CreateQP struct {
	_          structs.HostLayout `c:"mlx5_ib_create_qp"`
	BufAddr    uint64
	DBAddr     uint64
	SQWQECount uint32 `c:"sq_wqe_count"`
	RQWQECount uint32 `c:"rq_wqe_count"`
	RQWQEShift uint32 `c:"rq_wqe_shift"`
	Flags      uint32
	Uidx       uint32
	BfregIndex uint32
	_          uint64
	_          [6]byte
	Reserved   uint16
}

// MLX5CreateQPResp answers MLX5CreateQP.
type MLX5CreateQPResp struct {
	_          structs.HostLayout `c:"mlx5_ib_create_qp_resp"`
	BfregIndex uint32
	_          [7]uint32
	_          uint64
}
