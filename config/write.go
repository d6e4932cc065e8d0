package config

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/internal/lnetyaml"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// YAML returns the settings as lnetctl 2.15 writes them, for "lnetctl import"
// or Load. The importer has no place for Options, so they end the file as
// comments.
func (s *Settings) YAML() []byte {
	b := s.document(nil).YAML()
	if len(s.Options) > 0 {
		b = append(b, "# lnetctl cannot set these; they belong in /etc/modprobe.d:\n"...)
	}
	for _, id := range slices.Sorted(maps.Keys(s.Options)) {
		b = fmt.Appendf(b, "# options %s=%s\n", strings.Replace(id, ".", " ", 1), s.Options[id])
	}
	return b
}

// MarshalJSON returns the keys and nesting of YAML, as JSON that Load reads too.
// Of the Options, accept_port is under "global" and the rest under "module options".
func (s *Settings) MarshalJSON() ([]byte, error) {
	var global, options lnetyaml.Map
	for _, id := range slices.Sorted(maps.Keys(s.Options)) {
		var value any = s.Options[id]
		if number, err := strconv.Atoi(s.Options[id]); err == nil {
			value = number
		}
		if id == "lnet.accept_port" {
			global.Add("accept_port", value)
		} else {
			options.Add(id, value)
		}
	}
	doc := s.document(global)
	doc.AddFilled("module options", options)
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
	doc.AddFilled("udsp", mapEach(s.Policies, policyEntry))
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
	if r.Src.IsZero() != r.Dst.IsZero() && r.Router.IsZero() {
		m.Add("action", lnetyaml.Map{{Key: "priority", Value: r.Priority}})
	}
	return m
}
