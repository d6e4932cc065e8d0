//go:build linux && (amd64 || arm64)

package mlx5

// sync/atomic orders memory among processors only, and on amd64 its store also
// reads, which a register does not allow. Hence assembly.

// storeRecord stores v in a doorbell record, after all earlier loads and stores
// as the adapter sees them.
//
//go:noescape
func storeRecord(record *uint32, v uint32)

// ringDoorbell stores v in a record after all earlier stores, and then makes one
// 64-bit store to a register, fenced on both sides. A goroutine cannot change
// threads in between.
//
//go:noescape
func ringDoorbell(record *uint32, v uint32, register *uint64, doorbell uint64)

// loadBarrier keeps later loads of the adapter's writes behind earlier ones.
func loadBarrier()
