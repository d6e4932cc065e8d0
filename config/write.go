package config

import (
	"bytes"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/internal/lnetyaml"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// hiddenPrefix starts a line that is a comment to lnetctl and YAML to us.
const hiddenPrefix = "#lnetgo "

// YAML returns the settings as lnetctl 2.15 lays them out, for "lnetctl import"
// and for Load. What the importer cannot take (Options, Own, Serve and some Policies) ends
// the file in comments that start with "#lnetgo", which Load reads.
func (s *Settings) YAML() []byte {
	doc, hidden := s.document(nil), lnetyaml.Map{}
	importable, exact := splitPolicies(s.Policies)
	for _, section := range importable {
		doc.Add("udsp", section)
	}
	hidden.AddFilled("udsp", exact)
	hidden.AddFilled("module options", s.options())
	s.addOwn(&hidden)
	b := doc.YAML()
	if len(hidden) > 0 {
		b = append(b, "# lnetctl cannot import what follows; lnetgo reads it.\n"...)
	}
	for line := range bytes.Lines(hidden.YAML()) {
		b = append(append(b, hiddenPrefix...), line...)
	}
	return b
}

// splitPolicies returns the rules as an importer takes them, and those that this
// leaves out or changes. No importer takes a rule that pairs NIDs. That of 2.17.0
// refuses priority 0, so if one has it, all go up by one, which ranks alike. That
// of 2.15 takes a missing key from the next rule, so a section has one kind only.
func splitPolicies(policies []transport.Policy) (sections [][]lnetyaml.Map, exact []lnetyaml.Map) {
	index, lastBySrc := 0, false
	hasZero := slices.ContainsFunc(policies, func(p transport.Policy) bool { return ranks(p) && p.Priority == 0 })
	for i, p := range policies {
		if hasZero || !ranks(p) {
			exact = append(exact, policyEntry(i, p))
		}
		if hasZero && p.Priority < math.MaxUint32 {
			p.Priority++
		}
		if !ranks(p) {
			continue
		}
		if bySrc := p.Dst.IsZero(); index == 0 || bySrc != lastBySrc {
			sections, lastBySrc = append(sections, nil), bySrc
		}
		last := len(sections) - 1
		sections[last] = append(sections[last], policyEntry(index, p))
		index++
	}
	return sections, exact
}

func ranks(p transport.Policy) bool { return p.Src.IsZero() != p.Dst.IsZero() && p.Router.IsZero() }

func (s *Settings) options() (m lnetyaml.Map) {
	for _, id := range slices.Sorted(maps.Keys(s.Options)) {
		m.Add(id, typed(s.Options[id]))
	}
	return m
}

func (s *Settings) addOwn(doc *lnetyaml.Map) {
	var own, serve lnetyaml.Map
	for _, k := range ownKeys {
		if value, ok := s.Own[k.name]; ok {
			own.Add(k.name, typed(value))
		}
	}
	for _, setting := range s.Serve {
		serve.Add(setting.Name, typed(setting.Value))
	}
	doc.AddFilled(ownSection, own)
	doc.AddFilled(serveSection, serve)
}

// typed returns text as a number or a bool if that writes it back alike.
func typed(text string) any {
	if number, err := strconv.Atoi(text); err == nil && strconv.Itoa(number) == text {
		return number
	} else if strings.EqualFold(text, "true") || strings.EqualFold(text, "false") {
		return strings.EqualFold(text, "true")
	}
	return text
}

// MarshalJSON returns the keys and nesting of YAML, as JSON that Load reads too.
// Of the Options, accept_port is under "global" and the rest under "module options".
func (s *Settings) MarshalJSON() ([]byte, error) {
	var global, options lnetyaml.Map
	for _, f := range s.options() {
		if f.Key == "lnet.accept_port" {
			global.Add("accept_port", f.Value)
		} else {
			options = append(options, f)
		}
	}
	doc := s.document(global)
	doc.AddFilled("udsp", mapEach(s.Policies, policyEntry))
	doc.AddFilled("module options", options)
	s.addOwn(&doc)
	return doc.MarshalJSON()
}

func (s *Settings) document(moreGlobals lnetyaml.Map) (doc lnetyaml.Map) {
	doc.AddFilled("net", s.netSection())
	// lnetctl puts routes first, but 2.15 cannot change a peer that is a gateway.
	doc.AddFilled("peer", mapEach(s.Peers, peerEntry))
	doc.AddFilled("route", mapEach(s.Routes, routeEntry))
	if enable, ok := s.Global["routing"]; ok {
		doc.Add("routing", lnetyaml.Map{{Key: "enable", Value: enable}})
	}
	doc.AddFilled("buffers", inOrder(bufferKeys, s.Buffers))
	doc.AddFilled("global", append(inOrder(globalKeys, s.Global), moreGlobals...))
	return doc
}

func mapEach[T any](values []T, entry func(int, T) lnetyaml.Map) (entries []lnetyaml.Map) {
	for i, v := range values {
		entries = append(entries, entry(i, v))
	}
	return entries
}

func inOrder(table []key, values map[string]int) (m lnetyaml.Map) {
	for _, k := range table {
		if v, ok := values[k.name]; ok {
			m.Add(k.name, v)
		}
	}
	return m
}

func (s *Settings) netSection() []lnetyaml.Map {
	var nets []wire.Net
	byNet := map[wire.Net][]NI{}
	for _, ni := range s.NIs {
		if byNet[ni.Net] == nil {
			nets = append(nets, ni.Net)
		}
		byNet[ni.Net] = append(byNet[ni.Net], ni)
	}
	return mapEach(nets, func(_ int, net wire.Net) (m lnetyaml.Map) {
		m.Add("net type", net)
		m.Add("local NI(s)", mapEach(byNet[net], niEntry))
		return m
	})
}

func niEntry(_ int, ni NI) (m lnetyaml.Map) {
	if ni.NID.IsValid() {
		m.Add("nid", ni.NID)
	}
	if ni.Interface != "" {
		m.Add("interfaces", lnetyaml.Map{{Key: "0", Value: ni.Interface}})
	} else if !ni.NID.IsValid() {
		m.Add("interfaces", lnetyaml.Map{})
	}
	m.AddFilled("tunables", inOrder(netKeys, ni.Tunables))
	m.AddFilled("lnd tunables", inOrder(lndKeys, ni.Tunables))
	return m
}

func routeEntry(_ int, r transport.Route) (m lnetyaml.Map) {
	if r.Hops == 0 {
		r.Hops = -1
	}
	m.Add("net", r.Net)
	m.Add("gateway", r.Gateway)
	m.Add("hop", r.Hops)
	m.Add("priority", r.Priority)
	return m
}

func peerEntry(_ int, p transport.StaticPeer) (m lnetyaml.Map) {
	m.Add("primary nid", p.NIDs[0])
	m.Add("Multi-Rail", !p.NonMultiRail)
	m.Add("peer ni", mapEach(p.NIDs, func(_ int, nid wire.NID) lnetyaml.Map {
		return lnetyaml.Map{{Key: "nid", Value: nid}}
	}))
	return m
}

// policyEntry leaves out unset patterns: lnetctl writes "NA" but cannot read it.
func policyEntry(index int, r transport.Policy) (m lnetyaml.Map) {
	m.Add("idx", index)
	for i, pattern := range patternTexts(r) {
		if pattern != "" {
			m.Add([]string{"src", "dst", "rte"}[i], pattern)
		}
	}
	if ranks(r) {
		m.Add("action", lnetyaml.Map{{Key: "priority", Value: r.Priority}})
	}
	return m
}
