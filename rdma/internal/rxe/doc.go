// Package rxe is the provider for Soft-RoCE. Its rings are shared with the
// kernel: receiving and polling need no system call, sending and arming one.
//
// It does not use memory windows. After a retransmission the kernel runs a
// pending bind a second time, which fails and ends the connection; and a
// registration costs no more than a bind.
package rxe
