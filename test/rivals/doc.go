// Package rivals holds the benchmarks that compare lnet with other tools, in alternating
// runs on the same link, and print the medians and their ratio. They need root:
//
//	apt install iperf3 ucx-utils sockperf haproxy socat
//	go test ./test/rivals -bench . -benchtime 5x -timeout 2h
//
// Those that boot guests also need the packages in .ci/packages, and LNETGO_LUSTRE.
package rivals
