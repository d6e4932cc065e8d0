package rdma_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A node on the adapter that has an address. No adapter has this one.
func Example() {
	ours := transport.Interface{NID: wire.MustParseNID("192.0.2.1@o2ib"), Driver: &rdma.Driver{}}
	node, err := transport.New(context.Background(), transport.Config{Interfaces: []transport.Interface{ours}})
	switch {
	case err == nil:
		defer node.Close()
		fmt.Println("up as", node.NIDs())
	case errors.Is(err, lnd.ErrInUse):
		fmt.Println("a kernel or another process has this NID")
	case errors.Is(err, lnd.ErrNoInterface), errors.Is(err, errors.ErrUnsupported):
		fmt.Println("no RDMA adapter has this address")
	default:
		log.Fatal(err)
	}
	// Output: no RDMA adapter has this address
}

// The NIDs that this host's adapters can have.
func ExampleDevices() {
	devices, err := rdma.Devices()
	if err != nil {
		log.Fatal(err)
	}
	for _, d := range devices {
		for _, port := range d.Ports {
			for _, addr := range port.Addrs {
				fmt.Println(d.Name, port.State, wire.NIDFromAddr(wire.MustParseNet("o2ib"), addr))
			}
		}
	}
}

func ExamplePort_Errors() {
	port := rdma.Port{Counters: map[string]uint64{"port_rcv_data": 1 << 30, "port_rcv_errors": 0, "symbol_error": 3}}
	fmt.Println(port.Errors())
	// Output: map[symbol_error:3]
}
