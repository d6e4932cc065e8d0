//go:build !amd64

package rocewire

import "hash/crc32"

func (c *ICRC) update(crc uint32, data []byte) uint32 {
	return crc32.Update(crc, crc32.IEEETable, data)
}
