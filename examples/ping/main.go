// Ping prints the NIDs of a Lustre node. As root: ping OUR-NID ITS-NID
package main

import (
	"context"
	"flag"
	"fmt"
	"log"

	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func main() {
	flag.Parse()
	ours := transport.Interface{NID: wire.MustParseNID(flag.Arg(0)), Driver: &tcp.Driver{}}
	node, err := transport.New(context.Background(), transport.Config{Interfaces: []transport.Interface{ours}})
	if err != nil {
		log.Fatal(err)
	}
	defer node.Close()
	answer, err := node.Ping(context.Background(), wire.MustParseNID(flag.Arg(1)))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(answer.NIs, answer.RoundTrip)
}
