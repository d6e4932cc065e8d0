// Package rivals holds the benchmarks that set lnet beside other tools, in turns on
// the same link, and print the medians and their ratio. They need root:
//
//	go test ./test/rivals -bench . -benchtime 5x -timeout 1h
package rivals
