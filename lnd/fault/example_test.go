package fault_test

import (
	"context"
	"fmt"
	"log"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// Every second GET fails before it leaves, and the node sends it again.
func Example() {
	network := transporttest.NewNetwork()
	defer network.Close()
	server := network.Node("tcp")

	var rules fault.Set
	rail := network.Interface("tcp")
	rail.Driver = rules.Wrap(rail.Driver) // or a tcp.Driver, or an rdma.Driver
	client := network.Start(transport.Config{Interfaces: []transport.Interface{rail}})
	err := rules.Add(fault.Rule{Rate: 2, Types: []wire.MsgType{wire.Get}, Statuses: []lnd.Status{lnd.ConnectError}})
	if err != nil {
		log.Fatal(err)
	}

	_, err = client.Ping(context.Background(), server.ID().NID)
	fmt.Println("error:", err, "resends:", client.Stats().Resends)
	// Output: error: <nil> resends: 1
}
