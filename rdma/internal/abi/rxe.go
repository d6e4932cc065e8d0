package abi

import "structs"

// Values inside Soft-RoCE's send queue entries.
const (
	OpcodeWrite  = 0 // IB_UVERBS_WR_RDMA_WRITE
	OpcodeSend   = 2 // IB_UVERBS_WR_SEND
	SendSignaled = 2 // IBV_SEND_SIGNALED
	SendInline   = 8 // IBV_SEND_INLINE
)

// RXEMapping tells where to map a ring. It answers the creation of a
// completion queue; a queue pair gets two, for receiving and then sending.
type RXEMapping struct {
	_      structs.HostLayout `c:"mminfo"`
	Offset uint64
	Size   uint32
	_      uint32
}

// RXERing is the head of a ring. The slots follow it.
type RXERing struct {
	_             structs.HostLayout `c:"rxe_queue_buf"`
	Log2ElemSize  uint32
	IndexMask     uint32
	_             [30]uint32
	ProducerIndex uint32
	_             [31]uint32
	ConsumerIndex uint32
	_             [31]uint32
}

// RXESend is a send slot. An SGE or inline bytes follow it.
type RXESend struct {
	_          structs.HostLayout `c:"rxe_send_wqe"`
	ID         uint64             `c:"wr.wr_id"`
	_          uint32
	Opcode     uint32 `c:"wr.opcode"`
	Flags      uint32 `c:"wr.send_flags"`
	_          uint32
	RemoteAddr uint64 `c:"wr.wr.rdma.remote_addr"`
	Rkey       uint32 `c:"wr.wr.rdma.rkey"`
	_          [29]uint32
	IOVA       uint64
	_          [6]uint32
	DMA        RXEDMA
}

// RXERecv is a receive slot. An SGE follows it.
type RXERecv struct {
	_   structs.HostLayout `c:"rxe_recv_wqe"`
	ID  uint64             `c:"wr_id"`
	_   [2]uint32
	DMA RXEDMA
}

// RXEDMA counts the bytes and buffers of a slot.
type RXEDMA struct {
	_      structs.HostLayout `c:"rxe_dma_info"`
	Length uint32
	Resid  uint32
	_      uint32
	NumSGE uint32
	_      [2]uint32
}

// SGE names a registered buffer.
type SGE struct {
	_      structs.HostLayout `c:"rxe_sge"`
	Addr   uint64
	Length uint32
	Lkey   uint32
}

// WC is a completion slot.
type WC struct {
	_         structs.HostLayout `c:"ib_uverbs_wc"`
	ID        uint64             `c:"wr_id"`
	Status    uint32
	_         uint32
	VendorErr uint32
	ByteLen   uint32
	_         uint32
	QPNum     uint32
	_         [4]uint32
}
