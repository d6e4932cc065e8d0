package transport_test

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

const testPortal = 9

func startNode(t testing.TB, network *lndtest.Network, c transport.Config, nids ...string) *transport.Node {
	t.Helper()
	for _, nid := range nids {
		c.Interfaces = append(c.Interfaces, transport.Interface{NID: wire.MustParseNID(nid), Driver: network})
	}
	node, err := transport.New(context.Background(), c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := node.Close(); err != nil {
			t.Error(err)
		}
	})
	return node
}

// offer attaches memory that takes any number of PUTs and GETs.
func offer(t testing.TB, node *transport.Node, memory []byte) {
	t.Helper()
	options := transport.OpPut | transport.OpGet | transport.ManageRemote | transport.Truncate
	if _, err := node.Attach(transport.Buffer{Portal: testPortal, Data: memory, Options: options}); err != nil {
		t.Fatal(err)
	}
}

func requestTo(nid string, data []byte) transport.Request {
	return transport.Request{Target: wire.ProcessID{NID: wire.MustParseNID(nid)}, Portal: testPortal, Data: data, Ack: true}
}

func putAndGet(t *testing.T, client *transport.Node, target string) {
	t.Helper()
	sent := bytes.Repeat([]byte("lnet"), 5000)
	if n, err := client.Put(t.Context(), requestTo(target, sent)); n != len(sent) || err != nil {
		t.Fatalf("Put = %d, %v", n, err)
	}
	for _, exact := range []bool{false, true} {
		r := requestTo(target, make([]byte, len(sent)))
		r.Exact = exact
		if n, err := client.Get(t.Context(), r); n != len(sent) || err != nil || !bytes.Equal(r.Data, sent) {
			t.Fatalf("Get (exact %v) = %d, %v, or other bytes", exact, n, err)
		}
	}
}

func TestPutAndGetOnEveryKindOfPath(t *testing.T) {
	for _, listen := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			network := lndtest.NewNetwork()
			route := func(net, gateway string) []transport.Route {
				return []transport.Route{{Net: wire.MustParseNet(net), Gateway: wire.MustParseNID(gateway)}}
			}
			startNode(t, network, transport.Config{Listen: true, Forward: true}, "10.0.0.9@tcp", "10.0.1.9@o2ib1")
			near := startNode(t, network, transport.Config{Listen: true}, "10.0.0.2@tcp")
			fabric := startNode(t, network, transport.Config{Listen: true}, "10.0.2.2@o2ib")
			far := startNode(t, network, transport.Config{Listen: true, Routes: route("tcp", "10.0.1.9@o2ib1")}, "10.0.1.2@o2ib1")
			client := startNode(t, network, transport.Config{Listen: listen, Routes: route("o2ib1", "10.0.0.9@tcp")}, "10.0.0.1@tcp", "10.0.2.1@o2ib")
			for _, node := range []*transport.Node{near, fabric, far, client} {
				offer(t, node, make([]byte, 1<<16))
			}
			for _, target := range []string{"10.0.0.2@tcp", "10.0.2.2@o2ib", "10.0.1.2@o2ib1", "0@lo"} {
				putAndGet(t, client, target)
				if result, err := client.Ping(t.Context(), wire.MustParseNID(target)); err != nil || !result.Native {
					t.Fatalf("Ping %s = %+v, %v", target, result, err)
				}
			}
		})
	}
}

func TestSilentRailIsLeftAndTakenUpAgain(t *testing.T) {
	for _, listen := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			network := lndtest.NewNetwork()
			offer(t, startNode(t, network, transport.Config{Listen: true}, "10.0.0.2@tcp", "10.0.1.2@tcp1"), make([]byte, 64))
			client := startNode(t, network, transport.Config{Listen: listen}, "10.0.0.1@tcp", "10.0.1.1@tcp1")
			r := requestTo("10.0.0.2@tcp", make([]byte, 64))
			r.Repeatable = true
			// burst returns how many of ten PUTs took the second rail. A discovery beside
			// them can take a turn.
			burst := func() uint64 {
				before := client.Interfaces()[1].Sent.Put
				for range 10 {
					if _, err := client.Put(t.Context(), r); err != nil {
						t.Fatal(err)
					}
				}
				return client.Interfaces()[1].Sent.Put - before
			}
			burst()
			if share := burst(); share < 4 || share > 6 {
				t.Fatalf("the second rail took %d of 10", share)
			}
			network.Cut(wire.MustParseNID("10.0.1.2@tcp1"))
			start := time.Now()
			burst()
			if stall := time.Since(start); stall >= time.Second {
				t.Errorf("stalled for %v", stall)
			}
			time.Sleep(time.Minute)
			network.Heal(wire.MustParseNID("10.0.1.2@tcp1"))
			time.Sleep(6 * time.Second)
			if share := burst(); share < 4 || share > 6 {
				t.Fatalf("after healing, the second rail took %d of 10", share)
			}
		})
	}
}

func TestUnansweredPutMayHaveArrived(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := lndtest.NewNetwork()
		startNode(t, network, transport.Config{Listen: true}, "10.0.0.2@tcp")
		client := startNode(t, network, transport.Config{}, "10.0.0.1@tcp")
		_, err := client.Put(t.Context(), requestTo("10.0.0.2@tcp", nil))
		const want = "put 10.0.0.2@tcp: response: timed out (the message may have arrived)"
		if !errors.Is(err, transport.ErrTimeout) || !errors.Is(err, transport.ErrMayHaveArrived) || err.Error() != want {
			t.Fatalf("got %v, want %s", err, want)
		}
	})
}
