//go:build linux && !amd64

package vmtest

// cycleKHz is never reached: guests run the host's programs, which must be amd64.
func cycleKHz() int { return 0 }
