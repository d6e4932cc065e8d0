package main

// The commands here have lnetctl's names and flags.

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/xfer"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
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

func newFaultCommand() *cobra.Command {
	group := newGroup("fault", "Make a running node drop, fail or delay messages", faultVerbs("")...)
	group.AddCommand(
		newGroup("drop", "The same, for drop rules alone", faultVerbs("drop")...),
		newGroup("delay", "The same, for delay rules alone", faultVerbs("delay")...),
	)
	return group
}

// faultVerbs are for rules of one type or, if it is empty, of the type in a flag.
func faultVerbs(ruleType string) []*verb {
	withEnds := func(v *verb) *verb {
		return v.pattern(&v.Src, "source", "s", "the messages' origin; '*' is any").pattern(&v.Dst, "dest", "d", "their final destination")
	}
	add, del := withEnds(newVerb("fault add", "add", "Add a rule")), withEnds(newVerb("fault del", "del", "Delete rules"))
	add.cmd.Example = `  lnet fault drop add -s '*' -d '*@tcp1' --rate 100
  lnet fault drop add -s '*' -d 192.0.2.7@tcp --rate 1 --health_error remote_timeout
  lnet fault delay add -s '*' -d '*' --interval 10 --latency 500ms
  lnet fault drop add -s 192.0.2.7@tcp -d '*' --opcode OST_WRITE --rate 1 --count 1`
	add.flag(countFlag(&add.Rate, 1, math.MaxInt32), "rate", "r", "hit one message in so many").
		flag(durationFlag(&add.Interval), "interval", "i", "hit one message in each interval").
		flag(listFlag(&add.Portals, "N", parsePortal), "portal", "p", "only PUTs and GETs on these portals").
		flag(listFlag(&add.Types, "TYPE", parseMessageType), "message", "m", "only these of PUT, GET, ACK and REPLY").
		flag(listFlag(&add.MatchBits, "BITS", parseMatchBits), "match_bits", "", "only PUTs, GETs and ACKs with these match bits").
		flag(listFlag(&add.Opcodes, "OPCODE", rpcwire.ParseOpcode), "opcode", "", "only the requests and replies of these Lustre RPCs").
		flag(countFlag(&add.Count, 1, math.MaxInt32), "count", "", "hit only so many messages").
		pattern(&add.Local, "local_nid", "o", "only through this local NI").
		toggle(&add.Random, "random", "n", "hit each message with even odds")
	if ruleType != "drop" {
		add.flag(durationFlag(&add.Latency), "latency", "l", "how long a delay rule holds a message")
	}
	if ruleType != "delay" {
		add.flag(statusFlag(&add.Statuses), "health_error", "e", "fail sends with a status, such as local_timeout or random").
			toggle(&add.All, "drop_all", "x", "hit every message that matches, sent or received")
	}
	verbs := []*verb{
		newVerb("fault show", "show", "Show the rules and their counters"), add,
		del.toggle(&del.All, "all", "a", "every rule"), newVerb("fault reset", "reset", "Zero the rules' counters"),
	}
	for _, v := range verbs {
		if v.RuleType = ruleType; ruleType == "" {
			v.cmd.Flags().StringVarP(&v.RuleType, "rule_type", "t", "", "the `TYPE` of rule: drop or delay")
		}
	}
	return verbs
}

func parsePortal(text string) (uint32, error) {
	portal, err := parseCount(text, 0, wire.MaxPortals-1)
	return uint32(portal), err
}

func parseMatchBits(text string) (uint64, error) {
	digits, base := strings.ToLower(strings.TrimSpace(text)), 10
	if hex, ok := strings.CutPrefix(digits, "0x"); ok {
		digits, base = hex, 16
	}
	bits, err := strconv.ParseUint(digits, base, 64)
	if err != nil {
		return 0, fmt.Errorf("%q is not match bits: write a number of up to 64 bits, such as 17 or 0x11", text)
	}
	return bits, nil
}

func parseMessageType(text string) (wire.MsgType, error) {
	for t := range wire.Reply + 1 {
		if strings.EqualFold(text, t.String()) {
			return t, nil
		}
	}
	return 0, fmt.Errorf("%q is not PUT, GET, ACK or REPLY", text)
}

func statusFlag(statuses *[]lnd.Status) *funcFlag {
	var named [][]lnd.Status
	list := listFlag(&named, "", func(text string) ([]lnd.Status, error) {
		if strings.EqualFold(text, "random") {
			return fault.HealthStatuses(), nil
		}
		status, err := lnd.ParseStatus(text)
		return []lnd.Status{status}, err
	})
	return &funcFlag{kind: "STATUS", set: func(text string) error {
		err := list.Set(text)
		*statuses = slices.Concat(named...)
		return err
	}}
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
