package wire

import (
	"errors"
	"fmt"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
)

// Pattern selects networks or NIDs in selection (UDSP) and fault rules, in the
// syntax of lnetctl. Unlike in a NIDList, the network number may be a range:
//
//	tcp1               one network
//	tcp*               every tcp network
//	o2ib[1-3]          three networks
//	10.0.[1-3].*@tcp*  those addresses, on every tcp network
//	*                  everything
//
// The zero Pattern matches nothing. A Pattern never changes, so it may be
// shared, and matching does not allocate.
type Pattern struct {
	text    string
	netType NetType
	netNums term
	addrs   *addrRange // nil if only networks are named
}

// ParsePattern reads one pattern. Letter case and stray spaces do not matter.
func ParsePattern(s string) (Pattern, error) {
	p, err := parsePattern(s)
	if err != nil {
		return Pattern{}, fmt.Errorf("invalid NID pattern %s: %w", escape.Quote(s), err)
	}
	return p, nil
}

// MustParsePattern is ParsePattern for constants: it panics on an error.
func MustParsePattern(s string) Pattern { return must(ParsePattern(s)) }

func parsePattern(s string) (Pattern, error) {
	items := splitItems(s)
	if len(items) != 1 {
		return Pattern{}, errors.New("give one network or NID range, such as tcp1 or 192.0.2.*@tcp")
	}
	p := Pattern{text: items[0]}
	if p.text == "*" || p.text == "*@*" {
		p.netType, p.addrs = anyNetType, &addrRange{all: true}
		return p, nil
	}
	addrText, netText, hasAddr := strings.Cut(p.text, "@")
	if !hasAddr {
		if netText = p.text; strings.ContainsAny(netText, ".:") {
			return Pattern{}, errors.New("the network is missing; write ADDRESSES@NETWORK, as in 192.0.2.*@tcp")
		}
	}
	netType, numText, err := cutNetType(netText)
	if err != nil {
		return Pattern{}, err
	}
	if numText == "" {
		numText = "0"
	}
	p.netType = netType
	if p.netNums, err = parseTerm(numText, 1<<16-1); err != nil || !hasAddr {
		return p, err
	}
	addrs, err := parseAddrRange(addrText, netType)
	p.addrs = &addrs
	return p, err
}

// IsZero reports whether p is the zero Pattern.
func (p Pattern) IsZero() bool { return p.text == "" }

// NetOnly reports whether p names networks and no addresses, as "tcp1" does
// and "*@tcp1" does not.
func (p Pattern) NetOnly() bool { return !p.IsZero() && p.addrs == nil }

// matchNet reports whether n is one of the pattern's networks, whatever
// addresses the pattern names.
func (p Pattern) matchNet(n Net) bool {
	return p.netType == anyNetType || n.Type() == p.netType && p.netNums.contains(uint32(n.Num()))
}

// MatchNID reports whether n is on one of the pattern's networks and, if the
// pattern names addresses, has one of them.
func (p Pattern) MatchNID(n NID) bool {
	return p.matchNet(n.Net()) && (p.addrs == nil || p.addrs.contains(n))
}

// String returns the pattern as written, in lower case and without spaces.
func (p Pattern) String() string { return p.text }

// MarshalText returns what String does.
func (p Pattern) MarshalText() ([]byte, error) { return []byte(p.text), nil }

// UnmarshalText reads what ParsePattern does; empty text is the zero Pattern.
func (p *Pattern) UnmarshalText(text []byte) error {
	if len(text) == 0 {
		*p = Pattern{}
		return nil
	}
	return assign(p, ParsePattern, string(text))
}
