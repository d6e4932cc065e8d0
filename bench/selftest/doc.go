// Package selftest speaks the protocol of Lustre's lnet_selftest module and its
// lst tool, in every role.
//
// A [Session] is the console: it claims kernel nodes, or nodes that run [Serve],
// gives them tests and reads their counters. A [Load] calls a node's test service
// directly, so that the caller can time each RPC. [Serve] makes a node a member
// that any console can use as client or server.
//
// Kernels trust what they are sent, so everything here refuses a request that
// would reach one of their assertions.
package selftest
