package transport_test

import (
	"slices"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// FuzzHeaders sends a router any run of headers that a backend would hand up. It
// must let go of them all in the end, and still serve its other peers.
func FuzzHeaders(f *testing.F) {
	const lazyPortal = testPortal + 1
	var all []byte
	for _, h := range []wire.Header{
		{Type: wire.Put, Dst: at("9"), Portal: testPortal, PayloadLength: 9},
		{Type: wire.Put, Dst: at("9"), Portal: lazyPortal},
		{Type: wire.Put, Dst: at("9"), MatchBits: wire.PingMatchBits, PayloadLength: 32},
		{Type: wire.Get, Dst: at("9"), MatchBits: wire.PingMatchBits, Length: 99},
		{Type: wire.Get, Dst: at("11@tcp1"), Portal: testPortal, Offset: 7, Length: 5000},
		{Type: wire.Reply, Dst: at("12@tcp1"), PayloadLength: 5000},
		{Type: wire.Ack, Dst: at("9")},
	} {
		h.Src, h.SrcPID, h.DstPID = at("66"), wire.LustrePID, wire.LustrePID
		b := make([]byte, wire.LargeHeaderSize)
		h.EncodeLarge(b)
		f.Add(b)
		all = append(all, b...)
	}
	f.Add(all)
	f.Fuzz(func(t *testing.T, headers []byte) {
		scenario(t, func(c *cluster) {
			brief := func(c *transport.Config) { c.TransactionTimeout, c.LNDTimeout = time.Second, time.Second }
			router, far := c.node("9 9@tcp1", smallRouter, brief), c.node("11@tcp1", brief, routed("tcp", "9@tcp1"))
			c.must(router.SetLazy(lazyPortal, true))
			p := c.puppet("66", infoOf(at("66")))
			for b := range slices.Chunk(headers[:min(len(headers), 16*wire.LargeHeaderSize)], wire.LargeHeaderSize) {
				var h wire.Header
				if h.DecodeLarge(b) == nil {
					p.sendAsIs(router.ID(), h, offered[:h.PayloadLength])
				}
			}
			c.pass(4 * time.Minute) // sixteen lazy timeouts, one after the other
			c.node("1", routed("tcp1", "9")).burst("11@tcp1", 1)
			c.pass(0)
			router.isAtRest()
			far.isAtRest()
		})
	})
}

func (p *puppet) sendAsIs(to wire.ProcessID, h wire.Header, payload []byte) {
	p.mu.Lock()
	p.sent++
	id := p.sent
	p.mu.Unlock()
	p.ni.Send(&lnd.Tx{ID: id, Peer: to, Header: h, Payload: lnd.Bytes(payload)})
}
