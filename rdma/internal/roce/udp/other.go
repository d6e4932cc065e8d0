//go:build !linux

package udp

import (
	"errors"
	"fmt"

	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
)

// Open fails with errors.ErrUnsupported, since the rule for IP ids is that of Linux.
func Open(packet.Config) (packet.Link, error) {
	return nil, fmt.Errorf("RoCE in software needs Linux: %w", errors.ErrUnsupported)
}
