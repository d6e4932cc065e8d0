package bench_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

func Example() {
	network := transporttest.NewNetwork()
	defer network.Close()
	server, client := network.Node("tcp"), network.Client("tcp")
	if _, err := bench.Serve(server); err != nil {
		log.Fatal(err)
	}

	spec := bench.Spec{Targets: []wire.NID{server.ID().NID}, Op: bench.Get, Size: 4096, Depth: 8, Count: 1000, Verify: true, Timeout: time.Minute}
	results, err := bench.Run(context.Background(), spec, client)
	if err != nil {
		log.Fatal(err)
	}
	r := results[0]
	fmt.Printf("%d messages, %s, %d errors\n", r.Messages, r.Direction, r.Errors)
	// Output: 1000 messages, target to client, 0 errors
}
