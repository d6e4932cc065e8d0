package transporttest_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

func Example() {
	network := transporttest.NewNetwork()
	defer network.Close()
	server := network.Node("tcp", "tcp1")
	network.Router("tcp", "o2ib")
	client := network.Client("o2ib")

	answer, err := client.Ping(context.Background(), server.ID().NID)
	fmt.Println(client.ID().NID, "found", answer.NIs, err)
	// Output: 10.2.0.2@o2ib found [{10.0.0.1@tcp up} {10.1.0.1@tcp1 up}] <nil>
}

func ExampleNetwork_Drop() {
	network := transporttest.NewNetwork()
	defer network.Close()
	server, client := network.Node("tcp"), network.Client("tcp")
	stop := network.Drop(func(m lndtest.Message) bool { return m.Header.Type == wire.Reply })

	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Millisecond)
	defer cancel()
	_, err := client.Ping(ctx, server.ID().NID)
	fmt.Println(errors.Is(err, transport.ErrTimeout))

	stop()
	_, err = client.Ping(context.Background(), server.ID().NID)
	fmt.Println(err)
	// Output:
	// true
	// <nil>
}
