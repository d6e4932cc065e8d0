package config

import (
	"cmp"
	"iter"
	"regexp"
	"slices"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// The three lists of the lnet module: networks=, ip2nets= and routes=.

var (
	// NET, then optionally (INTERFACES), then optionally [CPTS].
	networkSyntax = regexp.MustCompile(`^([^()\[\]]*?)\s*(?:\(([^()]*)\))?\s*(\[[^\[\]]*\])?$`)
	// NAME, then optionally [CPTS].
	interfaceSyntax = regexp.MustCompile(`^([\w.:@+-]{1,15})\s*(\[[^\[\]]*\])?$`)
	// Spaces part the fields of a rule, but not around a NID's "@", before a list
	// of interfaces, or around the colon of a priority.
	straySpaces = regexp.MustCompile(`\s*(@)\s*|\s+(\()|\s*(:)\s*(\d+(?:\s|$))`)
)

// splitOutside cuts s at each of the separators that lies outside brackets and
// parentheses, and trims the parts.
func splitOutside(s, separators string) (parts []string) {
	depth, start := 0, 0
	for i := range len(s) {
		switch c := s[i]; {
		case c == '(' || c == '[':
			depth++
		case c == ')' || c == ']':
			depth--
		case depth == 0 && strings.IndexByte(separators, c) >= 0:
			parts, start = append(parts, strings.TrimSpace(s[start:i])), i+1
		}
	}
	return append(parts, strings.TrimSpace(s[start:]))
}

func splitFields(s string) []string {
	return slices.DeleteFunc(splitOutside(s, " \t"), func(part string) bool { return part == "" })
}

// parseNetworks reads "tcp(eth0),o2ib(ib0,ib1)" into NIs that are not resolved yet.
func (b *builder) parseNetworks(line int, text string) (nis []NI) {
	for _, entry := range splitOutside(text, ",") {
		m := networkSyntax.FindStringSubmatch(entry)
		if m == nil || entry == "" {
			b.failf(line, "%s is not a list of networks; write one as in \"tcp(eth0),o2ib1(ib0,ib1)\", with its quotes", escape.Quote(text))
			return nil
		}
		net := b.net(line, m[1])
		b.noteCPTs(line, m[3])
		if strings.TrimSpace(m[2]) == "" {
			nis = append(nis, NI{Net: net})
			continue
		}
		for _, name := range b.parseInterfaces(line, m[2]) {
			nis = append(nis, NI{Net: net, Interface: name})
		}
	}
	return nis
}

func (b *builder) parseInterfaces(line int, text string) (names []string) {
	for _, entry := range splitOutside(text, ",") {
		m := interfaceSyntax.FindStringSubmatch(entry)
		if m == nil {
			b.failf(line, "%s is not the name of an interface; write one such as eth0, with commas between several", escape.Quote(entry))
			return nil
		}
		b.noteCPTs(line, m[2])
		names = append(names, m[1])
	}
	return names
}

func (b *builder) noteCPTs(line int, list string) {
	if list != "" {
		b.onlyForKernel(line, "CPT")
	}
}

func (b *builder) addNetworks(line int, nis []NI) {
	for _, ni := range nis {
		b.addNI(line, ni)
	}
}

// rules yields the line and the fields of each rule of ip2nets= or routes=.
func (o option) rules() iter.Seq2[int, []string] {
	return func(yield func(int, []string) bool) {
		line := o.line
		for raw := range strings.SplitSeq(o.raw, ";") {
			leading := raw[:len(raw)-len(strings.TrimLeft(raw, " \t"+joinMark))]
			rule, _, _ := strings.Cut(strings.ReplaceAll(raw, joinMark, ""), "#")
			if fields := splitFields(straySpaces.ReplaceAllString(rule, "$1$2$3$4")); len(fields) > 0 && !yield(line+strings.Count(leading, joinMark), fields) {
				return
			}
			line += strings.Count(raw, joinMark)
		}
	}
}

func (b *builder) addressRange(line int, text string) wire.Pattern {
	pattern, err := wire.ParsePattern(text + "@tcp")
	if err != nil {
		_, cause, _ := strings.Cut(err.Error(), `": `)
		b.failf(line, "%s is not a range of addresses: %s", escape.Quote(text), cause)
	}
	return pattern
}

// readIP2Nets applies each rule that matches any address of the host, whichever
// interface the rule names.
func (b *builder) readIP2Nets(o option) {
	b.remember(o.line, "ip2nets")
	firstRule, rule := map[wire.Net]int{}, 0
	for line, fields := range o.rules() {
		if len(fields) < 2 {
			b.failf(line, "the ip2nets rule %s has no addresses; write one as in \"tcp(eth0) 192.0.2.*\"", escape.Quote(fields[0]))
		}
		nis := b.parseNetworks(line, fields[0])
		var ranges []wire.Pattern
		for _, text := range fields[1:] {
			ranges = append(ranges, b.addressRange(line, text))
		}
		if b.failed() {
			return
		}
		matching := slices.DeleteFunc(b.host.external(), func(i Interface) bool {
			_, ok := i.match(ranges)
			return !ok
		})
		if len(matching) == 0 {
			continue
		}
		before := len(b.NIs)
		b.addNetworks(line, nis)
		rule++
		for _, ni := range b.NIs[before:] {
			if firstRule[ni.Net] = cmp.Or(firstRule[ni.Net], rule); firstRule[ni.Net] != rule {
				b.warnf(line, "two ip2nets rules for %s match this host: both apply here, as from Lustre 2.14 on, but up to 2.12 only the first does", ni.Net)
			}
			if len(nis) == 1 && len(matching.named(ni.Interface).Addrs) == 0 && nis[0].Interface == "" {
				b.warnf(line, "this rule matches the address of %s, but it names no interface, so %s lands on %s", matching[0].Name, ni.Net, ni.Interface)
			}
		}
	}
	if len(b.NIs) == 0 {
		b.warnf(o.line, "no ip2nets rule matches an address of this host, so a kernel would not start LNet here")
	}
}

// readRoutes reads rules of the form NETS [HOPS] GATEWAYS[:PRIORITY]...
func (b *builder) readRoutes(o option) {
	for line, fields := range o.rules() {
		var route transport.Route
		gatewayTexts := fields[1:]
		if len(fields) > 1 && strings.Trim(fields[1], "-0123456789") == "" {
			route.Hops, gatewayTexts = b.hops(line, fields[1]), fields[2:]
		}
		if len(gatewayTexts) == 0 {
			b.failf(line, "the route %s has no gateway; write one as in \"o2ib1 192.0.2.1@tcp\"", escape.Quote(strings.Join(fields, " ")))
		}
		var gateways []wire.NID
		for i, text := range gatewayTexts {
			var priority uint32
			if colon := strings.LastIndexByte(text, ':'); colon > strings.IndexByte(text, '@') {
				text, priority = text[:colon], uint32(b.value(line, priorityKey, text[colon+1:]))
			}
			if i > 0 && priority != route.Priority {
				b.warnf(line, "the gateways to %s differ in priority, but the last one's covers the whole rule; give each a rule of its own", escape.Quote(fields[0]))
			}
			route.Priority = priority
			for _, nid := range b.expandBrackets(line, text) {
				gateways = append(gateways, b.nids(line, nid)...)
			}
		}
		nets := b.expandBrackets(line, fields[0])
		if len(nets) > 1 && len(gateways) > 1 {
			b.spend(line, len(nets)*len(gateways), strings.Join(fields, " "))
		}
		if b.failed() {
			return
		}
		for _, net := range nets {
			route.Net = b.net(line, net)
			for _, route.Gateway = range gateways {
				if slices.ContainsFunc(b.NIs, func(ni NI) bool { return ni.NID == route.Gateway }) {
					b.implyRouting(line)
				} else if why := b.whyUnusable(route); why != "" {
					b.warnf(line, "the route to %s through %s is skipped: %s", route.Net, route.Gateway, why)
				} else {
					b.addRoute(line, route)
				}
			}
		}
	}
}

// implyRouting follows the kernel: a gateway of routes= forwards unless told not to.
func (b *builder) implyRouting(line int) {
	if _, told := b.Global["routing"]; !told {
		b.setGlobal(line, routingKey, "1")
	}
}

func (b *builder) hops(line int, text string) int {
	hops := b.value(line, hopKey, text)
	if hops == 0 {
		b.failf(line, "hop is 0; write 1 to 255, or -1 for not set")
	}
	return max(hops, 0)
}

// expandBrackets returns the texts that text stands for. In routes=, a list
// such as [a,b], [1-4] or [1-9/2] may stand anywhere, even for a network's name.
func (b *builder) expandBrackets(line int, text string) []string {
	const longest = 4096 // the kernel's limit on a whole rule
	if len(text) > longest {
		b.failf(line, "%s is longer than %d characters", escape.Quote(text), longest)
	}
	var choices [][]string
	count := 1
	for rest := text; rest != "" && count <= MaxExpansion && !b.failed(); {
		before, after, opened := strings.Cut(rest, "[")
		if choices = append(choices, []string{before}); !opened {
			break
		}
		var list string
		var closed bool
		if list, rest, closed = strings.Cut(after, "]"); !closed {
			b.failf(line, "%s lacks its closing ]", escape.Quote(text))
		}
		items := b.listItems(line, list)
		choices, count = append(choices, items), min(count*len(items), MaxExpansion+1)
	}
	if !b.spend(line, count, text) {
		return nil
	}
	texts := []string{""}
	for _, items := range choices {
		var longer []string
		for _, start := range texts {
			for _, item := range items {
				longer = append(longer, start+item)
			}
		}
		texts = longer
	}
	return texts
}

// listItems returns what the inside of one pair of brackets stands for.
func (b *builder) listItems(line int, list string) (items []string) {
	for _, item := range splitOutside(list, ",") {
		if !strings.Contains(item, "-") {
			items = append(items, item)
			continue
		}
		// A range of numbers is written as a range of numeric NIDs is.
		numbers, err := wire.ParseNIDList("[" + item + "]@gni")
		if err != nil {
			b.failf(line, "%s is not a range; write one as in [1-9] or [1-9/2], the lower number first", escape.Quote(item))
		}
		nids, err := numbers.Expand(MaxExpansion - len(items))
		if err != nil {
			b.spend(line, MaxExpansion+1, item)
		}
		if b.failed() {
			return nil
		}
		for _, nid := range nids {
			items = append(items, strings.TrimSuffix(nid.String(), "@gni"))
		}
	}
	return items
}
