package ptlrpc_test

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

// The rivals' portals.
const askPortal, answerPortal = 40, 41

func check(b *testing.B, err error) {
	if err != nil {
		b.Helper()
		b.Fatal(err)
	}
}

// overTCP returns a mock's node and a client's, on loopback, and a connection to the OST.
func overTCP(b *testing.B) (server, client *transport.Node, ost *ptlrpc.Client) {
	open := func(nid string, port int, listen bool) (*transport.Node, error) {
		ni := transport.Interface{NID: wire.MustParseNID(nid), Driver: &tcp.Driver{Port: port}}
		return transport.New(b.Context(), transport.Config{Listen: listen, Interfaces: []transport.Interface{ni}})
	}
	var port int
	var err error
	for range 100 {
		port = 10000 + rand.N(20000)
		if server, err = open("127.0.0.1@tcp", port, true); err == nil {
			break
		}
	}
	check(b, err)
	b.Cleanup(func() { server.Close() })
	client, err = open("127.0.0.1@tcp", port, false)
	check(b, err)
	b.Cleanup(func() { client.Close() })
	mock, err := ptlrpctest.Start(server, ptlrpctest.Config{})
	check(b, err)
	b.Cleanup(mock.Close)
	ost, err = ptlrpc.Connect(b.Context(), client, server.ID().NID, ptlrpc.OST, "mock-OST0000_UUID")
	check(b, err)
	return server, client, ost
}

// alternate runs batches of the two in turn, and returns the time of each.
func alternate(b *testing.B, first, second func()) (spent [2]time.Duration) {
	first()
	second()
	for b.Loop() {
		for i, batch := range []func(){first, second} {
			start := time.Now()
			batch()
			spent[i] += time.Since(start)
		}
	}
	return spent
}

// compare reports the rates of the two, and the ratio.
func compare(b *testing.B, unit string, each float64, rpc, plain func()) {
	spent := alternate(b, rpc, plain)
	b.ReportMetric(each*float64(b.N)/spent[0].Seconds(), "rpc-"+unit)
	b.ReportMetric(each*float64(b.N)/spent[1].Seconds(), "plain-"+unit)
	b.ReportMetric(spent[1].Seconds()/spent[0].Seconds(), "ratio")
}

// inParallel makes count calls, depth of them at a time.
func inParallel(b *testing.B, depth, count int, call func(slot int) error) func() {
	return func() {
		var started atomic.Int64
		var callers sync.WaitGroup
		for slot := range depth {
			callers.Go(func() {
				for started.Add(1) <= int64(count) {
					if err := call(slot); err != nil {
						b.Error(err)
						return
					}
				}
			})
		}
		callers.Wait()
	}
}

// A sender starts PUTs that need no ACK, with no allocation.
type sender struct {
	b    *testing.B
	node *transport.Node
	ops  sync.Pool
}

func (s *sender) put(r transport.Request) {
	op, _ := s.ops.Get().(*transport.Op)
	if op == nil {
		op = &transport.Op{Done: func(op *transport.Op) { s.ops.Put(op) }}
	}
	op.Request = r
	if err := s.node.StartPut(op); err != nil {
		s.b.Error(err)
	}
}

// The rival has standing buffers, and answers from the server's handler. In "blocking"
// its 64 callers wait for their answers, as those of Client.Call do. In "handlers" no
// goroutine wakes: each PUT is started by the answer to the one before.
func BenchmarkEmptyRPC(b *testing.B) {
	const depth, count = 64, 20000
	for _, style := range []string{"blocking", "handlers"} {
		b.Run(style, func(b *testing.B) {
			server, client, ost := overTCP(b)
			message := make([]byte, rpcwire.EarlyReplySize)
			standing := func(node *transport.Node, portal uint32, handler func(*transport.Event)) {
				_, err := node.Attach(transport.Buffer{
					Portal: portal, IgnoreBits: ^uint64(0), Data: make([]byte, len(message)), Options: transport.OpPut | transport.ManageRemote,
					Handler: func(e *transport.Event) {
						if e.Kind == transport.EventPut {
							handler(e)
						}
					},
				})
				check(b, err)
			}
			asker, answerer := &sender{b: b, node: client}, &sender{b: b, node: server}
			target := server.ID()
			ask := func(slot int) {
				asker.put(transport.Request{Target: target, Portal: askPortal, MatchBits: uint64(slot), Data: message})
			}
			standing(server, askPortal, func(e *transport.Event) {
				answer := e.Back()
				answer.Portal, answer.MatchBits, answer.Data = answerPortal, e.MatchBits, message
				answerer.put(answer)
			})
			var answers [depth]chan struct{}
			for i := range answers {
				answers[i] = make(chan struct{}, 1)
			}
			onAnswer := func(e *transport.Event) { answers[e.MatchBits] <- struct{}{} }
			plain := inParallel(b, depth, count, func(slot int) error {
				ask(slot)
				<-answers[slot]
				return nil
			})
			if style == "handlers" {
				var answered atomic.Int64
				onAnswer = func(*transport.Event) {
					if n := answered.Add(1); n <= count-depth {
						ask(0)
					} else if n == count {
						answers[0] <- struct{}{}
					}
				}
				plain = func() {
					answered.Store(0)
					for slot := range depth {
						ask(slot)
					}
					<-answers[0]
				}
			}
			standing(client, answerPortal, onAnswer)
			compare(b, "calls/s", count, inParallel(b, depth, count, func(int) error { return ost.Ping(context.Background()) }), plain)
		})
	}
}

