// Package clientnode opens the node of the example clients, from their flags.
package clientnode

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"net"
	"net/netip"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Options say how to reach a server.
type Options struct {
	from, gateway wire.NID
	port          int
}

// AddFlags adds --from, --gateway and --port.
func (o *Options) AddFlags(flags *flag.FlagSet) {
	flags.TextVar(&o.from, "from", wire.NID{}, "our own `NID` (default: the address that leads to the server)")
	flags.TextVar(&o.gateway, "gateway", wire.NID{}, "the `NID` of a router to go through")
	flags.IntVar(&o.port, "port", 0, "the LNet port (default 988 for tcp, 987 for o2ib)")
}

// Open starts a node that can reach server. It does not listen, and so has a PID
// of its own, which leaves a kernel's connections from this host alone.
func (o *Options) Open(ctx context.Context, server wire.NID) (*transport.Node, error) {
	var config transport.Config
	if o.gateway.IsValid() {
		config.Routes = []transport.Route{{Net: server.Net(), Gateway: o.gateway}}
	}
	hop, from := cmp.Or(o.gateway, server), o.from
	var driver lnd.Driver
	switch hop.Net().Type() {
	case wire.TCP:
		driver = &tcp.Driver{Port: o.port}
	case wire.O2IB:
		driver = &rdma.Driver{Port: o.port}
	default:
		return nil, fmt.Errorf("%v is on neither tcp nor o2ib: name a router with --gateway", hop)
	}
	if !from.IsValid() {
		// A UDP socket learns its source address without sending anything.
		probe, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(hop.Addr(), tcp.DefaultPort)))
		if err != nil {
			return nil, fmt.Errorf("no address of this host leads to %v: %w", hop, err)
		}
		from = wire.NIDFromAddr(hop.Net(), probe.LocalAddr().(*net.UDPAddr).AddrPort().Addr())
		probe.Close()
	}
	config.Interfaces = []transport.Interface{{NID: from, Driver: driver}}
	return transport.New(ctx, config)
}
