// Package parallel works on many items at once.
package parallel

import "sync"

// Each calls do for each item, with at most limit calls under way, and returns once all have.
func Each[T any](items []T, limit int, do func(index int, item T)) {
	var all sync.WaitGroup
	room := make(chan struct{}, limit)
	for i, item := range items {
		room <- struct{}{}
		all.Go(func() {
			defer func() { <-room }()
			do(i, item)
		})
	}
	all.Wait()
}
