//go:build !linux

package afxdp

import (
	"errors"
	"fmt"

	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
)

// Open fails with errors.ErrUnsupported.
func Open(packet.Config) (packet.Link, error) {
	return nil, fmt.Errorf("AF_XDP needs Linux: %w", errors.ErrUnsupported)
}
