package ptlrpctest_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// On port 988, where every connection needs a privileged source port.
func TestThousandClientsOverTCP(t *testing.T) {
	if nstest.Inside(t) == nil {
		return
	}
	driver := new(tcp.Driver)
	open := func(host int, listen bool) *transport.Node {
		nid := wire.MustParseNID(fmt.Sprintf("127.0.0.%d@tcp", host))
		node, err := transport.New(t.Context(), transport.Config{Listen: listen, Interfaces: []transport.Interface{{NID: nid, Driver: driver}}})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { node.Close() })
		return node
	}
	node := open(1, true)
	server := start(t, node, ptlrpctest.Config{})

	const count, perAddress = 1000, 125
	before := footprint()
	var nodes []*transport.Node
	for i := range count {
		nodes = append(nodes, open(10+i/perAddress, false))
	}
	for wave := range slices.Chunk(nodes, perAddress) { // so that a busy machine meets no deadline
		if err := storm(t, wave, node); err != nil {
			t.Fatal(err)
		}
	}
	// That includes the server's end of the connections.
	each := (footprint() - before) / count
	if t.Logf("%d bytes a node", each); each > idleBudget && !testenv.Race || server.Stats().Clients != count {
		t.Errorf("an idle node costs %d bytes; %+v", each, server.Stats())
	}

	for served := 0; ; served++ {
		err := storm(t, []*transport.Node{open(10, false)}, node)
		if err == nil && served < 512 {
			continue
		}
		t.Logf("after %d nodes on one address: %v", perAddress+served, err)
		if !errors.Is(err, lnd.ErrLimit) || !strings.Contains(err.Error(), "127.0.0.10") {
			t.Errorf("running out of ports gave %v", err)
		}
		break
	}
	// Ports come back when their nodes close.
	for _, n := range nodes[:10] {
		n.Close()
	}
	testproc.Eventually(t, func() error { return storm(t, []*transport.Node{open(10, false)}, node) })
}
