package main

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/internal/units"
)

// limit is one name that --limit takes.
type limit struct {
	name, bounds string
	parse        func(string) (func(*plan.Plan), error)
}

var limits = []limit{
	{"connections", "connections in total", countLimit(func(p *plan.Plan, n int) { p.TCP.MaxConns, p.RDMA.MaxConns = n, n })},
	{"connections-per-address", "connections from one address", countLimit(func(p *plan.Plan, n int) { p.TCP.MaxConnsPerAddress, p.RDMA.MaxConnsPerAddress = n, n })},
	{"handshakes", "unfinished handshakes", countLimit(func(p *plan.Plan, n int) { p.TCP.MaxHandshakes, p.RDMA.MaxHandshakes = n, n })},
	{"registered-bytes", "memory registered on one RDMA interface", sizeLimit(func(p *plan.Plan, n int64) { p.RDMA.MaxRegisteredBytes = n })},
	{"peers", "known peers", countLimit(func(p *plan.Plan, n int) { p.Limits.Peers = n })},
	{"peer-nids", "NIDs of a discovered peer", countLimit(func(p *plan.Plan, n int) { p.Limits.PeerNIDs = n })},
	{"peer-expiry", "how long an idle peer is remembered", timeLimit(func(p *plan.Plan, d time.Duration) { p.Limits.PeerExpiry = d })},
	{"operations", "unfinished PUTs and GETs", countLimit(func(p *plan.Plan, n int) { p.Limits.Operations = n })},
	{"operation-bytes", "their bytes", sizeLimit(func(p *plan.Plan, n int64) { p.Limits.OperationBytes = n })},
	{"responses", "ACKs and REPLYs that wait to leave", countLimit(func(p *plan.Plan, n int) { p.Limits.Responses = n })},
	{"lazy-messages", "PUTs that wait on lazy portals", countLimit(func(p *plan.Plan, n int) { p.Limits.LazyMessages = n })},
	{"lazy-bytes", "their bytes", sizeLimit(func(p *plan.Plan, n int64) { p.Limits.LazyBytes = n })},
	{"lazy-timeout", "how long each waits", timeLimit(func(p *plan.Plan, d time.Duration) { p.Limits.LazyTimeout = d })},
	{"tiny-buffers", "a router's messages without payload", countLimit(func(p *plan.Plan, n int) { p.RouterBuffers.Tiny = n })},
	{"small-buffers", "a router's messages of up to 4 KiB", countLimit(func(p *plan.Plan, n int) { p.RouterBuffers.Small = n })},
	{"large-buffers", "a router's messages of up to 1 MiB", countLimit(func(p *plan.Plan, n int) { p.RouterBuffers.Large = n })},
	{"peer-buffers", "those of each size from one sender", countLimit(func(p *plan.Plan, n int) { p.RouterBuffers.PerPeer = n })},
}

func countLimit(set func(*plan.Plan, int)) func(string) (func(*plan.Plan), error) {
	return limitOf(set, func(text string) (int, error) { return parseCount(text, 1, math.MaxInt32) })
}

func sizeLimit(set func(*plan.Plan, int64)) func(string) (func(*plan.Plan), error) {
	return limitOf(set, units.ParseSize)
}

func timeLimit(set func(*plan.Plan, time.Duration)) func(string) (func(*plan.Plan), error) {
	return limitOf(set, parseDuration)
}

func limitOf[T ~int | ~int64](set func(*plan.Plan, T), parse func(string) (T, error)) func(string) (func(*plan.Plan), error) {
	return func(text string) (func(*plan.Plan), error) {
		v, err := parse(text)
		if err == nil && v == 0 {
			err = errors.New("a limit must be above zero")
		}
		return func(p *plan.Plan) { set(p, v) }, err
	}
}

func parseLimit(text string) (func(*plan.Plan), error) {
	name, value, _ := strings.Cut(text, "=")
	for _, l := range limits {
		if l.name == name {
			return l.parse(value)
		}
	}
	return nil, fmt.Errorf("there is no limit %q; 'lnet help limits' lists them", name)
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
