package wire_test

import (
	"fmt"
	"log"

	"github.com/lnetgo/lnetgo/wire"
)

func ExampleParseNID() {
	nid, err := wire.ParseNID("192.0.2.1@o2ib1")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(nid.Addr(), nid.Net().Type(), nid.Net().Num())

	_, err = wire.ParseNID("192.0.2.1:988@tcp")
	fmt.Println(err)
	// Output:
	// 192.0.2.1 o2ib 1
	// invalid NID "192.0.2.1:988@tcp": a NID has no port; write 192.0.2.1@tcp
}

func ExampleNIDList_Expand() {
	fmt.Println(wire.MustParseNIDList("192.0.2.[10-14/2]@tcp").Expand(100))
	// Output: [192.0.2.10@tcp 192.0.2.12@tcp 192.0.2.14@tcp] <nil>
}

func ExamplePattern() {
	rack := wire.MustParsePattern("192.0.2.*@o2ib[1-3]")
	fmt.Println(rack.MatchNID(wire.MustParseNID("192.0.2.7@o2ib2")))
	fmt.Println(rack.MatchNID(wire.MustParseNID("192.0.2.7@o2ib")))
	// Output:
	// true
	// false
}

func ExampleParseMountNIDs() {
	fmt.Println(wire.ParseMountNIDs("192.0.2.1@tcp,198.51.100.1@o2ib:192.0.2.2@tcp:/scratch"))
	// Output: [[192.0.2.1@tcp 198.51.100.1@o2ib] [192.0.2.2@tcp]] <nil>
}

func ExampleHeader() {
	ping := wire.Header{
		Type: wire.Get,
		Src:  wire.MustParseNID("192.0.2.1@tcp"), SrcPID: wire.LustrePID,
		Dst: wire.MustParseNID("192.0.2.2@tcp"), DstPID: wire.LustrePID,
		Portal: wire.PingPortal, MatchBits: wire.PingMatchBits, Length: 272,
	}
	var b [wire.HeaderSize]byte
	if err := ping.Encode(b[:]); err != nil {
		log.Fatal(err)
	}

	var h wire.Header
	if err := h.Decode(b[:]); err != nil {
		log.Fatal(err)
	}
	fmt.Println(h.Type, "of", h.Length, "bytes from", h.Dst)
	// Output: GET of 272 bytes from 192.0.2.2@tcp
}
