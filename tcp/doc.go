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
// package lnd: they share a lock and end together. Each connection has a
// goroutine that reads, and at most one writer at a time. That is its reader's
// or a sibling's goroutine for what callbacks send, the caller of Send for a
// lone message, and otherwise a goroutine that is started on first need.
package tcp
