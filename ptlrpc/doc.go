// Package ptlrpc is Lustre's RPC layer on a transport.Node, for test clients,
// fuzzers and mock servers. It has no cache, lock manager or file system client.
//
// A Client is a connection to one target. It follows early replies, moves bulk
// data, pings, and reconnects and resends across failover nodes. It refuses what
// is known to harm a server, unless Dialer.Allow names the Hazard. QueryMGS asks
// for a file system's targets in one call.
//
// A Server hands the requests of one Service to a Handler. A client takes a
// server's callbacks with a Server of its own, for the service Callbacks.
//
// Package rpcwire has the envelope and the names, and package ptlrpctest a mock
// MGS and OST.
package ptlrpc
