// Package vmtest boots Debian's kernel under QEMU, for the tests that need
// Soft-RoCE or kernel LNet. It needs root but not KVM.
//
// A guest sees the machine's own files, with its changes kept in its memory,
// so it runs any program that the machine has, and the test binary itself:
//
//	func TestOnSoftRoCE(t *testing.T) {
//		if !vmtest.Inside(t) {
//			return
//		}
//		// This runs in a guest whose device rxe0 has 10.0.0.1 to 10.0.0.4.
//	}
//
// Guests plug into the switches of an nstest lab, beside its hosts. Pair makes
// the usual two.
//
// The kernel boots once, and its memory is saved in testenv.CacheDir. Every
// guest resumes from that snapshot, which costs about a second.
//
// Under the race detector these tests skip, as it could not run in a guest at
// a useful speed.
package vmtest
