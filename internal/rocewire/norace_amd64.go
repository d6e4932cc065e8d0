//go:build !race

package rocewire

func noteRead([]byte) {}
