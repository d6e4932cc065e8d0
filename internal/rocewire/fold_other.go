//go:build !amd64

package rocewire

import "hash/crc32"

func (c *ICRC) update(crc uint32, dst, data []byte) uint32 {
	if dst != nil {
		data = dst[:CopyPayload(dst, data)]
	}
	return crc32.Update(crc, crc32.IEEETable, data)
}
