package transport_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// A server offers memory on a portal, and a client writes and reads it. On a real
// network, transport.New makes the nodes, with a tcp.Driver or an rdma.Driver.
func Example() {
	network := transporttest.NewNetwork()
	defer network.Close()
	server, client := network.Node("tcp"), network.Client("tcp")
	ctx := context.Background()

	_, err := server.Attach(transport.Buffer{
		Portal: 9, MatchBits: 0x77, Data: []byte("hello, ....."),
		Options: transport.OpPut | transport.OpGet | transport.ManageRemote,
	})
	if err != nil {
		log.Fatal(err)
	}
	put := transport.Request{Target: server.ID(), Portal: 9, MatchBits: 0x77, Offset: 7, Data: []byte("world"), Ack: true}
	if _, err := client.Put(ctx, put); err != nil {
		log.Fatal(err)
	}
	get := transport.Request{Target: server.ID(), Portal: 9, MatchBits: 0x77, Data: make([]byte, 12)}
	n, err := client.Get(ctx, get)
	fmt.Println(string(get.Data[:n]), err)
	// Output: hello, world <nil>
}

// A node with no interface can still reach itself.
func ExampleNew() {
	node, err := transport.New(context.Background(), transport.Config{Listen: true})
	if err != nil {
		log.Fatal(err)
	}
	defer node.Close()
	answer, err := node.Ping(context.Background(), wire.LoopbackNID())
	fmt.Println(node.ID(), answer.PID, err)
	// Output: 12345-0@lo 12345 <nil>
}

func ExampleNode_Discover() {
	network := transporttest.NewNetwork()
	defer network.Close()
	network.Node("10.0.0.1@tcp", "10.1.0.1@o2ib")
	client := network.Client("o2ib")

	nid := wire.MustParseNID("10.1.0.1@o2ib")
	answer, err := client.Discover(context.Background(), nid)
	fmt.Println(answer.NIs, client.PrimaryNID(nid), err)
	// Output: [{10.0.0.1@tcp up} {10.1.0.1@o2ib up}] 10.0.0.1@tcp <nil>
}

// A service takes many requests in one buffer, and answers each from its handler.
func ExampleNode_Attach() {
	network := transporttest.NewNetwork()
	defer network.Close()
	server, client := network.Node("tcp"), network.Client("tcp")
	const requests, replies = 10, 11

	_, err := server.Attach(transport.Buffer{
		Portal: requests, IgnoreBits: ^uint64(0), Options: transport.OpPut,
		Data: make([]byte, 64<<10), MaxSize: 1 << 10,
		Handler: func(e *transport.Event) {
			if e.Kind != transport.EventPut || e.Err != nil {
				return
			}
			reply := &transport.Op{Request: e.Back()}
			reply.Portal, reply.MatchBits, reply.Data = replies, e.MatchBits, fmt.Appendf(nil, "%s, said %v", e.Data, e.Initiator.NID)
			if err := server.StartPut(reply); err != nil {
				log.Print(err)
			}
		},
	})
	if err != nil {
		log.Fatal(err)
	}

	answer := make(chan []byte, 1)
	_, err = client.Attach(transport.Buffer{
		Portal: replies, MatchBits: 1, From: server.ID(), Options: transport.OpPut,
		Data: make([]byte, 100), Threshold: 1,
		Handler: func(e *transport.Event) { answer <- e.Data },
	})
	if err == nil {
		_, err = client.Put(context.Background(), transport.Request{Target: server.ID(), Portal: requests, MatchBits: 1, Data: []byte("hello")})
	}
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", <-answer)
	// Output: hello, said 10.0.0.2@tcp
}

// One Op is started again from its own Done, which allocates nothing.
func ExampleNode_StartPut() {
	network := transporttest.NewNetwork()
	defer network.Close()
	server, client := network.Node("tcp"), network.Client("tcp")
	_, err := server.Attach(transport.Buffer{Portal: 9, Data: make([]byte, 8), Options: transport.OpPut | transport.ManageRemote})
	if err != nil {
		log.Fatal(err)
	}

	total, finished := 0, make(chan error, 1)
	op := &transport.Op{Request: transport.Request{Target: server.ID(), Portal: 9, Segments: [][]byte{[]byte("head"), []byte("tail")}, Ack: true}}
	op.Done = func(op *transport.Op) {
		if total += op.Length; op.Err != nil || total == 800 {
			finished <- op.Err
		} else if err := client.StartPut(op); err != nil {
			finished <- err
		}
	}
	if err := client.StartPut(op); err != nil {
		log.Fatal(err)
	}
	err = <-finished
	fmt.Println(total, err)
	// Output: 800 <nil>
}

func ExampleNode_Unlink() {
	network := transporttest.NewNetwork()
	defer network.Close()
	node := network.Node("tcp")

	mine := make(chan transport.EventKind, 1)
	id, err := node.Attach(transport.Buffer{Portal: 9, Data: make([]byte, 8), Options: transport.OpPut, Handler: func(e *transport.Event) {
		if e.Unlinked {
			mine <- e.Kind
		}
	}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(node.Unlink(id), <-mine)
	fmt.Println(node.Unlink(id))
	// Output:
	// <nil> UNLINK
	// not found
}

// LNet has no negative acknowledgement: a PUT that matches nothing times out.
func ExampleError() {
	network := transporttest.NewNetwork()
	defer network.Close()
	server, client := network.Node("tcp"), network.Client("tcp")
	if _, err := client.Discover(context.Background(), server.ID().NID); err != nil {
		log.Fatal(err)
	}

	_, err := client.Put(context.Background(), transport.Request{Target: server.ID(), Portal: 9, Ack: true, Timeout: time.Millisecond})
	fmt.Println(errors.Is(err, transport.ErrTimeout), errors.Is(err, transport.ErrMayHaveArrived))
	if failure, ok := errors.AsType[*transport.Error](err); ok {
		fmt.Println(failure.Op, failure.Target.NID)
	}
	// Output:
	// true true
	// put 10.0.0.1@tcp
}

func ExampleChange() {
	network := transporttest.NewNetwork()
	defer network.Close()
	changes := make(chan transport.Change, 16)
	node := network.Start(transport.Config{OnChange: func(c transport.Change) { changes <- c }}, "tcp")

	network.SetLink(node.ID().NID, false)
	for range 2 {
		c := <-changes
		fmt.Println(c.Kind, c.NID)
	}
	// Output:
	// interface added 10.0.0.1@tcp
	// interface down 10.0.0.1@tcp
}
