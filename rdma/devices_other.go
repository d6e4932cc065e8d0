//go:build !linux || !(amd64 || arm64)

package rdma

import "github.com/lnetgo/lnetgo/rdma/internal/host"

func listDevices() ([]Device, error) {
	_, err := host.Open()
	return nil, err
}

func memlockLimit() (uint64, bool) { return 0, false }

func kernelRelease() string { return "" }
