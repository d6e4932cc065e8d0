package ptlrpctest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/transport/transporttest"
)

// A test of a client needs no Lustre server.
func Example() {
	network := transporttest.NewNetwork()
	defer network.Close()
	node := network.Node("tcp")
	server, err := ptlrpctest.Start(node, ptlrpctest.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()

	mgs, err := ptlrpc.Connect(context.Background(), network.Client("tcp"), node.ID().NID, ptlrpc.MGS, "MGS")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("Lustre", mgs.Server().Version, "with", server.Stats().Clients, "client")
	// Output: Lustre 2.17.0.0 with 1 client
}
