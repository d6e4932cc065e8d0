// Package tcp is the backend for @tcp networks. It speaks socklnd, the protocol
// of kernel LNet, over IPv4 and IPv6.
//
// The zero [Driver] works against a stock kernel, given the privilege to use
// source ports below 1024. Between nodes of this module, a [Driver.Port] above
// 1023 needs no privilege at all.
//
// # Structure
//
// All connections to one (NID, PID) form a session, which is one epoch of
// package lnd: they share a lock and end together.
//
//	dial.go, connect.go, hello.go   open a session's connections
//	listener.go, accept.go          accept them
//	write.go, gather.go, report.go  write messages and report them as sent
//	read.go, rx.go, fill.go         read messages and hand them up
//	poll.go                         read without the runtime's poller
//	watch.go, timers.go             find silent paths and stalled peers
//	close.go                        end a session
//
// Each connection has a goroutine that reads, and at most one writer at a time.
// What callbacks send is written by one of the session's readers, a lone message
// by the caller of Send, and the rest by a goroutine that starts on first need.
//
// Locks are taken in this order: the Driver's, a listener's, the NI's, a session's.
package tcp
