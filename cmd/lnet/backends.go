package main

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

// backends are the drivers of one node.
type backends struct {
	TCP  *tcp.Driver
	RDMA *rdma.Driver
}

func (b backends) driverFor(net wire.Net) (lnd.Driver, error) {
	switch net.Type() {
	case wire.TCP:
		return b.TCP, nil
	case wire.O2IB:
		return b.RDMA, nil
	}
	return nil, withStatus(exitHost, fmt.Errorf("the network %s is neither tcp nor o2ib", net))
}

// load takes in --config and --networks, and the flags of the backends.
func (p *nodePlan) load(*cobra.Command) error {
	f := p.flags
	p.backends = backends{new(tcp.Driver), new(rdma.Driver)}
	if f.configFile != "" {
		return errors.ErrUnsupported
	}
	if f.networks != "" {
		host, err := config.LocalHost()
		if err != nil {
			return withStatus(exitHost, err)
		}
		s, err := config.ParseNetworks(f.networks, host)
		if err != nil {
			return withStatus(exitUsage, err)
		}
		for _, ni := range s.NIs {
			if !ni.NID.IsValid() {
				return fmt.Errorf("%w: %s", lnd.ErrNoInterface, ni.Interface)
			}
			if err := p.addNIDs(ni.NID); err != nil {
				return err
			}
		}
	}
	t, r := p.TCP, p.RDMA
	t.Port, r.Port = cmp.Or(f.port, t.Port), cmp.Or(f.port, r.Port)
	t.ConnsPerPeer, r.ConnsPerPeer = cmp.Or(f.connsPerPeer, t.ConnsPerPeer), cmp.Or(f.connsPerPeer, r.ConnsPerPeer)
	t.Accept = cmp.Or(f.accept, t.Accept)
	t.BusyPoll, r.BusyPoll = f.busyPoll, f.busyPoll
	t.AllowNAT, r.AllowNAT = f.allowNAT, f.allowNAT
	return nil
}
