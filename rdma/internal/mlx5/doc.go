// Package mlx5 is the provider for Mellanox ConnectX-4 and later adapters.
//
// The kernel only creates their queues. This package builds the queue entries,
// rings the doorbells and reads the completions itself, so posting, polling and
// arming make no system call. All that the adapter reads or writes is big-endian.
//
// It has not run on a ConnectX; docs/mlx5.md says what was checked instead.
package mlx5
