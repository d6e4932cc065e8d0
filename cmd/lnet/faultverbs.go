package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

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
		flag(listFlag(&add.MatchBits, "BITS", parseBits), "match_bits", "", "only PUTs, GETs and ACKs with these match bits").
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
