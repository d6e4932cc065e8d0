package rdma

import (
	"bytes"
	"testing"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// The ends use ordinary memory, which shows that the counter would notice a copy.
func TestRouterBouncesNoByte(t *testing.T) {
	onModel(t, func(r *rig) {
		start := func(c transport.Config, nids ...string) *transport.Node {
			for _, nid := range nids {
				c.Interfaces = append(c.Interfaces, transport.Interface{NID: wire.MustParseNID(nid), Driver: &Driver{openStack: r.openStack}})
			}
			c.Listen = true
			node, err := transport.New(r.Context(), c)
			r.must(err)
			r.Cleanup(func() { r.must(node.Close()) })
			return node
		}
		bounced := func(node *transport.Node) (total uint64) {
			for _, ni := range node.Interfaces() {
				total += ni.Counters["bounced_bytes_total"]
			}
			return total
		}
		router := start(transport.Config{Forward: true}, "10.0.0.9@o2ib", "10.0.1.9@o2ib1")
		server := start(transport.Config{}, "10.0.1.2@o2ib1")
		route := transport.Route{Net: server.ID().NID.Net(), Gateway: router.ID().NID}
		client := start(transport.Config{Routes: []transport.Route{route}}, "10.0.0.1@o2ib")
		_, err := server.Attach(transport.Buffer{
			Portal: 5, Data: make([]byte, wire.MTU), Options: transport.OpPut | transport.OpGet | transport.ManageRemote,
		})
		r.must(err)

		var moved uint64
		for i, size := range []int{4096, 4097, 300_000, wire.MTU} {
			sent, fetched := bytes.Repeat([]byte{byte(1 + i)}, size), make([]byte, size)
			_, err := client.Put(r.Context(), transport.Request{Target: server.ID(), Portal: 5, Data: sent, Ack: true})
			r.must(err)
			_, err = client.Get(r.Context(), transport.Request{Target: server.ID(), Portal: 5, Data: fetched})
			r.must(err)
			r.same("the fetched data", fetched, sent)
			moved += 2 * uint64(size)
		}
		equal(r, "the ends bounced all of it", min(bounced(client), bounced(server)) >= moved, true)
		equal(r, "the bytes that the router bounced", bounced(router), 0)
	})
}
