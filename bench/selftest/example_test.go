package selftest_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// One checked read from a member, which could as well be a kernel.
func Example() {
	network := transporttest.NewNetwork()
	defer network.Close()
	server, client := network.Node("tcp"), network.Client("tcp")
	member, err := selftest.Serve(server, selftest.MemberConfig{})
	if err != nil {
		log.Fatal(err)
	}
	defer member.Close()

	ctx, servers := context.Background(), []wire.NID{server.ID().NID}
	session, err := selftest.Open(ctx, client, servers, time.Minute)
	if err != nil {
		log.Fatal(err)
	}
	defer session.Close()
	work := selftest.Work{Kind: selftest.Read, Size: 1 << 20, Check: selftest.CheckFull}
	if err := session.Serve(ctx, servers, work, 1); err != nil {
		log.Fatal(err)
	}
	load, err := selftest.NewLoad(client, work)
	if err != nil {
		log.Fatal(err)
	}
	defer load.Close()
	done := make(chan error, 1)
	load.NewCaller(transport.Request{Target: server.ID()}, func(err error) { done <- err }).Start()
	fmt.Println("error:", <-done)
	// Output: error: <nil>
}
