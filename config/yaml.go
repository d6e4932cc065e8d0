package config

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// stateKeys are the counters and states of a full export. They set nothing.
var stateKeys = map[string]bool{
	"status": true, "state": true, "type": true, "peer state": true, "refcount": true, "seq_no": true,
	"statistics": true, "sent_stats": true, "received_stats": true, "dropped_stats": true, "health stats": true,
	"udsp info": true, "dev cpt": true, "max_ni_tx_credits": true, "available_tx_credits": true, "min_tx_credits": true,
	"tx_q_num_of_buf": true, "available_rtr_credits": true, "min_rtr_credits": true,
	"send_count": true, "recv_count": true, "drop_count": true,
}

func isSection(name string) bool {
	return slices.Contains([]string{"net", "ip2nets", "route", "peer", "udsp", "global", "routing", "buffers", "numa", ownSection, serveSection}, name)
}

func (b *builder) readYAML(start int, lines []string) {
	for _, root := range b.parseYAML(start, lines) {
		document := field{"the file", root.Line, resolveAlias(root)}
		if !document.isEmpty() && document.node.Kind != yaml.MappingNode {
			b.failf(root.Line, `this is neither lnetctl YAML, which starts with a section such as "net:", nor modprobe lines, which start with "options lnet"`)
		}
		for _, section := range b.fields(document) {
			if !b.failed() {
				b.readSection(section)
			}
		}
	}
}

func (b *builder) readSection(section field) {
	switch section.name {
	case "net":
		b.readNets(section)
	case "ip2nets":
		b.readYAMLIP2Nets(section)
	case "route":
		b.readYAMLRoutes(section)
	case "peer":
		b.readPeers(section)
	case "udsp":
		b.readPolicies(section)
	case "global", "numa", "routing", "buffers", "module options":
		for _, f := range b.fields(section) {
			b.readSetting(section.name, f)
		}
	case ownSection, serveSection:
		b.readOwn(section)
	case "statistics", "ping", "discover", "manage":
		b.ignore(section.line, "the section "+escape.Quote(section.name), "it is a report, not a setting")
	default:
		b.failf(section.line, "%s is not a section of lnetctl YAML; write net, ip2nets, route, peer, udsp, global, routing, buffers or numa, or indent this line", escape.Quote(section.name))
	}
}

// readOwn refuses what it does not know, since a lost "allow" would let everyone in.
func (b *builder) readOwn(section field) {
	seen := map[string]field{}
	for _, f := range b.fields(section) {
		if first, ok := seen[f.name]; ok && b.text(first) != b.text(f) {
			b.failf(f.line, "%s already has a value on %s; keep one", escape.Quote(f.name), b.lineName(first.line, f.line))
		}
		seen[f.name] = f
	}
	// A key for o2ib alone follows the one that it refines, however they were written.
	for _, forO2IB := range []bool{false, true} {
		for _, name := range slices.Sorted(maps.Keys(seen)) {
			switch f := seen[name]; {
			case strings.HasPrefix(name, "o2ib-") != forO2IB:
			case section.name == ownSection:
				b.remember(f.line, name)
				b.check(f.line, b.Set(name, b.text(f)))
			default:
				b.remember(f.line, name)
				b.Serve = slices.DeleteFunc(b.Serve, func(s Setting) bool { return s.Name == name })
				b.Serve = append(b.Serve, Setting{b.position(f.line), name, b.text(f)})
			}
		}
	}
}

func (b *builder) readSetting(section string, f field) {
	global, isGlobal := findKey(globalKeys, f.name)
	buffer, isBuffer := findKey(bufferKeys, f.name)
	switch path := section + ":" + f.name; {
	case section == "global" && isGlobal:
		b.setGlobal(f.line, global, b.text(f))
	case section == "buffers" && isBuffer:
		b.Buffers[f.name] = b.value(f.line, buffer, b.text(f))
	case path == "routing:enable":
		// Lustre 2.17 exports the state: 2 while routing stops, 3 while it starts.
		settled := map[string]string{"2": "0", "3": "1"}
		b.setGlobal(f.line, routingKey, cmp.Or(settled[b.text(f)], b.text(f)))
	case path == "global:max_intf":
		b.readSetting("global", field{"max_interfaces", f.line, f.node})
	case path == "numa:range":
		b.readSetting("global", field{"numa_range", f.line, f.node})
	case path == "global:accept_port": // as in our own JSON
		b.applyOptions([]option{{"lnet", f.name, b.text(f), f.line}})
	case section == "module options": // likewise
		module, name, _ := strings.Cut(f.name, ".")
		b.applyOptions(b.parseModprobeLine(f.line, "options "+module+" "+name+"="+b.text(f)))
	case path == "global:lnd_timeout", strings.HasPrefix(path, "routing:cpt["), f.name == "seq_no":
		// Derived values and counters.
	default:
		b.unknownKey(f, section, map[string][]string{"global": keyNames(globalKeys), "buffers": keyNames(bufferKeys), "routing": {"enable"}}[section])
	}
}

