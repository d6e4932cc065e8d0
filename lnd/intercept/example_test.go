package intercept_test

import (
	"context"
	"fmt"
	"log"

	"github.com/lnetgo/lnetgo/lnd/intercept"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// This cuts every incoming payload on portal 8 to 4096 bytes. The driver could as well be a
// tcp.Driver or an rdma.Driver.
func Example() {
	network := transporttest.NewNetwork()
	defer network.Close()
	nid, driver := wire.MustParseNID("10.0.0.9@tcp"), network.Network

	var chain intercept.Chain
	ours := transport.Interface{NID: nid, Driver: chain.Wrap(driver)}
	remove := chain.Add(func(m intercept.Message) intercept.Action {
		if m.Incoming && m.Header.Portal == 8 && m.Payload.Len() > 4096 {
			return intercept.Action{Payload: m.Bytes()[:4096]}
		}
		return intercept.Action{}
	})
	defer remove()

	server := network.Start(transport.Config{Listen: true, Interfaces: []transport.Interface{ours}})
	if _, err := server.Attach(transport.Buffer{Portal: 8, Options: transport.OpPut, Data: make([]byte, 10000)}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(network.Client("tcp").Put(context.Background(), transport.Request{Target: server.ID(), Portal: 8, Data: make([]byte, 10000), Ack: true}))
	// Output: 4096 <nil>
}
