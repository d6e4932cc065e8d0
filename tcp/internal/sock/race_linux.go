//go:build race

package sock

import "sync/atomic"

// traffic shows the race detector that a send comes before its receive, as the
// standard library does for its own system calls.
var traffic atomic.Uint64

func noteSend()    { traffic.Add(1) }
func noteReceive() { traffic.Load() }
