// Package mlx5 is the provider for Mellanox ConnectX-4 and later adapters.
//
// The kernel only creates their queues. This package builds the queue entries,
// rings the doorbells and reads the completions itself, so posting, polling and
// arming make no system call. All that the adapter reads or writes is big-endian.
//
// The commands keep to what the kernel's mlx5_ib validates, as of Linux 6.1 and 6.12:
//
//   - A context has no unknown flag, zeroes in reserved fields, and fewer low-latency
//     registers than registers. A protection domain needs 4 bytes for its number.
//   - A doorbell page has a known type. Only BlueFlame needs write-combining.
//   - A completion queue has entries of 64 or 128 bytes, a count within the adapter's
//     limit, an existing vector, and a page index if pages are dynamic.
//   - A queue pair has a send ring whose size is a power of two, both rings within the
//     limit, and a user index if and only if completions have one.
//   - A doorbell record is on a page that stays mapped while its queue exists.
//   - A state change has a legal mask, port, P_Key index and MTU, and for RoCE a global route.
//   - A region or window has local write if it has remote write, equal page offsets, and
//     no unknown access bit.
//
// It has not run on a ConnectX; docs/mlx5.md says what was checked instead.
package mlx5
