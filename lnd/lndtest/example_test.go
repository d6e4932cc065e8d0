package lndtest_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func ExampleNetwork_FailDials() {
	network := lndtest.NewNetwork()
	ours, theirs := wire.MustParseNID("10.0.0.1@o2ib"), wire.MustParseNID("10.0.0.2@o2ib")
	node, err := transport.New(context.Background(), transport.Config{Interfaces: []transport.Interface{{NID: ours, Driver: network}}})
	if err != nil {
		log.Fatal(err)
	}
	defer node.Close()

	network.FailDials(theirs, lnd.Rejected)
	_, err = node.Ping(context.Background(), theirs)
	if failure, ok := errors.AsType[*transport.Error](err); ok {
		fmt.Println(failure.Status, "at the", failure.Stage)
	}
	// Output: connection_rejected at the handshake
}
