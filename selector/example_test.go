package selector_test

import (
	"fmt"
	"log"

	"github.com/lnetgo/lnetgo/selector"
	"github.com/lnetgo/lnetgo/wire"
)

// twoRails returns a node on tcp and tcp1, and a Multi-Rail peer on both.
func twoRails() (*selector.Selector, *selector.PeerNI) {
	s := selector.New(selector.Config{Sensitivity: 100, Threshold: 500})
	for _, nid := range []string{"192.0.2.1@tcp", "198.51.100.1@tcp1"} {
		if _, err := s.AddLocal(wire.MustParseNID(nid), -1, nil); err != nil {
			log.Fatal(err)
		}
	}
	peer, _, err := s.SetPeer(selector.PeerSpec{
		NIDs:      []wire.NID{wire.MustParseNID("192.0.2.2@tcp"), wire.MustParseNID("198.51.100.2@tcp1")},
		MultiRail: true,
	})
	if err != nil {
		log.Fatal(err)
	}
	return s, peer.NIs()[0]
}

// A failed attempt costs health, and the resend takes the other rail.
func Example() {
	s, dst := twoRails()
	request := selector.Request{Dst: dst}
	var path selector.Path
	for range 2 {
		if err := s.Select(&request, &path); err != nil {
			log.Fatal(err)
		}
		s.Fail(path, selector.ConnectError, 0)
		request.History.Failed(path, selector.ConnectError)
		fmt.Println(path.Local.NID(), "to", path.Next.NID(), "failed; health", path.Next.Health())
	}
	// Output:
	// 192.0.2.1@tcp to 192.0.2.2@tcp failed; health 900
	// 198.51.100.1@tcp1 to 198.51.100.2@tcp1 failed; health 900
}

func ExampleSelector_Explain() {
	s, dst := twoRails()
	explain := func() {
		e, err := s.Explain(&selector.Request{Dst: dst})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(e)
	}
	explain()
	if err := s.AddPolicy(selector.Policy{Src: wire.MustParsePattern("tcp1")}, -1); err != nil {
		log.Fatal(err)
	}
	explain()
	s.Locals()[1].SetHealth(900)
	explain()
	// Output:
	// 192.0.2.1@tcp -> 192.0.2.2@tcp
	//   round robin among 2 equal paths
	// 198.51.100.1@tcp1 -> 198.51.100.2@tcp1
	//   not 192.0.2.1@tcp -> 192.0.2.2@tcp: a policy ranks the local network lower
	// 192.0.2.1@tcp -> 192.0.2.2@tcp
	//   not 198.51.100.1@tcp1 -> 198.51.100.2@tcp1: less health (local 900 and peer 1000, against 1000 and 1000)
}
