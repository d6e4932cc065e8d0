//go:build !linux

package affinity

import (
	"errors"
	"fmt"
)

// Bind works on Linux alone.
func Bind([]int) error { return fmt.Errorf("binding to CPUs needs Linux: %w", errors.ErrUnsupported) }
