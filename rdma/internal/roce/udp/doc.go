// Package udp carries RoCE v2 packets on ordinary UDP sockets, without privilege.
//
// The ICRC covers the IP id, which the kernel chooses. An unconnected socket that
// sets DF sends id 0, and counts up from 0 within a segmented send. So no socket
// that sends is ever connected.
package udp
