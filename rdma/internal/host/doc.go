// Package host is the real verbs.Stack: rdma_cm for connections, uverbs for
// objects, and for the data path the provider of each device's driver.
//
// It needs Linux on amd64 or arm64. The process must not change its credentials
// while a Stack is open: the kernel then refuses every rdma_cm command.
package host
