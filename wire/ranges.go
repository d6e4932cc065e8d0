package wire

import (
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
)

// span is the numbers low, low+step, ... up to high.
type span struct{ low, high, step uint32 }

// term is one number of a range expression: N, *, or [N,LOW-HIGH,LOW-HIGH/STEP].
type term []span

func parseTerm(s string, limit uint32) (term, error) {
	inner, bracketed := strings.CutPrefix(s, "[")
	if bracketed {
		var closed bool
		if inner, closed = strings.CutSuffix(inner, "]"); !closed {
			return nil, fmt.Errorf("%s lacks its closing ]", escape.Quote(s))
		}
	} else if strings.ContainsAny(s, ",-") {
		return nil, fmt.Errorf("the range %s needs brackets, as in [1-9]", escape.Quote(s))
	}
	var t term
	for part := range strings.SplitSeq(inner, ",") {
		sp, err := parseSpan(strings.TrimSpace(part), limit)
		if err != nil {
			return nil, err
		}
		t = append(t, sp)
	}
	return t, nil
}

func parseSpan(s string, limit uint32) (span, error) {
	if s == "*" {
		return span{0, limit, 1}, nil
	}
	lowText, rest, isRange := strings.Cut(s, "-")
	low, err := parseNumber(lowText, limit)
	if err != nil || !isRange {
		return span{low, low, 1}, err
	}
	highText, stepText, hasStep := strings.Cut(rest, "/")
	sp := span{low: low, step: 1}
	if sp.high, err = parseNumber(highText, limit); err != nil {
		return span{}, err
	}
	if hasStep {
		if sp.step, err = parseNumber(stepText, limit); err != nil {
			return span{}, err
		}
	}
	switch {
	case sp.low > sp.high:
		return span{}, fmt.Errorf("the range %s runs backwards; put the lower number first", escape.Quote(s))
	case sp.step == 0:
		return span{}, fmt.Errorf("the range %s has a step of 0; use 1 or more", escape.Quote(s))
	}
	return sp, nil
}

func (t term) contains(v uint32) bool {
	for _, sp := range t {
		if sp.low <= v && v <= sp.high && (v-sp.low)%sp.step == 0 {
			return true
		}
	}
	return false
}

// count is a float so that products of counts cannot overflow.
func (t term) count() (n float64) {
	for _, sp := range t {
		n += float64((sp.high-sp.low)/sp.step) + 1
	}
	return n
}

// addrRange is a set of addresses on a network of some type.
type addrRange struct {
	all    bool
	terms  []term // four for IPv4, one for a numeric address
	prefix netip.Prefix
}

func parseAddrRange(s string, t NetType) (addrRange, error) {
	switch slash := strings.LastIndexByte(s, '/'); {
	case s == "":
		return addrRange{}, errors.New("the address is missing; write * for every address")
	case s == "*":
		return addrRange{all: true}, nil
	case !t.hasIP():
		only, err := parseTerm(s, 1<<32-1)
		return addrRange{terms: []term{only}}, err
	case strings.Contains(s, ":") || slash > strings.LastIndexByte(s, ']'):
		prefix, err := parsePrefix(s, t)
		return addrRange{prefix: prefix}, err
	}
	if strings.Count(s, ".") != 3 {
		if !strings.ContainsAny(s, "*[") {
			return addrRange{}, explainBadIP(s, t)
		}
		return addrRange{}, fmt.Errorf("%s does not have four parts; write an IPv4 range as in 192.0.2.[1-9] or 192.0.*.*", escape.Quote(s))
	}
	var r addrRange
	for part := range strings.SplitSeq(s, ".") {
		octet, err := parseTerm(part, 255)
		if err != nil {
			return addrRange{}, err
		}
		r.terms = append(r.terms, octet)
	}
	return r, nil
}

func parsePrefix(s string, t NetType) (netip.Prefix, error) {
	addrText, lengthText, hasLength := strings.Cut(s, "/")
	if strings.ContainsAny(addrText, "*[") {
		return netip.Prefix{}, errors.New("prefixes and IPv6 addresses take no brackets or *; write one as in 192.0.2.0/24 or fd00::/64")
	}
	addr, err := parseIP(addrText, t)
	if err != nil {
		return netip.Prefix{}, err
	}
	length := uint32(addr.BitLen())
	if hasLength {
		if length, err = parseNumber(lengthText, length); err != nil || length == 0 {
			return netip.Prefix{}, fmt.Errorf("the prefix length %s is not a number from 1 to %d", escape.Quote(lengthText), addr.BitLen())
		}
	}
	return addr.Prefix(int(length))
}

// contains looks at the address of n, not at its network.
func (r *addrRange) contains(n NID) bool {
	switch {
	case r.all:
		return true
	case r.terms == nil:
		return r.prefix.Contains(n.Addr())
	case n.IsLarge():
		return false
	case len(r.terms) == 1:
		return r.terms[0].contains(uint32(n.head))
	}
	for i, octet := range r.terms {
		if !octet.contains(uint32(n.head) >> (24 - 8*i) & 0xff) {
			return false
		}
	}
	return true
}

func (r *addrRange) count() float64 {
	n := 1.0
	switch {
	case r.all:
		return 1 << 32
	case r.terms == nil:
		for range r.prefix.Addr().BitLen() - r.prefix.Bits() {
			n *= 2
		}
	}
	for _, t := range r.terms {
		n *= t.count()
	}
	return n
}

// nids yields the NIDs of the range on net, in the order written.
func (r *addrRange) nids(net Net) iter.Seq[NID] {
	return func(yield func(NID) bool) {
		switch {
		case r.all:
			walkTerms([]term{{{0, 1<<32 - 1, 1}}}, net, 0, yield)
		case r.terms != nil:
			walkTerms(r.terms, net, 0, yield)
		default:
			for a := r.prefix.Addr(); r.prefix.Contains(a) && yield(NIDFromAddr(net, a)); {
				a = a.Next()
			}
		}
	}
}

// walkTerms yields each address that starts with the octets in leading and
// goes on with terms. It reports whether yield wants more.
func walkTerms(terms []term, net Net, leading uint32, yield func(NID) bool) bool {
	if len(terms) == 0 {
		return yield(numericNID(net, leading))
	}
	for _, sp := range terms[0] {
		for v := uint64(sp.low); v <= uint64(sp.high); v += uint64(sp.step) {
			if !walkTerms(terms[1:], net, leading<<8|uint32(v), yield) {
				return false
			}
		}
	}
	return true
}

// splitItems cuts a list at spaces and commas that lie outside brackets, and
// returns the items in lower case, with no spaces. Spaces around "@" cut nothing.
func splitItems(s string) []string {
	var items []string
	var item strings.Builder
	var last rune
	inBrackets, gap := false, false
	for _, c := range strings.ToLower(s) {
		if strings.ContainsRune(" \t\r\n", c) || c == ',' && !inBrackets {
			gap = true
			continue
		}
		switch {
		case !gap || item.Len() == 0 || c == '@' || last == '@':
		case !inBrackets:
			items = append(items, item.String())
			item.Reset()
		case !strings.ContainsRune("[,-/", last) && !strings.ContainsRune("],-/", c):
			item.WriteByte(' ') // "[1 2]" must not turn into "[12]"
		}
		item.WriteRune(c)
		last, gap = c, false
		inBrackets = c == '[' || inBrackets && c != ']'
	}
	if item.Len() > 0 {
		items = append(items, item.String())
	}
	return items
}