// tunables returns inherited, overridden by the tunables of e.
func (b *builder) tunables(e entry, inherited map[string]int) map[string]int {
	values := map[string]int{}
	maps.Copy(values, inherited)
	for _, group := range e.all("tunables", "lnd tunables") {
		for _, f := range b.fields(group) {
			if k, ok := findKey(tunableKeys, f.name); ok {
				values[k.name] = b.value(f.line, k, b.text(f))
			} else if f.name != "timeout" && !slices.Contains(otherLNDKeys, f.name) { // the timeout is derived
				b.unknownKey(f, group.name, keyNames(tunableKeys))
			}
		}
	}
	for _, f := range e.all("cpt") {
		b.onlyForKernel(f.line, "CPT")
	}
	for _, f := range e.all("tcp bonding") {
		if b.text(f) != "0" {
			b.onlyForKernel(f.line, f.name)
		}
	}
	return values
}

// interfaces returns an NI, not resolved yet, for each interface that e names.
func (b *builder) interfaces(e entry, like NI) (nis []NI, lines []int) {
	for _, list := range e.all("interfaces") {
		for _, f := range b.numbered(list) {
			for _, like.Interface = range b.parseInterfaces(f.line, b.text(f)) {
				nis, lines = append(nis, like), append(lines, f.line)
			}
		}
	}
	return nis, lines
}

func (b *builder) readNets(section field) {
	for _, e := range b.entries(section, "net type", "local ni(s)", "tunables", "lnd tunables", "cpt") {
		line, name := b.required(e, "net type")
		net := b.net(line, name)
		if net.Type() == wire.Lo {
			b.warnf(line, "the lo network needs no entry, and the importer of Lustre 2.17.0 refuses one; \"lnetctl export --backup\" leaves it out")
			continue
		}
		shared := b.tunables(e, nil)
		var nis []entry
		for _, list := range e.all("local ni(s)") {
			list.name = "local NI(s)"
			nis = append(nis, b.entries(list, "nid", "interfaces", "tunables", "lnd tunables", "cpt", "tcp bonding")...)
		}
		if len(nis) == 0 {
			b.failf(line, "%s has no \"local NI(s)\"; list its interfaces there", net)
		}
		for _, ni := range nis {
			b.readNI(ni, NI{Net: net, Tunables: b.tunables(ni, shared)})
		}
	}
}

func (b *builder) readNI(e entry, ni NI) {
	nidField, hasNID := b.optional(e, "nid")
	if hasNID {
		var err error
		if ni.NID, err = wire.ParseNID(b.text(nidField)); b.check(nidField.line, err) && ni.NID.Net() != ni.Net {
			b.failf(nidField.line, "%s is listed under the network %s; make the two agree", ni.NID, ni.Net)
		}
	}
	nis, lines := b.interfaces(e, ni)
	switch {
	case len(nis) == 0 && hasNID:
		b.addNI(nidField.line, ni)
	case len(nis) == 0:
		b.failf(e.line, "this NI of %s has neither \"interfaces\" nor a \"nid\"", ni.Net)
	}
	for i, ni := range nis {
		if i > 0 {
			ni.NID = wire.NID{} // it is the first interface's
		}
		b.addNI(lines[i], ni)
	}
}

// readYAMLIP2Nets differs from the module option: an interface must itself
// match, a rule that names none takes each one that does, and a network takes only
// the first rule that matches.
func (b *builder) readYAMLIP2Nets(section field) {
	if len(section.items()) > 0 {
		b.remember(section.line, "ip2nets")
	}
	before := len(b.NIs)
	taken := map[wire.Net]int{} // by which rule, from 1
	for i, e := range b.entries(section, "net-spec", "interfaces", "ip-range", "tunables", "lnd tunables", "cpt") {
		like := NI{Net: b.net(b.required(e, "net-spec")), Tunables: b.tunables(e, nil)}
		var ranges []wire.Pattern
		for _, list := range e.all("ip-range") {
			for _, f := range b.numbered(list) {
				ranges = append(ranges, b.addressRange(f.line, b.text(f)))
			}
		}
		nis, _ := b.interfaces(e, like)
		if len(nis) == 0 {
			if len(ranges) == 0 {
				b.failf(e.line, "this ip2nets rule has neither \"interfaces\" nor an \"ip-range\"")
			}
			for _, link := range b.host.external() {
				like.Interface = link.Name
				nis = append(nis, like)
			}
		}
		for _, ni := range nis {
			if addr, ok := b.host.named(ni.Interface).match(ranges); ok || len(ranges) == 0 {
				if addr.Is4() || ni.Net.Type() == wire.TCP {
					ni.NID = wire.NIDFromAddr(ni.Net, addr)
				}
				if taken[ni.Net] = cmp.Or(taken[ni.Net], i+1); taken[ni.Net] == i+1 {
					b.addNI(e.line, ni)
				} else if !slices.ContainsFunc(b.NIs, func(has NI) bool { return has.Net == ni.Net && has.Interface == ni.Interface }) {
					b.warnf(e.line, "this rule is skipped, as in Lustre 2.17, since an earlier one for %s matches; the importer of 2.15 would add %s too", ni.Net, ni.Interface)
				}
			}
		}
	}
	if len(b.NIs) == before {
		b.warnf(section.line, "no ip2nets rule adds an interface on this host")
	}
}

