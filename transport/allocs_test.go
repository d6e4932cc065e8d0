package transport_test

import (
	"runtime"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/transport"
)

// mallocs returns the fewest allocations, in the whole process, of several calls
// of f: pools fill, and the runtime allocates a little of its own accord.
func mallocs(f func()) uint64 {
	fewest := ^uint64(0)
	for try := 0; try < 20 && fewest > 0; try++ {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		f()
		runtime.ReadMemStats(&after)
		if fewest = min(fewest, after.Mallocs-before.Mallocs); testenv.Race { // sync.Pool drops things there
			return 0
		}
	}
	return fewest
}

func TestSteadyTrafficAllocatesNothing(t *testing.T) {
	const depth, messages = 16, 400
	onRealTime(t, func(t *testing.T, open func() (server, client *transport.Node)) {
		server, client := open()
		// Each message takes a buffer of its own, which its handler posts again. That
		// can be long after the client has its answer.
		posted := make(chan struct{}, messages)
		var repost func(*transport.Event)
		post := func(memory *[]byte) {
			_, err := server.Attach(transport.Buffer{
				Portal: testPortal, Data: *memory, Threshold: 1, Options: transport.OpPut | transport.OpGet, Handler: repost, Tag: memory,
			})
			if err == nil { // it fails only at Close
				posted <- struct{}{}
			}
		}
		repost = func(e *transport.Event) { post(e.Tag.(*[]byte)) }
		for range messages {
			post(new(make([]byte, 40_000)))
		}

		ended := make(chan *transport.Op, depth)
		for _, size := range []int{64, 40_000} {
			for name, start := range map[string]func(*transport.Op) error{"PUT": client.StartPut, "GET": client.StartGet} {
				ops := make([]transport.Op, depth)
				for i := range ops {
					ops[i].Request = transport.Request{Target: server.ID(), Portal: testPortal, Data: make([]byte, size), Ack: true, Exact: i%2 == 0}
					ops[i].Done = func(op *transport.Op) { ended <- op }
				}
				count := mallocs(func() {
					for i := range messages + depth {
						op := &ops[i%depth]
						if i >= depth {
							op = <-ended
						}
						err := op.Err
						if err == nil && i < messages {
							<-posted
							err = start(op)
						}
						if err != nil {
							t.Fatal(err)
						}
					}
				})
				if count > messages/100 {
					t.Errorf("%d allocations for %d %ss of %d bytes", count, messages, name, size)
				}
			}
		}
	})
}
