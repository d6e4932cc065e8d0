// Package mlx5test models a fabric of hosts with one ConnectX adapter each.
//
// A Host is a kernel.Kernel: it takes the bytes of ioctls and rdma_cm commands,
// and checks what Linux's mlx5 driver checks. Its adapter executes the entries
// in the rings and writes completions. So the real packages host and mlx5 run on
// it unchanged, and so does the vendor's libmlx5, which keeps the model honest.
//
// The adapter works during the doorbell, in the caller's goroutine. Whatever
// would confuse a real one fails the test. Timing, memory ordering and firmware
// are not modelled. The offsets and codes here are deliberately not shared with
// package mlx5.
package mlx5test