func (b *builder) readYAMLRoutes(section field) {
	for _, e := range b.entries(section, "net", "gateway", "hop", "priority", "health_sensitivity") {
		route := transport.Route{Net: b.net(b.required(e, "net"))}
		if f, ok := b.optional(e, "hop"); ok {
			route.Hops = b.hops(f.line, b.text(f))
		}
		if f, ok := b.optional(e, "priority"); ok {
			route.Priority = uint32(b.value(f.line, priorityKey, b.text(f)))
		}
		if f, ok := b.optional(e, "health_sensitivity"); ok {
			b.onlyForKernel(f.line, "a route's health_sensitivity")
		}
		for _, route.Gateway = range b.nids(b.required(e, "gateway")) {
			b.addRoute(e.line, route)
		}
	}
}

func (b *builder) readPeers(section field) {
	for _, e := range b.entries(section, "primary nid", "multi-rail", "peer ni", "peer_ni") {
		line, text := b.required(e, "primary nid")
		primary, err := wire.ParseNID(text)
		if !b.check(line, err) || primary == wire.LoopbackNID() {
			continue
		}
		peer := b.addPeer(line, primary)
		if f, ok := b.optional(e, "multi-rail"); ok {
			b.Peers[peer].NonMultiRail = b.value(f.line, key{"Multi-Rail", 0, 1, false}, b.text(f)) == 0
		}
		for _, list := range e.all("peer ni", "peer_ni") {
			for _, ni := range b.entries(list, "nid") {
				if len(ni.all("refcount")) > 0 {
					b.warnf(line, "an export lists every peer that its node had met, and here they become fixed ones; delete those that discovery should find")
				}
				line, text := b.required(ni, "nid")
				for _, nid := range b.nids(line, text) {
					if nid != wire.LoopbackNID() && !b.failed() {
						b.addPeerNID(line, peer, nid)
					}
				}
			}
		}
	}
}

func (b *builder) readPolicies(section field) {
	const maxPolicies = 1024
	for _, e := range b.entries(section, "idx", "src", "dst", "rte", "action", "priority") {
		for _, action := range e.all("action") {
			e.fields = append(e.fields, b.fields(action)...)
		}
		rule := transport.Policy{Src: b.pattern(e, "src"), Dst: b.pattern(e, "dst"), Router: b.pattern(e, "rte")}
		priority, hasPriority := b.optional(e, "priority")
		switch src, dst, router := !rule.Src.IsZero(), !rule.Dst.IsZero(), !rule.Router.IsZero(); {
		case src != dst && !router && hasPriority:
			rule.Priority = uint32(b.value(priority.line, priorityKey, b.text(priority)))
		case !dst || src == router:
			b.failf(e.line, "a udsp rule needs src and priority, dst and priority, src and dst, or dst and rte")
		}
		index := len(b.Policies)
		if f, ok := b.optional(e, "idx"); ok {
			if written := b.value(f.line, key{"idx", -1, noMax, false}, b.text(f)); written >= 0 {
				index = min(index, written)
			}
		}
		if len(b.Policies) == maxPolicies {
			b.failf(e.line, "there are more than %d udsp rules", maxPolicies)
		}
		if b.failed() {
			return
		}
		if same := slices.IndexFunc(b.Policies, func(p transport.Policy) bool { return patternTexts(p) == patternTexts(rule) }); same >= 0 {
			b.Policies[same] = rule
		} else {
			b.Policies = slices.Insert(b.Policies, index, rule)
		}
	}
}

func patternTexts(p transport.Policy) [3]string {
	return [3]string{p.Src.String(), p.Dst.String(), p.Router.String()}
}

func (b *builder) pattern(e entry, name string) wire.Pattern {
	f, _ := b.optional(e, name)
	text := b.text(f)
	if text == "" || strings.EqualFold(text, "NA") {
		return wire.Pattern{}
	}
	pattern, err := wire.ParsePattern(text)
	b.check(f.line, err)
	return pattern
}
