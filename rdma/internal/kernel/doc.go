// Package kernel is the system calls beneath the verbs: the device nodes, sysfs
// and RDMA netlink. It is an interface, at the level of the bytes that cross to
// the kernel, so that everything above it also runs on a model.
package kernel
