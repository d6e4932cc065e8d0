//go:build !linux || !(amd64 || arm64)

package host

import (
	"errors"
	"fmt"

	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// Open fails with errors.ErrUnsupported.
func Open() (verbs.Stack, error) {
	return nil, fmt.Errorf("RDMA needs Linux on amd64 or arm64: %w", errors.ErrUnsupported)
}
