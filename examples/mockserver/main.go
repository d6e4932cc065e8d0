// Mockserver answers as a Lustre MGS and OST, until it is interrupted. Package
// ptlrpctest does the work and can be used in tests.
//
//	mockserver --port 9988 127.0.0.1@tcp &
//	mgsping --port 9988 --fsname mock 127.0.0.1@tcp
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("mockserver: ")
	var config ptlrpctest.Config
	flag.StringVar(&config.FileSystem, "fsname", "mock", "the name of the file system")
	flag.DurationVar(&config.Delay, "delay", 0, "how long each request takes")
	port := flag.Int("port", 0, "the LNet port (default 988 for tcp, 987 for o2ib)")
	flag.Parse()
	if flag.NArg() == 0 {
		log.Fatal("usage: mockserver [flags] NID...")
	}
	if err := serve(config, *port, flag.Args()); err != nil {
		log.Fatal(err)
	}
}

func serve(config ptlrpctest.Config, port int, nids []string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	drivers := map[wire.NetType]lnd.Driver{wire.TCP: &tcp.Driver{Port: port}, wire.O2IB: &rdma.Driver{Port: port}}
	var interfaces []transport.Interface
	for _, text := range nids {
		nid, err := wire.ParseNID(text)
		if err != nil {
			return err
		}
		interfaces = append(interfaces, transport.Interface{NID: nid, Driver: drivers[nid.Net().Type()]})
	}
	node, err := transport.New(ctx, transport.Config{Interfaces: interfaces, Listen: true})
	if err != nil {
		return err
	}
	defer node.Close()
	server, err := ptlrpctest.Start(node, config)
	if err != nil {
		return err
	}
	fmt.Println("serving", config.FileSystem, "at", node.NIDs())
	<-ctx.Done()
	server.Close()
	fmt.Printf("%+v\n", server.Stats())
	return nil
}
