package config

import (
	"cmp"
	"strconv"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Export returns every setting of a running node, which uses those drivers, except
// Listen, PID and those that are code. It lists only static peers: importing
// a discovered one would fix its NIDs.
func Export(node *transport.Node, drivers Drivers) *Settings {
	drivers = Drivers{cmp.Or(drivers.TCP, new(tcp.Driver)), cmp.Or(drivers.RDMA, new(rdma.Driver))}
	c := node.Config()
	s := &Settings{Policies: node.Policies(), Global: exportGlobals(&c), Options: exportOptions(&c, drivers)}
	for _, status := range node.Interfaces() {
		s.NIs = append(s.NIs, NI{status.NID.Net(), status.Device, status.NID, exportTunables(&status, drivers)})
	}
	for _, status := range node.Routes() {
		s.Routes = append(s.Routes, status.Route)
	}
	for _, status := range node.Peers() {
		if status.Static {
			peer := transport.StaticPeer{NonMultiRail: !status.MultiRail}
			for _, ni := range status.NIs {
				peer.NIDs = append(peer.NIDs, ni.NID)
			}
			s.Peers = append(s.Peers, peer)
		}
	}
	if c.Forward {
		s.Global["routing"] = 1
		s.Buffers = map[string]int{"tiny": c.RouterBuffers.Tiny, "small": c.RouterBuffers.Small, "large": c.RouterBuffers.Large}
	}
	// Whatever Lustre's keys leave out, or round, goes into Own.
	var restarted nodeConfig
	var err error
	if restarted.Config, restarted.Drivers, err = s.NodeConfig(); err != nil { // it has only backends of other kinds
		restarted = nodeConfig{s.globalConfig(), s.drivers()}
	}
	// These spell a default out, which changes nothing.
	restarted.LNDTimeout = cmp.Or(restarted.LNDTimeout, lnd.DefaultTimeout)
	restarted.RouterCheckInterval = cmp.Or(restarted.RouterCheckInterval, time.Minute)
	restarted.RouterPingTimeout = cmp.Or(restarted.RouterPingTimeout, 50*time.Second)
	if drivers.RDMA.ConnsPerPeer == 0 {
		restarted.RDMA.ConnsPerPeer = 0
	}
	if restarted.TCP.ConnsPerPeer == drivers.TCP.CurrentConnsPerPeer() {
		restarted.TCP.ConnsPerPeer = drivers.TCP.ConnsPerPeer
	}
	if drivers.RDMA.Keepalive < 0 {
		restarted.RDMA.Keepalive = drivers.RDMA.Keepalive
	}
	s.Own = restarted.ownDifferences(&nodeConfig{c, drivers})
	return s
}

func wholeSeconds(d time.Duration) int { return int((max(d, 0) + time.Second - 1) / time.Second) }

func exportGlobals(c *transport.Config) map[string]int {
	oneIf := map[bool]int{true: 1}
	return map[string]int{
		"numa_range":          c.NUMARange,
		"discovery":           oneIf[!c.DisableDiscovery],
		"drop_asym_route":     oneIf[c.DropAsymmetric],
		"retry_count":         max(c.RetryCount, 0),
		"health_sensitivity":  max(c.HealthSensitivity, 0),
		"recovery_limit":      wholeSeconds(c.RecoveryLimit),
		"transaction_timeout": max(wholeSeconds(c.TransactionTimeout), c.RetryCount+1), // or a kernel refuses it
	}
}

func exportTunables(status *transport.InterfaceStatus, drivers Drivers) map[string]int {
	tunables := map[string]int{"credits": status.Credits, "peer_credits": status.PeerCredits}
	conns, tos := drivers.TCP.CurrentConnsPerPeer(), drivers.TCP.TOS
	if status.NID.Net().Type() == wire.O2IB {
		// To a kernel this is the queue depth, which its peers must share.
		tunables["peer_credits"] = queueDepth(drivers.RDMA.QueueDepth)
		conns, tos = max(1, drivers.RDMA.ConnsPerPeer), drivers.RDMA.TOS
	}
	// Even 0 is written: the importer of 2.15 would take the next network's.
	if tunables["conns_per_peer"] = conns; tos > 0 {
		tunables["tos"] = tos
	}
	return tunables
}

// exportOptions returns the module options that differ from a kernel's defaults.
func exportOptions(c *transport.Config, d Drivers) map[string]string {
	options := map[string]string{}
	add := func(id string, value, standard int) {
		if value != standard {
			options[id] = strconv.Itoa(value)
		}
	}
	oneIf := map[bool]int{true: 1}
	port := cmp.Or(d.TCP.Port, tcp.DefaultPort)
	add("lnet.accept_port", port, tcp.DefaultPort)
	if bulk := cmp.Or(d.TCP.BulkPort, port); port != tcp.DefaultPort || bulk != port {
		options["lnet.accept_port_bulk"] = strconv.Itoa(bulk)
	}
	if d.TCP.Accept != tcp.AcceptDefault {
		options["lnet.accept"] = d.TCP.Accept.String()
	}
	add("lnet.alive_router_check_interval", wholeSeconds(c.RouterCheckInterval), 60)
	add("lnet.router_ping_timeout", wholeSeconds(c.RouterPingTimeout), 50)
	add("lnet.avoid_asym_router_failure", oneIf[!c.IgnoreRouterFarSide], 1)
	add("ksocklnd.enable_csum", oneIf[d.TCP.Checksum], 0)
	add("ko2iblnd.service", cmp.Or(d.RDMA.Port, rdma.DefaultPort), rdma.DefaultPort)
	add("ko2iblnd.require_privileged_port", oneIf[d.RDMA.RequirePrivilegedPort], 0)
	if d.RDMA.Keepalive != 0 {
		options["ko2iblnd.keepalive"] = strconv.Itoa(wholeSeconds(d.RDMA.Keepalive))
	}
	return options
}
