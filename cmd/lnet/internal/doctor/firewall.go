package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"os/exec"
	"slices"
	"strings"
)

// firewall is this host's nftables ruleset, as "nft --json" gives it.
type firewall struct {
	Entries []struct {
		Chain *struct{ Family, Table, Name, Hook, Policy string }
		Rule  *struct {
			Family, Table, Chain string
			Expr                 []object
		}
	} `json:"nftables"`
}

type object = map[string]any

// readFirewall returns an empty ruleset without nft or the privilege to use it.
func readFirewall(ctx context.Context) firewall {
	out, _ := exec.CommandContext(ctx, "nft", "--json", "list", "ruleset").Output()
	return parseFirewall(out)
}

func parseFirewall(text []byte) (f firewall) {
	if json.Unmarshal(text, &f) != nil {
		return firewall{}
	}
	return f
}

// packet is the SYN of a peer's dial, or the first UDP packet of a flow.
type packet struct {
	from, to netip.Addr
	port     int
	device   string
	udp      bool
}

// blocks names the input chain that stops p. A rule that it cannot read is taken
// in the way that lets p in, so that it raises no false alarm.
func (f firewall) blocks(p packet) string {
	for _, entry := range f.Entries {
		c := entry.Chain
		if c == nil || c.Hook != "input" || c.Family != "inet" && c.Family != p.family() {
			continue
		}
		if v := f.run(c.Family, c.Table, c.Name, p, 0); v == "drop" || v == "" && c.Policy == "drop" {
			return fmt.Sprintf("the nftables chain %q", c.Family+" "+c.Table+" "+c.Name)
		}
	}
	return ""
}

func (p packet) family() string {
	if p.to.Is4() {
		return "ip"
	}
	return "ip6"
}

// run returns "accept", "drop", or "" if the chain comes to no verdict.
func (f firewall) run(family, table, chain string, p packet, depth int) string {
	const maxJumps = 16 // the kernel's
	for _, entry := range f.Entries {
		r := entry.Rule
		if r == nil || r.Family != family || r.Table != table || r.Chain != chain || depth > maxJumps {
			continue
		}
		action, target, sure := p.apply(r.Expr)
		verdict := action
		if action == "jump" || action == "goto" {
			verdict = f.run(family, table, target, p, depth+1)
		}
		switch {
		case verdict == "accept", verdict == "drop" && sure:
			return verdict
		case action == "return" && !sure:
			return "accept"
		case action == "return", action == "goto" && sure:
			return ""
		}
	}
	return ""
}

// apply returns what a rule does with p, and whether all its conditions were understood.
func (p packet) apply(statements []object) (action, target string, sure bool) {
	sure = true
	for _, statement := range statements {
		for kind, value := range statement {
			body, _ := value.(object)
			switch kind {
			case "counter", "log":
			case "accept", "drop", "return":
				return kind, "", sure
			case "reject":
				return "drop", "", sure
			case "jump", "goto":
				target, _ = body["target"].(string)
				return kind, target, sure
			case "vmap":
				return p.lookUp(body, sure)
			case "match":
				holds, known := p.matches(body["left"], body["right"])
				if op := body["op"]; !known || op != "==" && op != "!=" && op != "in" {
					sure = false
				} else if holds == (op == "!=") {
					return "", "", true
				}
			default:
				sure = false
			}
		}
	}
	return "", "", sure
}

// lookUp applies a verdict map.
func (p packet) lookUp(vmap object, sure bool) (action, target string, _ bool) {
	data, _ := vmap["data"].(object)
	pairs, readable := data["set"].([]any)
	for _, item := range pairs {
		pair, _ := item.([]any)
		if len(pair) != 2 {
			return "accept", "", false
		}
		holds, known := p.matches(vmap["key"], pair[0])
		if verdict, _ := pair[1].(object); holds {
			action, target, _ = p.apply([]object{verdict})
			return action, target, sure
		}
		readable = readable && known
	}
	if !readable {
		return "accept", "", false
	}
	return "", "", true
}

// field returns p's value for the left side of a match, or nil if p has no such
// header.
func (p packet) field(left any) (value any, known bool) {
	var name string
	transport, sourcePort := "tcp", highestPrivilegedPort
	if p.udp {
		transport, sourcePort = "udp", math.MaxUint16
	}
	expression, _ := left.(object)
	for kind, v := range expression {
		body, _ := v.(object)
		if name = fmt.Sprint(kind, " ", body["key"]); kind == "payload" {
			if protocol, ok := body["protocol"].(string); ok && !slices.Contains([]string{transport, "th", "ether", p.family()}, protocol) {
				return nil, true
			}
			name = fmt.Sprint(body["field"])
		}
	}
	value, known = map[string]any{
		"dport": float64(p.port), "sport": float64(sourcePort), "saddr": p.from, "daddr": p.to,
		"protocol": transport, "nexthdr": transport, "meta l4proto": transport, "meta iifname": p.device, "meta iif": p.device,
		"meta nfproto": map[string]string{"ip": "ipv4", "ip6": "ipv6"}[p.family()], "ct state": "new", "ct status": "",
	}[name]
	return value, known
}

func (p packet) matches(left, right any) (holds, known bool) {
	value, known := p.field(left)
	if !known || value == nil {
		return false, known
	}
	return within(value, right)
}

// within reports whether value is the right side of a match, or is in it.
func within(value, right any) (holds, known bool) {
	addr, isAddr := value.(netip.Addr)
	switch r := right.(type) {
	case float64:
		_, known = value.(float64)
		return value == right, known
	case string:
		if isAddr {
			other, err := netip.ParseAddr(r)
			return other == addr, err == nil
		}
		text, known := value.(string)
		start, wildcard := strings.CutSuffix(r, "*")
		return text == r || wildcard && strings.HasPrefix(text, start), known && !strings.HasPrefix(r, "@")
	case []any:
		known = true
		for _, item := range r {
			itemHolds, itemKnown := within(value, item)
			holds, known = holds || itemHolds, known && itemKnown
		}
		return holds, holds || known
	case object:
		if set, ok := r["set"]; ok {
			return within(value, set)
		}
		if prefix, ok := r["prefix"].(object); ok {
			subnet, err := netip.ParsePrefix(fmt.Sprint(prefix["addr"], "/", prefix["len"]))
			return subnet.Contains(addr), isAddr && err == nil
		}
		ends, _ := r["range"].([]any)
		if number, ok := value.(float64); ok && len(ends) == 2 {
			low, _ := ends[0].(float64)
			high, known := ends[1].(float64)
			return low <= number && number <= high, known
		}
	}
	return false, false
}
