package lnd_test

import (
	"fmt"

	"github.com/lnetgo/lnetgo/lnd"
)

// A backend walks a payload piece by piece, as for a vectored write.
func ExampleBuffer() {
	payload := lnd.Gather([][]byte{[]byte("scatter"), nil, []byte("gather")})
	for b := payload.Slice(4, 6); b.Len() > 0; b = b.Skip(len(b.First())) {
		fmt.Printf("%s\n", b.First())
	}
	// Output:
	// ter
	// gat
}

func ExampleQueue() {
	var waiting lnd.Queue
	for id := range uint64(3) {
		waiting.Push(&lnd.Tx{ID: id})
	}
	aborted := waiting.Remove(1)
	fmt.Println(aborted.ID, waiting.Pop().ID, waiting.Pop().ID, waiting.Len())
	// Output: 1 0 2 0
}
