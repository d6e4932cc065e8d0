package config

import (
	"cmp"
	"strconv"
	"time"

	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Export returns the settings of a running node, which uses those drivers. It
// lists only static peers: importing a discovered one would fix its NIDs.
func Export(node *transport.Node, drivers Drivers) *Settings {
	drivers = Drivers{cmp.Or(drivers.TCP, new(tcp.Driver)), cmp.Or(drivers.RDMA, new(rdma.Driver))}
	c := node.Config()
	s := &Settings{Policies: node.Policies(), Global: exportGlobals(&c), Options: exportOptions(drivers)}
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
	return s
}

func exportGlobals(c *transport.Config) map[string]int {
	wholeSeconds := func(d time.Duration) int { return int((d + time.Second - 1) / time.Second) }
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
	conns, tos := drivers.TCP.ConnsPerPeer, drivers.TCP.TOS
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

// exportOptions returns the options that a peer must know of to connect.
func exportOptions(drivers Drivers) map[string]string {
	options := map[string]string{}
	if port := drivers.TCP.Port; port != 0 && port != tcp.DefaultPort {
		options["lnet.accept_port"] = strconv.Itoa(port)
	}
	if port := drivers.RDMA.Port; port != 0 && port != rdma.DefaultPort {
		options["ko2iblnd.service"] = strconv.Itoa(port)
	}
	if accept := drivers.TCP.Accept; accept != tcp.AcceptDefault {
		options["lnet.accept"] = accept.String()
	}
	return options
}
