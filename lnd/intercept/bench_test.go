package intercept_test

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/intercept"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// compare runs batches of count messages without and with an empty chain, in alternation.
func compare(b *testing.B, count int, newBatch func(wrap func(lnd.Driver) lnd.Driver) func()) {
	batches := []func(){newBatch(func(d lnd.Driver) lnd.Driver { return d }), newBatch(new(intercept.Chain).Wrap)}
	var spent [2]time.Duration
	for b.Loop() {
		for i, batch := range batches {
			start := time.Now()
			batch()
			spent[i] += time.Since(start)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(spent[0])/float64(b.N*count), "bare-ns/msg")
	b.ReportMetric(float64(spent[1])/float64(b.N*count), "wrapped-ns/msg")
	b.ReportMetric(spent[0].Seconds()/spent[1].Seconds(), "ratio")
}

// A mirror is a backend and a handler that do nothing but make the four calls of a message.
type mirror struct {
	lnd.NI
	lnd.Handler
}

type idleHandler struct{ lnd.Handler }

func (idleHandler) Arrived(lnd.Rx)              {}
func (idleHandler) Received(uint64, lnd.Result) {}
func (idleHandler) Sent(*lnd.Tx, lnd.Result)    {}

func (m *mirror) Open(_ context.Context, _ lnd.Config, h lnd.Handler) (lnd.NI, error) {
	m.Handler = h
	return m, nil
}

func (m *mirror) Send(tx *lnd.Tx) {
	m.Sent(tx, lnd.Result{})
	m.Arrived(nil)
	m.Received(1, lnd.Result{})
}

// The difference is what an empty chain adds to a message, at both ends together.
func BenchmarkEmptyChainAlone(b *testing.B) {
	const count = 100_000
	compare(b, count, func(wrap func(lnd.Driver) lnd.Driver) func() {
		ni, err := wrap(new(mirror)).Open(b.Context(), lnd.Config{}, idleHandler{})
		if err != nil {
			b.Fatal(err)
		}
		tx := new(lnd.Tx)
		return func() {
			for range count {
				ni.Send(tx)
			}
		}
	})
}

// Acknowledged PUTs of 64 bytes on loopback, 256 at a time.
func BenchmarkEmptyChainOverTCP(b *testing.B) {
	const depth, count = 256, 10_000
	compare(b, count, func(wrap func(lnd.Driver) lnd.Driver) func() {
		var nodes []*transport.Node
		port := 10000 + rand.N(20000)
		for range 2 {
			ni := transport.Interface{NID: wire.MustParseNID("127.0.0.1@tcp"), Driver: wrap(&tcp.Driver{Port: port})}
			node, err := transport.New(b.Context(), transport.Config{Listen: len(nodes) == 0, Interfaces: []transport.Interface{ni}})
			if err != nil {
				b.Fatal(err)
			}
			b.Cleanup(func() { node.Close() })
			nodes = append(nodes, node)
		}
		server, client := nodes[0], nodes[1]
		if _, err := server.Attach(transport.Buffer{Portal: portal, Options: transport.OpPut | transport.ManageRemote, Data: make([]byte, 64)}); err != nil {
			b.Fatal(err)
		}
		var left atomic.Int64
		var running sync.WaitGroup
		next := func(op *transport.Op) {
			if op.Err != nil || left.Add(-1) < 0 {
				running.Done()
			} else if err := client.StartPut(op); err != nil {
				op.Err = err
				running.Done()
			}
		}
		ops := make([]transport.Op, depth)
		for i := range ops {
			ops[i].Request, ops[i].Done = transport.Request{Target: server.ID(), Portal: portal, Data: make([]byte, 64), Ack: true}, next
		}
		return func() {
			left.Store(count)
			running.Add(depth)
			for i := range ops {
				next(&ops[i])
			}
			running.Wait()
			for i := range ops {
				if ops[i].Err != nil {
					b.Fatal(ops[i].Err)
				}
			}
		}
	})
}
