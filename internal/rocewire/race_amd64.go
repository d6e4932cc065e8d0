//go:build race

package rocewire

// noteRead reads data where the race detector sees it, which it does not in the vector code.
func noteRead(data []byte) {
	var scratch [MaxPacket]byte
	copy(scratch[:], data)
}
