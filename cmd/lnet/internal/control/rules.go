package control

// This file holds both kinds of rule: selection policies (UDSP) and faults.

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/lnetgo/lnetgo/internal/lnetyaml"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

func (c *Controller) showPolicies(r *Request) (document, error) {
	text := func(p wire.Pattern) string { return cmp.Or(p.String(), "NA") }
	entries := []lnetyaml.Map{}
	for i, p := range c.Node.Policies() {
		if index := valueOr(r.Index, -1); index != -1 && index != i {
			continue
		}
		m := fields("idx", i, "src", text(p.Src), "dst", text(p.Dst), "rte", text(p.Router))
		if ranks(p) {
			m.Add("action", fields("priority", p.Priority))
		}
		entries = append(entries, m)
	}
	if index := valueOr(r.Index, -1); index != -1 && len(entries) == 0 {
		return nil, notFound("there is no rule at index %d", index)
	}
	return fields("udsp", entries), nil
}

// ranks reports a policy that gives a priority, as against a preference.
func ranks(p transport.Policy) bool { return p.Src.IsZero() != p.Dst.IsZero() && p.Router.IsZero() }

func (c *Controller) addPolicy(_ context.Context, r *Request) (err error) {
	p := transport.Policy{Src: r.Src, Dst: r.Dst, Router: r.Router}
	if p.Priority, err = r.priority(); err != nil {
		return err
	} else if ranks(p) && r.Priority == nil {
		return invalid("--src or --dst alone needs --priority")
	}
	return c.Node.AddPolicy(p, valueOr(r.Index, -1))
}

func (c *Controller) deletePolicies(_ context.Context, r *Request) error {
	if r.All == (r.Index != nil) {
		return invalid("give either --idx or --all")
	} else if !r.All {
		return c.Node.RemovePolicy(*r.Index)
	}
	return each(c.Node.Policies(), func(transport.Policy) error { return c.Node.RemovePolicy(0) })
}

func (r *Request) faultKinds() ([]fault.Kind, error) {
	kinds := slices.DeleteFunc([]fault.Kind{fault.Drop, fault.Delay}, func(k fault.Kind) bool {
		return r.RuleType != "" && r.RuleType != k.String()
	})
	if len(kinds) == 0 {
		return nil, invalid("a rule's type is drop or delay, not %q", r.RuleType)
	}
	return kinds, nil
}

func (c *Controller) showFaults(r *Request) (document, error) {
	kinds, err := r.faultKinds()
	entries := slices.DeleteFunc(c.Faults.List(), func(e fault.Entry) bool { return !slices.Contains(kinds, e.Kind) })
	return fields("fault", list(entries, faultEntry)), err
}

func faultEntry(e fault.Entry) lnetyaml.Map {
	m := fields("rule_type", e.Kind.String(), "fa_src", patternText(e.Source), "fa_dst", patternText(e.Dest),
		"fa_ptl_mask", maskOf(e.Portals), "fa_msg_mask", maskOf(e.Types))
	if e.Kind == fault.Drop {
		m = append(m, fields("da_rate", e.Rate, "da_interval", e.Interval.Seconds(), "ds_dropped", e.Stats.Hit)...)
	} else {
		m = append(m, fields("la_rate", e.Rate, "la_interval", e.Interval.Seconds(), "la_latency", e.Latency.Seconds(), "ls_delayed", e.Stats.Hit)...)
	}
	m = append(m, fields("fs_count", e.Stats.Matched, "fs_put", e.Stats.Put, "fs_ack", e.Stats.Ack, "fs_get", e.Stats.Get, "fs_reply", e.Stats.Reply)...)
	if !e.Local.IsZero() {
		m.Add("local_nid", e.Local)
	}
	if e.Random {
		m.Add("random", true)
	}
	if e.All {
		m.Add("drop_all", true)
	}
	if e.Count > 0 {
		m.Add("count", e.Count)
	}
	m.AddFilled("health_error", numbered(formatted("%v", e.Statuses)))
	m.AddFilled("match_bits", numbered(formatted("%#x", e.MatchBits)))
	m.AddFilled("opcode", numbered(formatted("%v", e.Opcodes)))
	return m
}

func formatted[T any](format string, values []T) (texts []string) {
	for _, v := range values {
		texts = append(texts, fmt.Sprintf(format, v))
	}
	return texts
}

func patternText(p wire.Pattern) string { return cmp.Or(p.String(), "*") }

// maskOf has a bit for each value. Zero stands for all.
func maskOf[T ~uint32](values []T) (mask uint64) {
	for _, v := range values {
		mask |= 1 << v
	}
	return mask
}

func (c *Controller) addFault(_ context.Context, r *Request) error {
	kinds, err := r.faultKinds()
	if err != nil {
		return err
	} else if r.Src.IsZero() || r.Dst.IsZero() {
		return invalid("give --source and --dest; '*' is any NID")
	}
	if r.Latency > 0 { // that tells the type if it was not given
		slices.Reverse(kinds)
	}
	err = c.Faults.Add(fault.Rule{
		Kind: kinds[0], Source: r.Src, Dest: r.Dst, Local: r.Local, Portals: r.Portals, Types: r.Types,
		Rate: r.Rate, Interval: r.Interval, Random: r.Random, All: r.All, Statuses: r.Statuses, Latency: r.Latency,
		MatchBits: r.MatchBits, Opcodes: r.Opcodes, Count: r.Count,
	})
	if err != nil {
		return invalid("%v", err)
	}
	return nil
}

func (c *Controller) deleteFaults(_ context.Context, r *Request) error {
	kinds, err := r.faultKinds()
	if err != nil {
		return err
	} else if r.All == (!r.Src.IsZero() || !r.Dst.IsZero()) {
		return invalid("give either --all, or --source and --dest")
	}
	covers := func(given, own wire.Pattern) bool {
		nid, err := wire.ParseNID(own.String())
		return patternText(given) == "*" || given.String() == own.String() || err == nil && given.MatchNID(nid)
	}
	removed := c.Faults.Remove(func(rule fault.Rule) bool {
		return slices.Contains(kinds, rule.Kind) && covers(r.Src, rule.Source) && covers(r.Dst, rule.Dest)
	})
	if removed == 0 && !r.All {
		return notFound("there is no such rule; 'lnet fault show' lists them")
	}
	return nil
}

func (c *Controller) resetFaults(_ context.Context, r *Request) error {
	kinds, err := r.faultKinds()
	for _, kind := range kinds {
		c.Faults.Reset(kind)
	}
	return err
}
