//go:build !linux

package mem

func mapPages(size, _ int) ([]byte, error) { return mmap(size, 0) }
