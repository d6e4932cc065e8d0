package transport_test

import (
	"testing"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

func TestDataLeavesByTheNearestAdapter(t *testing.T) {
	network := transporttest.NewNetwork()
	defer network.Close()
	rails := []string{"192.0.2.1@tcp", "192.0.2.2@tcp"}
	for node, rail := range rails {
		network.SetInfo(wire.MustParseNID(rail), lnd.Info{NUMANode: node, Credits: 8, PeerCredits: 8})
	}
	client, server := network.Node(rails...), network.Node("192.0.2.9@tcp")
	sources := make(chan wire.NID, 1)
	_, err := server.Attach(transport.Buffer{Portal: testPortal, Options: transport.OpPut, Handler: func(e *transport.Event) {
		if e.Kind == transport.EventPut {
			sources <- e.Source.NID
		}
	}})
	if err != nil {
		t.Fatal(err)
	}
	for _, node := range []int{0, 0, 1, 1, 1, 0} {
		r := transport.Request{Target: server.ID(), Portal: testPortal, Ack: true, Near: transport.OnNUMANode(node)}
		if _, err := client.Put(t.Context(), r); err != nil {
			t.Fatal(err)
		}
		if got := <-sources; got.String() != rails[node] {
			t.Errorf("data on node %d left from %s", node, got)
		}
	}
}
