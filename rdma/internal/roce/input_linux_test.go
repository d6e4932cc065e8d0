package roce_test

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/net/ipv4"

	"github.com/lnetgo/lnetgo/internal/rocewire"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/rdma/internal/selfcheck"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	suite "github.com/lnetgo/lnetgo/rdma/internal/verbssuite"
)

// A scriptedPeer plays the client's side packet by packet, on a plain socket.
type scriptedPeer struct {
	suite.Rig
	socket *net.UDPConn
	server *selfcheck.End
	qp     uint32 // the server's
	psn    uint32 // that the server expects
}

func listenUDP(r suite.Rig, addr netip.Addr) *net.UDPConn {
	socket, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, rocewire.Port)))
	r.OK(err)
	r.Cleanup(func() { _ = socket.Close() })
	deadline, _ := r.Ctx.Deadline()
	r.OK(socket.SetDeadline(deadline))
	return socket
}

// newScriptedPeer goes as far as the REP, and sends no RTU.
func newScriptedPeer(r suite.Rig) (*scriptedPeer, <-chan error) {
	p := &scriptedPeer{Rig: r, socket: listenUDP(r, suite.ClientAddr), server: r.End(r.Server, suite.ServerAddr)}
	l := r.Listen()
	var mad [rocewire.MADSize]byte
	(&rocewire.CM{Kind: rocewire.REQ, LocalID: 1, QPN: 17, Request: rocewire.Request{
		Service: rocewire.TCPService | uint64(l.Addr().Port()), MTU: 1024, Class: 0x68,
		SrcGID: suite.ClientAddr, DstGID: suite.ServerAddr, Src: netip.AddrPortFrom(suite.ClientAddr, 1023), Dst: suite.ServerAddr,
	}}).Encode(&mad)
	p.send(p.socket, rocewire.Header{Opcode: rocewire.Datagram, PKey: rocewire.DefaultPKey, DestQP: rocewire.CMQP, QKey: rocewire.CMQKey}, mad[:], nil)
	c, _, err := l.Next()
	r.OK(err)
	r.OK(p.server.Adopt(c))
	accepted := make(chan error, 1)
	go func() { accepted <- c.Accept(r.Ctx, selfcheck.Params) }()
	var reply rocewire.CM
	_, payload := p.receive(rocewire.Datagram)
	r.OK(reply.Decode(payload))
	p.qp, p.psn = reply.QPN, reply.PSN
	return p, accepted
}

// send gives the packet an id that the receiver cannot know, as an adapter does.
func (p *scriptedPeer) send(from *net.UDPConn, h rocewire.Header, payload []byte, spoil func([]byte)) {
	packet := h.Encode(make([]byte, rocewire.MaxPacket), payload)
	new(rocewire.ICRC).Seal(&rocewire.Envelope{
		Src: from.LocalAddr().(*net.UDPAddr).AddrPort().Addr().As4(), Dst: suite.ServerAddr.As4(),
		SrcPort: rocewire.Port, ID: 0xbeef, Flags: rocewire.DontFragment,
	}, packet)
	if spoil != nil {
		spoil(packet)
	}
	_, err := from.WriteToUDPAddrPort(packet, netip.AddrPortFrom(suite.ServerAddr, rocewire.Port))
	p.OK(err)
}

func (p *scriptedPeer) receive(op rocewire.Opcode) (h rocewire.Header, payload []byte) {
	for packet := make([]byte, rocewire.MaxPacket); ; {
		n, err := p.socket.Read(packet)
		p.OK(err)
		payload, err = h.Decode(packet[:n], n)
		if p.OK(err); h.Opcode == op {
			return h, payload
		}
	}
}

func (p *scriptedPeer) write(to verbs.Remote, size uint32) rocewire.Header {
	return rocewire.Header{
		Opcode: rocewire.WriteOnly, Migrated: true, AckReq: true, PKey: rocewire.DefaultPKey, DestQP: p.qp, PSN: p.psn,
		Addr: to.Addr, Key: to.Key, Length: size,
	}
}

func (p *scriptedPeer) counted(name string, want uint64) {
	p.Helper()
	testproc.Eventually(p, func() error {
		if got := p.server.Device.(verbs.SoftwareDevice).Counters()[name]; got != want {
			return fmt.Errorf("%s is %d, want %d", name, got, want)
		}
		return nil
	})
}

func TestBadPacketsWriteNothing(t *testing.T) {
	if inside(t) == nil {
		return
	}
	r := newRig(t)
	p, accepted := newScriptedPeer(r)
	data := bytes.Repeat([]byte{0xee}, 64)
	good := p.write(r.Grant(p.server, p.server.Memory[:64]), 64)
	changed := func(change func(*rocewire.Header)) rocewire.Header {
		h := good
		change(&h)
		return h
	}
	p.send(p.socket, good, data, func(packet []byte) { packet[40] ^= 1 })
	p.counted("dropped_icrc_total", 1)
	p.send(listenUDP(r, netip.MustParseAddr("10.0.0.3")), good, data, nil)
	p.counted("dropped_source_total", 1)
	p.send(p.socket, changed(func(h *rocewire.Header) { h.DestQP ^= 2 }), data, nil)
	p.counted("dropped_unknown_qp_total", 1)
	p.send(p.socket, changed(func(h *rocewire.Header) { h.PKey = 0x8001 }), data, nil)
	p.send(p.socket, changed(func(h *rocewire.Header) { h.Version = 1 }), data, nil)
	p.send(p.socket, changed(func(h *rocewire.Header) { h.DestQP = rocewire.CMQP }), data, nil)
	for _, short := range [][]byte{nil, data[:5]} {
		_, err := p.socket.WriteToUDPAddrPort(short, netip.AddrPortFrom(suite.ServerAddr, rocewire.Port))
		r.OK(err)
	}
	p.counted("dropped_malformed_total", 5)
	if len(accepted) > 0 {
		t.Error("a bad packet has confirmed the connection")
	}

	p.send(p.socket, changed(func(h *rocewire.Header) { h.Addr++ }), data, nil)
	if h, _ := p.receive(rocewire.Acknowledge); h.Syndrome != rocewire.SyndromeAccess || h.PSN != p.psn || h.DestQP != 17 {
		t.Errorf("a write past its window got %+v", h)
	}
	p.counted("refused_key_total", 1)
	r.Untouched(p.server)
}

func TestDataConfirmsAndCongestionIsReported(t *testing.T) {
	if inside(t) == nil {
		return
	}
	r := newRig(t)
	p, accepted := newScriptedPeer(r)
	const class, congested = 0x68, 3
	r.OK(ipv4.NewConn(p.socket).SetTOS(class | congested))
	p.send(p.socket, p.write(verbs.Remote{}, 0), nil, nil)
	r.OK(<-accepted)
	if h, _ := p.receive(rocewire.CNP); h.DestQP != 17 {
		t.Errorf("the CNP is %+v", h)
	}
	p.counted("peer_traffic_class", class)
	p.send(p.socket, rocewire.Header{Opcode: rocewire.CNP, PKey: rocewire.DefaultPKey, DestQP: p.qp}, make([]byte, rocewire.CNPSize), nil)
	p.counted("cnps_received_total", 1)
}
