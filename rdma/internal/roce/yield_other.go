//go:build !linux

package roce

func yield() {}
