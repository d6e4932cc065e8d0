package bench

import (
	"fmt"
	"testing"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func TestVerifiedPutsNeedNoCommonBuffer(t *testing.T) {
	onFakeClock(t, func(t *testing.T, l lab) {
		node := l.Node("tcp")
		r, err := Serve(node)
		if err != nil {
			t.Fatal(err)
		}
		defer r.Close()
		defer node.Close()
		spec := Spec{Targets: node.NIDs(), Size: 64, Depth: 4, Count: 8, Verify: true}
		bystander := l.Client("tcp")
		l.run(spec, bystander)

		// A crowd behind one router asks for more buffers than there are.
		router := wire.ProcessID{NID: wire.MustParseNID("10.9.9.9@tcp")}
		for i := range 2 * maxReserved {
			client := wire.ProcessID{NID: wire.MustParseNID(fmt.Sprintf("10.8.0.%d@tcp1", i))}
			r.prepare(&transport.Event{Kind: transport.EventGet, Initiator: client, Sender: router})
		}
		if len(r.reserved) != maxReserved || r.reserved[0].client != bystander.ID().NID {
			t.Fatalf("%d are reserved, the oldest for %s", len(r.reserved), r.reserved[0].client)
		}

		// The common buffers are taken, as they are by a client that stalls in mid-transfer.
		r.mu.Lock()
		for _, v := range r.common {
			v.withdrawn = true
			_ = node.Unlink(v.id)
		}
		r.mu.Unlock()
		if got := l.run(spec, bystander)[0]; got.Messages != spec.Count {
			t.Errorf("got %+v", got)
		}
	})
}
