//go:build race

package rocewire

import (
	"runtime"
	"unsafe"
)

// noteRead shows the race detector what the vector code reads.
func noteRead(data []byte) { runtime.RaceReadRange(unsafe.Pointer(unsafe.SliceData(data)), len(data)) }
