package config

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Drivers are the backends of one node.
type Drivers struct {
	TCP  *tcp.Driver
	RDMA *rdma.Driver
}

// For returns the driver of a network, or nil if there is none.
func (d Drivers) For(net wire.Net) lnd.Driver {
	switch {
	case net.Type() == wire.TCP && d.TCP != nil:
		return d.TCP
	case net.Type() == wire.O2IB && d.RDMA != nil:
		return d.RDMA
	}
	return nil
}

// NodeConfig returns the configuration of a node with these settings, and the
// drivers that its interfaces share. The caller may change either, and set
// Listen, before it calls transport.New.
//
// It leaves out what a kernel would: routes that do not suit the interfaces, and
// the node itself among the peers. An NI without a NID is an error that wraps
// lnd.ErrNoInterface.
func (s *Settings) NodeConfig() (transport.Config, Drivers, error) {
	c, drivers := s.globalConfig(), s.drivers()
	own := map[wire.NID]bool{}
	for _, ni := range s.NIs {
		driver := drivers.For(ni.Net)
		if driver == nil {
			continue
		} else if !ni.NID.IsValid() {
			return transport.Config{}, Drivers{}, fmt.Errorf("%w: %s(%s) needs an interface of that name that is up and has an address; \"lnet devices\" lists them", lnd.ErrNoInterface, ni.Net, ni.Interface)
		}
		own[ni.NID] = true
		c.Interfaces = append(c.Interfaces, transport.Interface{
			NID: ni.NID, Driver: driver, Credits: s.tunable(ni, "credits"), PeerCredits: s.tunable(ni, "peer_credits"),
		})
		c.RouterBuffers.PerPeer = max(c.RouterBuffers.PerPeer, min(s.tunable(ni, "peer_buffer_credits"), mostCount))
	}
	if len(s.NIs) > 0 && len(c.Interfaces) == 0 {
		return transport.Config{}, Drivers{}, fmt.Errorf("network %s: %w; only tcp and o2ib networks are supported", s.NIs[0].Net, errors.ErrUnsupported)
	}
	c.Routes = slices.DeleteFunc(slices.Clone(s.Routes), func(r transport.Route) bool { return s.whyUnusable(r) != "" })
	c.Peers = slices.DeleteFunc(slices.Clone(s.Peers), func(p transport.StaticPeer) bool {
		return slices.ContainsFunc(p.NIDs, func(nid wire.NID) bool { return own[nid] })
	})
	c.Policies = slices.Clone(s.Policies)
	n := nodeConfig{c, drivers}
	err := n.applyOwn(s.Own)
	return n.Config, drivers, err
}

// The most that a node takes for a count or a time; a kernel takes more.
const (
	mostCount   = 1 << 21
	mostSeconds = 365 * 24 * 60 * 60
)

func seconds(n int) time.Duration { return time.Duration(min(n, mostSeconds)) * time.Second }

func (s *Settings) globalConfig() transport.Config {
	c := transport.Config{
		DisableDiscovery:    isZero(s.Global, "discovery"),
		DropAsymmetric:      s.Global["drop_asym_route"] == 1,
		Forward:             s.Global["routing"] == 1,
		RetryCount:          s.Global["retry_count"],
		HealthSensitivity:   s.Global["health_sensitivity"],
		RecoveryLimit:       seconds(s.Global["recovery_limit"]),
		NUMARange:           min(s.Global["numa_range"], mostCount),
		TransactionTimeout:  seconds(s.Global["transaction_timeout"]),
		LNDTimeout:          seconds(max(s.option("ksocklnd.sock_timeout"), s.option("ko2iblnd.timeout"))),
		RouterCheckInterval: s.routerCheckInterval(),
		RouterPingTimeout:   seconds(s.option("lnet.router_ping_timeout")),
		IgnoreRouterFarSide: s.Options["lnet.avoid_asym_router_failure"] == "0",
		RouterBuffers: transport.RouterBuffers{
			Tiny: min(s.Buffers["tiny"], mostCount), Small: min(s.Buffers["small"], mostCount), Large: min(s.Buffers["large"], mostCount),
		},
	}
	healthOff := isZero(s.Global, "health_sensitivity")
	if healthOff {
		c.HealthSensitivity = transport.Off
	}
	// A kernel without health does not resend.
	if c.RetryCount == 0 && (healthOff || isZero(s.Global, "retry_count")) {
		c.RetryCount = transport.Off
	}
	c.LNDTimeout = cmp.Or(c.LNDTimeout, lndTimeoutFor(s.Global["transaction_timeout"], c.RetryCount))
	return c
}

