//go:build !linux

package xfer

import "os"

// WidenPipe does nothing where pipes have one size.
func WidenPipe(*os.File) {}
