// Package failover holds the tests of Multi-Rail, health and routing on real
// sockets and Soft-RoCE, which run the built lnet command while rails are cut,
// slowed and mended. The tests assert outcomes; the benchmarks report the times:
//
//	sudo go test ./test/failover -run '^$' -bench . -benchtime 3x
package failover
