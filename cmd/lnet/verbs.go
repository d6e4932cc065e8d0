package main

// The commands here have lnetctl's names and flags.

import (
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/xfer"
	"github.com/lnetgo/lnetgo/wire"
)

func newControlCommands() []*cobra.Command {
	return []*cobra.Command{
		newNetCommand(), newPeerCommand(), newRouteCommand(), newUDSPCommand(), newFaultCommand(), newStatsCommand(), newExportCommand(),
		newImportCommand(), newSetCommand(), newDiscoverCommand(),
		newGroup("global", "Show a running node's global settings", newVerb("global show", "show", "Show the global settings")),
		newGroup("routing", "Show whether a running node routes", newVerb("routing show", "show", "Show the routing state and buffers")),
	}
}

func newNetCommand() *cobra.Command {
	withNames := func(v *verb) *verb {
		asIs := func(text string) (string, error) { return strings.TrimSpace(text), nil }
		return v.net("the network, such as tcp1").
			flag(listFlag(&v.Interfaces, "NAMES", asIs), "if", "i", "its interfaces, such as eth0,eth1").
			nid("nid", "N", "the NI's NID, instead of --net and --if")
	}
	add := withNames(newVerb("net add", "add", "Bring up local NIs"))
	add.cmd.Flags().StringVarP(&add.IP2Nets, "ip2net", "p", "", "the NIs that ip2nets `RULES` give this host")
	add.flag(countFlag(&add.Credits, 1, maxCredits), "credits", "r", "sends in flight on the NI").
		flag(countFlag(&add.PeerCredits, 1, maxCredits), "peer-credits", "c", "sends in flight to each peer NI").
		ignore("peer-timeout", "t").ignore("peer-buffer-credits", "b").ignore("cpt", "s").ignore("conns-per-peer", "m").ignore("tos", "S").ignore("traffic-class", "T").
		tolerate("skip-mr-route-setup", "k")
	set := newVerb("net set", "set", "Set the health or the connections of local NIs").nid("nid", "n", "the NI").health()
	set.flag(countFlag(&set.ConnsPerPeer, 1, 127), "conns-per-peer", "m", "bulk connections to each tcp peer that is dialled afterwards")
	set.flag(parsedFlag(&set.Net, "NET", wire.ParseNet), "net", "i", "every NI on this network")
	return newGroup("net", "Show and change a running node's local NIs",
		newVerb("net show", "show", "Show the local NIs").net("only this network").verbose(),
		add,
		withNames(newVerb("net del", "del", "Take down local NIs")),
		set.toggle(&set.All, "all", "a", "every NI"),
	)
}

func newPeerCommand() *cobra.Command {
	add := newVerb("peer add", "add", "Configure a peer, or give it more NIDs").
		nid("prim_nid", "k", "its primary NID").nids("nid", "n", "its other NIDs; ranges work").tolerate("lock_prim", "l")
	set := newVerb("peer set", "set", "Set a peer NI's health or preferred local NI").nid("nid", "n", "the peer NI").health()
	return newGroup("peer", "Show and change a running node's peers",
		newVerb("peer show", "show", "Show the peers").nid("nid", "n", "only the peer that has this NID").verbose(),
		newVerb("peer list", "list", "List the peers' primary NIDs"),
		add.toggle(&add.NonMultiRail, "non_mr", "m", "it is not Multi-Rail"),
		newVerb("peer del", "del", "Forget a peer, or some of its NIDs").
			nid("prim_nid", "k", "its primary NID").nids("nid", "n", "the NIDs to remove, instead of the whole peer").tolerate("force", "f"),
		set.toggle(&set.All, "all", "a", "every peer NI").
			toggle(&set.ClearPreferred, "clear-preferred", "", "let the next message choose a healthy local NI").
			flag(parsedFlag(&set.Preferred, "NID", wire.ParseNID), "preferred", "", "the local NID from which to send"),
	)
}

func newRouteCommand() *cobra.Command {
	withEnds := func(v *verb) *verb {
		return v.net("the remote network").nids("gateway", "g", "the gateway's NID; ranges work")
	}
	withRanks := func(v *verb) *verb {
		return withEnds(v).number(&v.Hops, -1, 255, "hop", "c", "the number of routers on the way").
			number(&v.Hops, -1, 255, "hop-count", "", "").hide("hop-count").priority("its rank; 0 is best")
	}
	explain := newVerb("route explain", "explain NID", "Show which path a message to NID would take, and why")
	explain.cmd.Args = operands(1, 1, "a NID, such as 192.0.2.1@tcp")
	explain.operand(explain.setNID)
	return newGroup("route", "Show and change a running node's routes",
		withRanks(newVerb("route show", "show", "Show the routes")).verbose(),
		withRanks(newVerb("route add", "add", "Add routes")).ignore("health_sensitivity", ""),
		withEnds(newVerb("route del", "del", "Delete routes")),
		explain,
	)
}

func newUDSPCommand() *cobra.Command {
	add := newVerb("udsp add", "add", "Add a selection policy")
	add.cmd.Example = `  lnet udsp add --src o2ib --priority 0
  lnet udsp add --src 192.0.2.1@tcp --dst '192.0.2.[10-19]@tcp'
  lnet udsp add --dst '*@o2ib1' --rte 192.0.2.254@tcp`
	del := newVerb("udsp del", "del", "Delete selection policies").index("the policy's position in the list")
	return newGroup("udsp", "Show and change a running node's selection policies",
		newVerb("udsp show", "show", "Show the selection policies").index("only the policy at this position"),
		add.pattern(&add.Src, "src", "s", "local networks or NIDs").pattern(&add.Dst, "dst", "d", "peer networks or NIDs").
			pattern(&add.Router, "rte", "r", "the gateways to prefer for --dst").
			priority("the rank of --src or --dst alone; 0 is best").index("its position in the list (default last)"),
		del.toggle(&del.All, "all", "a", "every policy"),
	)
}

func newStatsCommand() *cobra.Command {
	return newGroup("stats", "Show or zero a running node's counters",
		newVerb("stats show", "show", "Show the counters"),
		newVerb("stats reset", "reset", "Zero the counters of the node, its NIs and its peers"),
	)
}

func newExportCommand() *cobra.Command {
	v := newVerb("export", "export [FILE]", "Write a running node's settings, for --config or 'lnetctl import'").tolerate("backup", "b")
	v.cmd.Args = operands(0, 1, "")
	v.operand(func(path string) error {
		if !isStandardOutput(path) {
			v.output = path
		}
		return nil
	})
	return v.cmd
}

// replaceFile leaves the old file as it was unless all of data is written.
func replaceFile(path string, data []byte, warn func(string)) error {
	file, err := xfer.Create(path, warn)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.Write(data); err != nil {
		return err
	}
	return file.Commit()
}
