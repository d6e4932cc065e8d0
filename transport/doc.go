// Package transport is an LNet node: it sends and receives PUT, GET, ACK and
// REPLY over any backends, chooses a path for each message, discovers peers,
// resends what safely can be, and can forward between networks.
//
// # Sending
//
// [Node.Ping], [Node.Put] and [Node.Get] block. They are thin over
// [Node.StartPut] and [Node.StartGet], which allocate nothing and report through
// [Op.Done]. A message that may have arrived is never sent again unless its
// request is Repeatable; it fails with an error that matches [ErrMayHaveArrived].
//
// # Receiving
//
// [Node.Attach] posts a [Buffer] on a portal, with the meaning that a match entry
// and its memory descriptor have in kernel LNet. Each message that it takes
// gives an [Event].
//
// # Callbacks
//
// Op.Done and Buffer.Handler run on the goroutine that learned the news, usually a
// backend's reader, and hold up that connection while they do. Config.OnChange has a
// goroutine of its own. None runs inside a call of yours. From a callback, the same
// node's calls that take a context return [ErrInvalid], and any other call may be made.
// One Buffer's events come one at a time, and those of one connection in order. Other
// callbacks can run at the same time.
//
// # Identity
//
// A node that listens holds PID 12345, like a kernel, and must be the only LNet on
// its NIDs. Any other takes a random user-flagged PID and can share a NID with a
// kernel over TCP. It keeps to one source NID towards kernels, and is Multi-Rail
// towards other nodes of this package.
package transport
