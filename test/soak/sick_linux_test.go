package soak

import (
	"bufio"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

// A sickRole is a process that misbehaves towards the router in one way until it
// is killed. It speaks socklnd by hand, because our node would not do these things.
type sickRole struct {
	Behaviour                    string
	Self, Router, Healthy, Other wire.NID
	Crowd                        int
}

// The sick host has every address of the first network, and nobody has the second.
const crowdNet, deadNet = "10.1.0.0/16", "10.2.0.0/16"

func numberedNID(net, i int) wire.NID {
	return wire.MustParseNID(fmt.Sprintf("10.%d.%d.%d@tcp", net, i/250, i%250+1))
}

// Each behaviour returns once it is in force and has had what it is owed.
var behaviours = map[string]func(sickRole){
	"flood": func(r sickRole) {
		for pid := range wire.PID(4) {
			c := r.dial(r.Self, wire.UserFlag|(pid+1), sockwire.ConnControl)
			go func() {
				for c.send(c.put(r.Other, sinkPortal, wire.MTU), wire.MTU) {
					time.Sleep(5 * time.Millisecond)
				}
			}()
		}
		time.Sleep(500 * time.Millisecond)
	},
	"talk to both": func(r sickRole) {
		const count = 200
		control, bulk := r.dial(r.Self, wire.LustrePID, sockwire.ConnControl), r.dial(r.Self, wire.LustrePID, sockwire.ConnBulkOut)
		go control.listen()
		go func() {
			for i := range count {
				acked := bulk.put(r.Healthy, sinkPortal, 64<<10)
				acked.Handle = wire.Handle{Interface: 1, Object: uint64(i)}
				bulk.send(bulk.put(r.Other, sinkPortal, wire.MTU), wire.MTU)
				bulk.send(acked, 64<<10)
			}
		}()
		control.await(count, "ACKs of the healthy server")
	},
	"headers only": func(r sickRole) { r.halfSend() },
	"trickle": func(r sickRole) {
		conns := r.halfSend()
		go func() {
			for range time.Tick(200 * time.Millisecond) {
				for _, c := range conns {
					_, _ = c.Write([]byte{0}) // The router may have closed it.
				}
			}
		}()
	},
	"never match": func(r sickRole) {
		const benchPortal = 62
		c := r.dial(r.Self, wire.LustrePID, sockwire.ConnControl)
		for range 3 {
			h := c.put(r.Healthy, benchPortal, 2000)
			h.MatchBits = 9
			c.send(h, 2000)
		}
	},
	"invent sources": func(r sickRole) {
		c := r.dial(r.Self, wire.LustrePID, sockwire.ConnControl)
		c.sendMany(1<<17, func(i int) wire.Header {
			h := c.put(r.Router, sinkPortal, 0)
			h.Src = wire.NIDFromAddr(wire.MakeNet(wire.TCP, 9), netip.AddrFrom4([4]byte{10, byte(64 + i>>16), byte(i >> 8), byte(i)}))
			return h
		})
	},
	"read no replies": func(r sickRole) {
		for pid := range wire.PID(5) {
			c := r.dial(r.Self, wire.UserFlag|(pid+1), sockwire.ConnControl)
			c.sendMany(20_000, func(i int) wire.Header {
				h := c.put(r.Router, getPortal, 0)
				h.Type, h.Length, h.Handle = wire.Get, wire.MTU, wire.Handle{Interface: 1, Object: uint64(i)}
				return h
			})
		}
	},
	"crowd": func(r sickRole) {
		for i := range r.Crowd {
			r.dial(numberedNID(1, i), wire.LustrePID, sockwire.ConnControl).push(nil)
		}
	},
	"announce dead NIDs": func(r sickRole) {
		const peers, each = 50, 198
		var conns []*rawConn
		for i := range peers {
			var dead []wire.PingNI
			for k := range each {
				dead = append(dead, wire.PingNI{NID: numberedNID(2, i*each+k), Status: wire.StatusDown})
			}
			conns = append(conns, r.dial(numberedNID(1, 10_000+i), wire.LustrePID, sockwire.ConnControl))
			conns[i].push(dead)
		}
		time.Sleep(300 * time.Millisecond)
		for _, c := range conns {
			check(c.Close())
		}
	},
	"fill the work queue": func(r sickRole) {
		const count = 100
		c := r.dial(r.Self, wire.LustrePID, sockwire.ConnControl)
		go c.listen()
		c.push(nil) // As a real client does, so that no reply waits for discovery.
		for range count {
			c.send(c.put(r.Router, workPortal, 8), 8)
		}
		c.await(count, "replies of the worker")
	},
}

func (r sickRole) live() {
	behaviours[r.Behaviour](r)
	fmt.Println("sick")
	time.Sleep(time.Hour)
}

// halfSend begins a routed PUT on each of many connections, from four PIDs.
func (r sickRole) halfSend() (conns []*rawConn) {
	for i := range wire.PID(128) {
		c := r.dial(r.Self, wire.UserFlag|(1+i%4), sockwire.ConnBulkOut)
		c.send(c.put(r.Healthy, sinkPortal, 8192), 0)
		conns = append(conns, c)
	}
	return conns
}

// A rawConn is one connection to the router.
type rawConn struct {
	net.Conn
	self    wire.ProcessID
	router  wire.NID
	answers atomic.Int64 // ACKs, and PUTs other than pushes
	writing sync.Mutex
}

var (
	rawFormat   = sockwire.Format{Version: sockwire.V3}
	incarnation = uint64(time.Now().UnixNano())
	// rawConns keeps the collector from closing them.
	rawConns []*rawConn
)

// dial tries twice. Once our address has its share of the peer table, the router answers a
// message from a new PID by closing all of that PID's connections, the newest included.
func (r sickRole) dial(nid wire.NID, pid wire.PID, kind sockwire.ConnType) *rawConn {
	c, err := r.tryDial(nid, pid, kind)
	if err != nil {
		c, err = r.tryDial(nid, pid, kind)
	}
	check(err)
	return c
}

func (r sickRole) tryDial(nid wire.NID, pid wire.PID, kind sockwire.ConnType) (c *rawConn, err error) {
	c = &rawConn{self: wire.ProcessID{NID: nid, PID: pid}, router: r.Router}
	for range 1000 { // A port may be in use, or in TIME_WAIT.
		d := net.Dialer{LocalAddr: &net.TCPAddr{IP: nid.Addr().AsSlice(), Port: 100 + rand.N(880)}}
		if c.Conn, err = d.Dial("tcp", netip.AddrPortFrom(r.Router.Addr(), tcp.DefaultPort).String()); err == nil {
			break
		}
	}
	check(err)
	check(c.Conn.(*net.TCPConn).SetLinger(0)) // Being killed must leave no port in TIME_WAIT.
	request := sockwire.NewRequest(r.Router)
	hello := sockwire.Hello{Version: sockwire.V3, Type: kind, Src: nid, SrcPID: pid, SrcIncarnation: incarnation, Dst: r.Router}
	b, err := request.AppendBinary(nil)
	check(err)
	b, err = hello.AppendBinary(b)
	check(err)
	_, err = c.Write(b)
	check(err)
	_, err = sockwire.ReadHello(c)
	rawConns = append(rawConns, c)
	return c, err
}

func (c *rawConn) put(to wire.NID, portal uint32, length int) wire.Header {
	return wire.Header{
		Type: wire.Put, Src: c.self.NID, SrcPID: c.self.PID, Dst: to, DstPID: wire.LustrePID,
		Portal: portal, Handle: wire.NoHandle(), PayloadLength: uint32(length),
	}
}

// send writes a header and that many bytes. It reports false if the router has
// closed the connection, as it may.
func (c *rawConn) send(h wire.Header, bytes int) bool { return c.sendData(h, pattern()[:bytes]) }

func (c *rawConn) sendData(h wire.Header, data []byte) bool {
	b := make([]byte, sockwire.MaxHeaderSize)
	n, err := rawFormat.EncodeMessage(b, &h)
	check(err)
	c.writing.Lock()
	defer c.writing.Unlock()
	_, err = (&net.Buffers{b[:n], data}).WriteTo(c.Conn)
	return err == nil
}

// sendMany writes headers at once, for as long as the router takes them.
func (c *rawConn) sendMany(count int, header func(i int) wire.Header) {
	size := rawFormat.HeaderSize()
	b := make([]byte, count*size)
	for i := range count {
		h := header(i)
		_, err := rawFormat.EncodeMessage(b[i*size:], &h)
		check(err)
	}
	for len(b) > 0 {
		check(c.SetWriteDeadline(time.Now().Add(time.Second)))
		n, _ := c.Write(b) // The router may stop reading, or close the connection.
		if b = b[n:]; n == 0 {
			return
		}
	}
}

func (c *rawConn) describe(features wire.Features, others []wire.PingNI) []byte {
	info := wire.PingInfo{
		Features: wire.FeatureNIStatus | features, PID: c.self.PID,
		NIs: append([]wire.PingNI{{NID: c.self.NID, Status: wire.StatusUp}}, others...),
	}
	b, err := info.AppendBinary(nil)
	check(err)
	return b
}

// push announces a Multi-Rail peer.
func (c *rawConn) push(others []wire.PingNI) {
	info := c.describe(wire.FeatureMultiRail|wire.FeatureDiscovery, others)
	h := c.put(c.router, wire.PingPortal, len(info))
	h.MatchBits = wire.PingMatchBits
	c.sendData(h, info)
}

// listen answers pings and counts answers, until the connection closes.
func (c *rawConn) listen() {
	in := bufio.NewReader(c)
	for want := sockwire.NoopSize; ; {
		b, err := in.Peek(want)
		if err != nil {
			return
		}
		var f sockwire.Frame
		size, err := rawFormat.Decode(b, &f)
		if err == io.ErrUnexpectedEOF {
			want = rawFormat.HeaderSize()
			continue
		}
		check(err)
		want = sockwire.NoopSize
		_, _ = in.Discard(size + int(f.Header.PayloadLength)) // The next Peek fails too.
		switch h := f.Header; {
		case f.Type == sockwire.FrameNoop:
		case h.Type == wire.Get:
			info := c.describe(wire.FeatureRoutingDisabled, nil)
			reply := c.put(h.Src, 0, len(info))
			reply.Type, reply.Handle = wire.Reply, h.Handle
			c.sendData(reply, info)
		case h.Type == wire.Put && !h.Handle.IsNone():
			ack := c.put(h.Src, 0, 0)
			ack.Type, ack.Handle, ack.MatchBits, ack.Length = wire.Ack, h.Handle, h.MatchBits, h.PayloadLength
			c.send(ack, 0)
		case h.Type == wire.Ack || h.Portal != wire.PingPortal:
			c.answers.Add(1)
		}
	}
}

func (c *rawConn) await(count int64, what string) {
	await(func() error {
		if got := c.answers.Load(); got < count {
			return fmt.Errorf("%d of %d %s have come", got, count, what)
		}
		return nil
	})
}
