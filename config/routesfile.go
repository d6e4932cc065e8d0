package config

import (
	"regexp"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Lustre's /etc/lnet_routes.conf has a route on each line. It only looks like YAML:
// its ranges are not quoted, and its commas are optional.
var (
	routeLine = regexp.MustCompile(`^\s*(\w+)\s*:\s*\{(.*)\}\s*$`)
	routeKey  = regexp.MustCompile(`(?:^|[\s,]+)([A-Za-z]\w{2,})\s*:\s+|(?:^|[\s,]+)(?i:(gateway|hop|priority))\s*:`)
)

func isRoutesFile(lines []string) bool {
	name, rest, _ := strings.Cut(firstLine(lines), ":")
	_, err := wire.ParseNet(name)
	return err == nil && strings.HasPrefix(strings.TrimSpace(rest), "{")
}

func (b *builder) readRoutesFile(start int, lines []string) {
	for i, text := range lines {
		if text, _, _ = strings.Cut(text, "#"); !isBlankOrComment(text) && !b.failed() {
			b.readRouteLine(start+i+1, text)
		}
	}
}

func (b *builder) readRouteLine(line int, text string) {
	const example = `write one as in "o2ib1: { gateway: 192.0.2.1@tcp, hop: 1, priority: 0 }"`
	m := routeLine.FindStringSubmatch(text)
	if m == nil {
		b.failf(line, "this is not a line of lnet_routes.conf; %s", example)
		return
	}
	route, body := transport.Route{Net: b.net(line, m[1])}, strings.Trim(m[2], " \t,")
	keys, values := routeKey.FindAllStringSubmatch(body, -1), routeKey.Split(body, -1)
	if len(keys) == 0 || len(values) != len(keys)+1 || values[0] != "" {
		b.failf(line, "this route has no gateway; %s", example)
		return
	}
	var gateways []wire.NID
	seen := map[string]bool{}
	for i, k := range keys {
		name, value := strings.ToLower(k[1]+k[2]), strings.Trim(values[i+1], ` "'`)
		switch {
		case seen[name]:
			b.failf(line, "%s stands twice in this route; give each route a line", name)
		case name == "gateway":
			gateways = b.nids(line, value)
		case name == "hop":
			route.Hops = b.hops(line, value)
		case name == "priority":
			route.Priority = uint32(b.value(line, priorityKey, value))
		default:
			b.failf(line, "a route has no %s; %s", escape.Quote(name), example)
		}
		seen[name] = true
	}
	if !seen["gateway"] {
		b.failf(line, "this route has no gateway; %s", example)
	}
	for _, route.Gateway = range gateways {
		b.addRoute(line, route)
	}
}
