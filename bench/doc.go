// Package bench puts LNet peers under load and reports what they carried.
//
// [Run] drives peers that run [Serve] or, with Spec.Selftest, stock Lustre nodes
// that have the lnet_selftest module. [RunGroup] has such nodes load each other.
// A [Report] holds results with their environment, as a table, JSON, CSV or HTML,
// and [Compare] sets two of them side by side.
//
// A message counts once its ACK or REPLY is back, its latency is that whole round
// trip, and bytes are payload alone.
package bench
