// Package afxdp carries RoCE v2 packets on AF_XDP sockets, whose rings are shared
// with the kernel, so that the packets do not pass through its network stack.
//
// It builds on package udp, which holds port 4791 and carries what needs the
// kernel: the connection manager's messages, packets to a next hop whose MAC
// address is not known yet or that is not on our interface, and whatever the
// filter lets pass.
package afxdp
