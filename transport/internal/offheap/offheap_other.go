//go:build !linux

package offheap

func mapHuge(int) []byte { return nil }

func advise([]byte) {}
