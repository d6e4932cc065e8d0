package main

import (
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/control"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// role is the identity that a command's node takes.
type role bool

const (
	// oneShot has a PID of its own and no listener, so that it disturbs no other
	// LNet on the host.
	oneShot role = false
	// listener holds PID 12345 and the port.
	listener role = true
)

// pingTimeout is the default bound on a ping.
const pingTimeout = 5 * time.Second

const maxCredits = control.MaxCredits

// nodeFlags are the flags of every command that runs a node.
type nodeFlags struct {
	role role

	nids                 []wire.NID
	networks, configFile string
	routes               []transport.Route

	port                 int
	accept               tcp.AcceptPolicy
	allow                wire.NIDList
	allowNAT             bool
	connsPerPeer         int
	credits, peerCredits int
	repin, busyPoll      bool
	limits               []func(*nodePlan)

	timeout       time.Duration
	verbose, json bool
}

// addNodeFlags gives cmd the shared flags. The usage of --timeout says what it bounds.
func addNodeFlags(cmd *cobra.Command, r role, timeout time.Duration, timeoutUsage string) *nodeFlags {
	f := &nodeFlags{role: r, timeout: timeout}
	cmd.Flags().Var(timeoutFlag(&f.timeout), "timeout", timeoutUsage)
	cmd.Flags().BoolVar(&f.json, "json", false, "print results as JSON")
	cmd.Flags().BoolVarP(&f.verbose, "verbose", "v", false, "log what the node does to standard error")

	var fs pflag.FlagSet
	fs.Var(listFlag(&f.nids, "NID", wire.ParseNID), "nid", "a local NID; repeat it for more rails")
	fs.StringVar(&f.networks, "networks", "", "local NIs as Lustre's `LIST` names them: 'tcp(eth0),o2ib(ib0)'")
	fs.StringVar(&f.configFile, "config", "", "take settings from an lnet.conf or modprobe `FILE`")
	fs.Var(listFlag(&f.routes, "NET=GATEWAY", parseRoute), "route", "reach NET through a router; repeatable")
	fs.Var(countFlag(&f.port, 1, 65535), "port", "the TCP port (988) and rdma_cm service (987), the same on both ends")
	fs.Var(textFlag(&f.accept, "secure|all"), "accept", "which source ports may connect (secure; all on a port above 1023)")
	fs.Var(nidListFlag(&f.allow), "allow", "the only NIDs that may connect, as a Lustre NID list; repeatable")
	fs.BoolVar(&f.allowNAT, "allow-nat", false, "believe a peer whose NID is not the address it connects from")
	fs.Var(countFlag(&f.connsPerPeer, 1, 127), "conns-per-peer", "bulk connections to each peer NI (by link speed)")
	fs.Var(countFlag(&f.credits, 1, maxCredits), "credits", "unfinished sends on each NI (by backend)")
	fs.Var(countFlag(&f.peerCredits, 1, maxCredits), "peer-credits", "unfinished sends to each peer NI (by backend)")
	fs.BoolVar(&f.repin, "repin", false, "move an unhealthy preferred NI in place of failing the send")
	fs.BoolVar(&f.busyPoll, "busy-poll", false, "spend a core for the lowest latency")
	fs.Var(listFlag(&f.limits, "NAME=VALUE", parseLimit), "limit", "set a limit; 'lnet help limits' lists them")
	fs.VisitAll(func(flag *pflag.Flag) {
		flag.Annotations = map[string][]string{nodeFlagMark: nil}
		cmd.Flags().AddFlag(flag)
	})
	_ = cmd.RegisterFlagCompletionFunc("accept", cobra.FixedCompletions([]string{"secure", "all"}, cobra.ShellCompDirectiveNoFileComp))
	_ = cmd.RegisterFlagCompletionFunc("limit", completeLimit)
	return f
}

func parseRoute(text string) (r transport.Route, err error) {
	net, gateway, ok := strings.Cut(text, "=")
	if !ok {
		return r, errors.New("write NET=GATEWAY, such as o2ib=192.0.2.1@tcp")
	}
	if r.Net, err = wire.ParseNet(net); err == nil {
		r.Gateway, err = wire.ParseNID(gateway)
	}
	return r, err
}
