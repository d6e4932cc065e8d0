// Package rdma is o2iblnd, LNet's backend for InfiniBand and RoCE: the networks
// named o2ib. It speaks the kernel's protocol over its own verbs, with no cgo and
// no libibverbs, on Mellanox adapters (mlx5), on Soft-RoCE (rxe) and, by RoCE v2 in
// software, on any Ethernet interface; see [Verbs].
//
// Hand a [Driver] to a node; its zero value works.
//
// # Messages
//
// A payload of up to 3,976 bytes travels inside its message. For a larger one the
// receiver names a sink, and the holder of the data writes to it; nobody ever
// reads a peer's memory. Memory given to [lnd.Registrar] moves without a copy,
// and any other through bounce buffers.
//
// # One owner for each NID
//
// An o2iblnd peer cannot tell two processes at one NID apart, and the newcomer
// would evict the other. So [Driver.Open] refuses a NID that a kernel or another
// process uses on the same port, with [lnd.ErrInUse], before anything is sent.
// One Driver may open the same address on several networks.
package rdma
