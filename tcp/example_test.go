package tcp_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Two nodes on loopback share one Driver. A port above 1023 needs no privilege;
// to reach a kernel, leave Port zero.
func Example() {
	driver := &tcp.Driver{Port: unusedPort()}
	ours := []transport.Interface{{NID: wire.MustParseNID("127.0.0.1@tcp"), Driver: driver}}
	ctx := context.Background()

	server, err := transport.New(ctx, transport.Config{Interfaces: ours, Listen: true})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	client, err := transport.New(ctx, transport.Config{Interfaces: ours})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	answer, err := client.Ping(ctx, server.ID().NID)
	fmt.Println(answer.NIs, err)
	// Output: [{127.0.0.1@tcp up}] <nil>
}

func unusedPort() int {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	return l.Addr().(*net.TCPAddr).Port
}
