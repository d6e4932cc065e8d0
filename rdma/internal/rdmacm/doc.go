// Package rdmacm speaks the protocol of /dev/infiniband/rdma_cm, one function
// a command. The kernel resolves addresses and runs the handshake, for
// InfiniBand and RoCE alike; it never touches the queue pair.
package rdmacm
