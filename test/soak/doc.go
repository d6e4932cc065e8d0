// Package soak holds a test that keeps a small site under verified load while
// its rails are cut, its connections reset, and its processes stopped, killed and
// restarted. It needs root.
//
//	LNETGO_SOAK=20m go test -v -timeout 0 ./test/soak
//	LNETGO_SOAK=5m  go test -v -timeout 0 ./test/soak -on roce
//	LNETGO_SOAK=5m  go test -v -timeout 0 ./test/soak -on kernel   # with LNETGO_LUSTRE
//
// It fails if a byte is wrong, a PUT arrives twice, an acknowledged PUT is missing,
// one that was reported as undelivered arrives, an operation outlives its timeout,
// or traffic does not resume once the faults are undone. One node lives through the
// whole run, and must end with the descriptors, goroutines and memory that it began
// with. Every node that is asked to end must first give back all that it took.
//
// Beside it, TestSickPeers runs a site with default settings, in which one peer at a
// time is stopped, is slow or misbehaves, or a router or a link is down. It prints
// how long a bystander and a newcomer waited during each, and fails if an operation
// of theirs fails or takes 10 s. With -only WORD it deals out the faults of that name.
package soak