// Both sides have 16 MiB under way, from 4 MiB of the server's memory into 16 MiB of the client's.
func BenchmarkBulkRead(b *testing.B) {
	const size, depth, count = 4 * wire.MTU, 4, 32
	server, client, ost := overTCP(b)
	source, sink := make([]byte, size), make([]byte, depth*size)
	for i := range source {
		source[i] = byte(i) // untouched pages would all be one page of zeros
	}
	_, err := ost.WriteObject(b.Context(), ptlrpc.FID{}, 0, source)
	check(b, err)
	target := client.ID()
	_, err = client.Attach(transport.Buffer{Portal: answerPortal, Data: sink, Options: transport.OpPut | transport.ManageRemote})
	check(b, err)
	compare(b, "MiB/s", count*size/wire.MTU, inParallel(b, depth, count, func(slot int) error {
		_, err := ost.ReadObject(context.Background(), ptlrpc.FID{}, 0, sink[slot*size:][:size])
		return err
	}), inParallel(b, depth*size/wire.MTU, count*size/wire.MTU, func(slot int) error {
		_, err := server.Put(context.Background(), transport.Request{
			Target: target, Portal: answerPortal, Offset: uint32(slot * wire.MTU), Data: source[slot*wire.MTU%size:][:wire.MTU], Ack: true,
		})
		return err
	}))
}

// The in-memory network keeps sockets out of the time. In "call" a whole RPC runs beside the
// buffers of others. In "oldest" a reply goes to the buffer that has waited longest, which is
// the least likely to be in a cache, and a new one is posted.
func BenchmarkReplyAmongBuffers(b *testing.B) {
	const count, xidStep = 2000, 128
	newBatch := func(b *testing.B, posted uint64, whole bool) func() {
		network := transporttest.New(b)
		server, client := network.Node("tcp"), network.Client("tcp")
		mock, err := ptlrpctest.Start(server, ptlrpctest.Config{})
		check(b, err)
		b.Cleanup(mock.Close)
		ost, err := ptlrpc.Connect(b.Context(), client, server.ID().NID, ptlrpc.OST, "mock-OST0000_UUID")
		check(b, err)
		var oldest, next uint64
		arrived := make(chan struct{}, 1)
		onReply := func(e *transport.Event) {
			if e.Kind == transport.EventPut {
				arrived <- struct{}{}
			}
		}
		post := func(room []byte) {
			_, err := client.Attach(transport.Buffer{
				Portal: ptlrpc.OST.ReplyPortal, MatchBits: next * xidStep, From: server.ID(), Data: room,
				Options: transport.OpPut | transport.Truncate, Threshold: 1, Handler: onReply,
			})
			check(b, err)
			next++
		}
		rooms, reply := make([][1024]byte, posted), make([]byte, rpcwire.EarlyReplySize)
		for i := range rooms {
			post(rooms[i][:])
		}
		if whole {
			return inParallel(b, 1, count, func(int) error { return ost.Ping(context.Background()) })
		}
		answerer := &sender{b: b, node: server}
		return func() {
			for range count {
				answerer.put(transport.Request{Target: client.ID(), Portal: ptlrpc.OST.ReplyPortal, MatchBits: oldest * xidStep, Data: reply})
				<-arrived
				post(rooms[oldest%posted][:])
				oldest++
			}
		}
	}
	for _, style := range []string{"call", "oldest"} {
		b.Run(style, func(b *testing.B) {
			spent := alternate(b, newBatch(b, 100_000, style == "call"), newBatch(b, 100, style == "call"))
			b.ReportMetric(float64(spent[0])/float64(b.N*count), "ns/among-100000")
			b.ReportMetric(float64(spent[1])/float64(b.N*count), "ns/among-100")
			b.ReportMetric(spent[0].Seconds()/spent[1].Seconds(), "x-time")
		})
	}
}
