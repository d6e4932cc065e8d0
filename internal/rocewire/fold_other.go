//go:build !amd64

package rocewire

import "hash/crc32"

func (c *ICRC) sumLong(head, dst, data []byte) uint32 {
	if dst != nil {
		data = dst[:CopyPayload(dst, data)]
	}
	return crc32.Update(sumHead(head), crc32.IEEETable, data)
}