// lndTimeoutFor fits every attempt into the transaction, as a kernel does. It returns 0
// for a node's defaults, so that an export has an LND timeout only if someone chose it.
func lndTimeoutFor(transaction, retries int) time.Duration {
	const defaultTransaction, defaultRetries = 180, 2
	transaction, retries = cmp.Or(transaction, defaultTransaction), max(0, cmp.Or(retries, defaultRetries))
	if transaction == defaultTransaction && retries == defaultRetries {
		return 0
	}
	return seconds(max(1, (transaction-1)/(retries+1)))
}

// routerCheckInterval takes the longest that any release would, so that a router
// of ours does not take a quiet network for dead. Up to 2.12 there are two options.
func (s *Settings) routerCheckInterval() time.Duration {
	const alive, live, dead, standard = "lnet.alive_router_check_interval", "lnet.live_router_check_interval", "lnet.dead_router_check_interval", 60
	has := func(id string) bool { return s.Options[id] != "" }
	longest := max(s.option(alive), s.option(live), s.option(dead))
	switch {
	case !has(alive) && has(live) != has(dead):
		return seconds(max(longest, standard))
	case has(alive) && s.option(alive) == 0, has(live) && longest == 0:
		return transport.Off
	}
	return seconds(longest)
}

func isZero(values map[string]int, name string) bool {
	v, written := values[name]
	return written && v == 0
}

func (s *Settings) drivers() Drivers {
	d := Drivers{
		TCP: &tcp.Driver{
			Port: s.option("lnet.accept_port"), BulkPort: s.option("lnet.accept_port_bulk"),
			Checksum:     s.option("ksocklnd.enable_csum") == 1,
			ConnsPerPeer: s.highest(wire.TCP, "conns_per_peer"), TOS: s.highest(wire.TCP, "tos"),
			Accept: map[string]tcp.AcceptPolicy{"secure": tcp.AcceptSecure, "all": tcp.AcceptAll}[s.Options["lnet.accept"]],
		},
		RDMA: &rdma.Driver{
			Port: s.option("ko2iblnd.service"), RequirePrivilegedPort: s.option("ko2iblnd.require_privileged_port") == 1,
			ConnsPerPeer: min(s.highest(wire.O2IB, "conns_per_peer"), 64), TOS: s.highest(wire.O2IB, "tos"),
			Keepalive: seconds(s.option("ko2iblnd.keepalive")),
		},
	}
	if s.ofKernel { // a kernel's bulk port does not follow its other one
		d.TCP.BulkPort = cmp.Or(d.TCP.BulkPort, tcp.DefaultPort)
	}
	if credits := s.highest(wire.O2IB, "peer_credits"); credits > 0 {
		d.RDMA.QueueDepth = queueDepth(credits)
	}
	if s.Options["ko2iblnd.keepalive"] == "0" {
		d.RDMA.Keepalive = -1
	}
	return d
}

// option returns a numeric module option, or 0 for the default.
func (s *Settings) option(id string) int {
	v, _ := strconv.Atoi(s.Options[id])
	return max(v, 0)
}

// tunable returns what ni says, or else another NI of its network, or else its
// module; 0 stands for the default.
func (s *Settings) tunable(ni NI, name string) int {
	for _, from := range append([]NI{ni}, s.NIs...) {
		if v, ok := from.Tunables[name]; ok && from.Net == ni.Net {
			return max(v, 0)
		}
	}
	return s.option(lndModules[ni.Net.Type()] + "." + name)
}

// highest is for the tunables that one driver holds for all its interfaces.
func (s *Settings) highest(t wire.NetType, name string) int {
	v := s.option(lndModules[t] + "." + name)
	for _, ni := range s.NIs {
		if ni.Net.Type() == t {
			v = max(v, ni.Tunables[name])
		}
	}
	return v
}
