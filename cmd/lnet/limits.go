package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/config"
)

// limit is one name that --limit takes, and what it bounds. Package config applies it.
type limit struct{ name, bounds string }

var limits = []limit{
	{"connections", "connections at one local address"},
	{"connections-per-address", "connections from one address"},
	{"handshakes", "unfinished handshakes"},
	{"registered-bytes", "memory registered on one RDMA interface"},
	{"peers", "known peers"},
	{"peer-nids", "NIDs of a discovered peer"},
	{"peer-expiry", "how long an idle peer is remembered"},
	{"operations", "unfinished PUTs and GETs"},
	{"operation-bytes", "bytes in unfinished PUTs and GETs"},
	{"responses", "unsent ACKs and REPLYs"},
	{"lazy-messages", "PUTs that wait on lazy portals"},
	{"lazy-bytes", "bytes in those PUTs"},
	{"lazy-timeout", "how long such a PUT waits while the portal makes no progress"},
	{"tiny-buffers", "router buffers for messages without payload"},
	{"small-buffers", "router buffers of up to 4 KiB"},
	{"large-buffers", "router buffers of up to 1 MiB"},
	{"peer-buffers", "router buffers of each size that one sender may hold"},
}

func parseLimit(text string) (config.Setting, error) {
	name, value, _ := strings.Cut(text, "=")
	if !slices.ContainsFunc(limits, func(l limit) bool { return l.name == name }) {
		return config.Setting{}, fmt.Errorf("there is no limit %q; 'lnet help limits' lists them", name)
	}
	return config.Setting{Name: name, Value: value}, new(config.Settings).Set(name, value)
}

func completeLimit(*cobra.Command, []string, string) (names []string, _ cobra.ShellCompDirective) {
	for _, l := range limits {
		names = append(names, l.name+"=\t"+l.bounds)
	}
	return names, cobra.ShellCompDirectiveNoSpace | cobra.ShellCompDirectiveNoFileComp
}

func newLimitsTopic() *cobra.Command {
	var text strings.Builder
	text.WriteString("--limit NAME=VALUE bounds what peers can make a node hold:\n\n")
	for _, l := range limits {
		fmt.Fprintf(&text, "  %-24s %s\n", l.name, l.bounds)
	}
	return &cobra.Command{Use: "limits", Short: "The names that --limit takes", Long: text.String()}
}
