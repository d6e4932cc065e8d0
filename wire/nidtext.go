package wire

import (
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
)

// anyNIDText is how Lustre prints the wildcard.
const anyNIDText = "<?>"

// ParseNID reads ADDRESS@NETWORK, such as "192.0.2.1@o2ib1" or "fd00::1@tcp".
// Without "@" the network is tcp. Letter case and stray spaces do not matter.
// Host names, ranges and the wildcard are refused.
func ParseNID(s string) (NID, error) {
	n, err := parseNID(s)
	if err != nil {
		return NID{}, fmt.Errorf("invalid NID %s: %w", escape.Quote(s), err)
	}
	return n, nil
}

// MustParseNID is ParseNID for constants: it panics on an error.
func MustParseNID(s string) NID { return must(ParseNID(s)) }

func parseNID(s string) (NID, error) {
	addr, netText, hasNet := strings.Cut(s, "@")
	addr = strings.TrimSpace(addr)
	net := MakeNet(TCP, 0)
	if hasNet {
		if strings.Contains(netText, "@") {
			return NID{}, errors.New("it has more than one @; give one NID, as in 192.0.2.1@tcp")
		}
		var err error
		if net, err = parseNet(netText); err != nil {
			return NID{}, err
		}
	}
	switch {
	case addr == "":
		return NID{}, errors.New("the address is missing; write ADDRESS@NETWORK, as in 192.0.2.1@tcp")
	case net.Type() == Lo:
		return LoopbackNID(), nil
	case net.Type().hasIP():
		ip, err := parseIP(addr, net.Type())
		return NIDFromAddr(net, ip), err
	}
	num, err := parseNumber(addr, 1<<32-1)
	if err != nil {
		return NID{}, fmt.Errorf("%w; an address on %s is a number, as in 7@%[2]s", err, net)
	}
	return numericNID(net, num), nil
}

func numericNID(net Net, addr uint32) NID { return NID{head: uint64(net)<<32 | uint64(addr)} }

func parseIP(s string, t NetType) (netip.Addr, error) {
	ip, err := netip.ParseAddr(s)
	ip = ip.Unmap()
	switch {
	case err != nil:
		return ip, explainBadIP(s, t)
	case ip.Zone() != "":
		return ip, errors.New("a NID has no IPv6 zone; leave out the % and what follows it")
	case ip.Is6() && netTypes[t].addr != addrIP:
		return ip, fmt.Errorf("%s takes IPv4 addresses only; use one, or the tcp network", t)
	}
	return ip, nil
}

func explainBadIP(s string, t NetType) error {
	if withPort, err := netip.ParseAddrPort(s); err == nil {
		return fmt.Errorf("a NID has no port; write %s@%s", withPort.Addr().WithZone(""), t)
	}
	switch {
	case strings.HasPrefix(s, "[") && strings.Contains(s, ":"):
		return fmt.Errorf("IPv6 addresses take no brackets; write one as in fd00::1@%s", TCP)
	case strings.ContainsAny(s, "*[/,"):
		return fmt.Errorf("a range or list is not allowed here; give one address, as in 192.0.2.1@%s", t)
	case strings.Trim(s, "0123456789.") == "":
		return fmt.Errorf("%s is not an IPv4 address; write four numbers from 0 to 255 with no leading zeros, as in 192.0.2.1@%s", escape.Quote(s), t)
	}
	return fmt.Errorf("%s is not an IP address; write the address, not a host name, as in 192.0.2.1@%s", escape.Quote(s), t)
}

// parseNumber reads a decimal or 0x number. Lustre releases disagree on
// whether a leading zero means octal, so it is refused where that matters.
func parseNumber(s string, limit uint32) (uint32, error) {
	s = strings.TrimSpace(s)
	digits, base := s, 10
	if rest, ok := strings.CutPrefix(strings.ToLower(s), "0x"); ok {
		digits, base = rest, 16
	}
	v, err := strconv.ParseUint(digits, base, 32)
	if err != nil || v > uint64(limit) {
		return 0, fmt.Errorf("%s is not a number from 0 to %d", escape.Quote(s), limit)
	}
	if base == 10 && s[0] == '0' && v > 7 {
		return 0, fmt.Errorf("%s could be octal or decimal; leave out the leading zero", escape.Quote(s))
	}
	return uint32(v), nil
}

// String returns the NID as Lustre prints it. The wildcard is "<?>".
func (n NID) String() string {
	if n == (NID{}) {
		return "invalid NID"
	}
	return string(n.appendText(make([]byte, 0, 64)))
}

func (n NID) appendText(b []byte) []byte {
	if n.IsAny() {
		return append(b, anyNIDText...)
	}
	switch addr := n.Addr(); {
	case addr.IsValid():
		b = addr.AppendTo(b)
	case n.IsLarge():
		raw := n.Bytes()
		b = hex.AppendEncode(b, raw[4:])
	case netTypes[n.Net().Type()].addr == addrNumber:
		b = strconv.AppendUint(b, uint64(uint32(n.head)), 10)
	default:
		b = strconv.AppendUint(b, uint64(uint32(n.head)), 16)
	}
	return n.Net().appendName(append(b, '@'))
}

// AppendText appends the NID's text to b; the zero NID appends nothing.
func (n NID) AppendText(b []byte) ([]byte, error) {
	if n == (NID{}) {
		return b, nil
	}
	return n.appendText(b), nil
}

// MarshalText returns the NID's text; the zero NID gives empty text.
func (n NID) MarshalText() ([]byte, error) { return n.AppendText(make([]byte, 0, 32)) }

// UnmarshalText reads what ParseNID reads, and also empty text, the wildcard
// ("*" or "<?>") and 64-bit NIDs of network types that have no name.
func (n *NID) UnmarshalText(text []byte) error {
	if len(text) == 0 {
		*n = NID{}
		return nil
	}
	return assign(n, parsePrintedNID, string(text))
}

func parsePrintedNID(s string) (NID, error) {
	if t := strings.TrimSpace(s); t == "*" || t == anyNIDText {
		return AnyNID(), nil
	}
	addrText, netText, _ := strings.Cut(s, "@")
	if net, ok := parseUnnamedNet(netText); ok {
		if addr, err := strconv.ParseUint(addrText, 16, 32); err == nil {
			return NIDFromUint64(uint64(net)<<32 | addr), nil
		}
	}
	if net, err := parseNet(netText); err == nil && net.Type().hasIP() {
		if ip, err := netip.ParseAddr(addrText); err == nil && ip.Zone() == "" { // a peer may list IPv6 on any IP network
			return NIDFromAddr(net, ip), nil
		}
	}
	return ParseNID(s)
}

// ParseMountNIDs reads the servers of a Lustre mount string, such as
// "10.0.0.1@tcp,10.1.0.1@o2ib:10.0.0.2@tcp:/fs". Commas join the NIDs of one
// node and colons separate failover nodes; the result has one slice a node.
// A final ":/fsname" is ignored. An IPv6 NID needs its "@NETWORK".
func ParseMountNIDs(s string) ([][]NID, error) {
	rest, _, _ := strings.Cut(s, ":/")
	nodes := [][]NID{nil}
	for {
		end := mountNIDEnd(rest)
		nid, err := ParseNID(rest[:end])
		if err != nil {
			return nil, fmt.Errorf("mount string %s: %w", escape.Quote(s), err)
		}
		last := len(nodes) - 1
		nodes[last] = append(nodes[last], nid)
		if end == len(rest) {
			return nodes, nil
		}
		if rest[end] == ':' {
			nodes = append(nodes, nil)
		}
		rest = rest[end+1:]
	}
}

// mountNIDEnd finds the separator after the first NID of s, passing over the
// colons of an IPv6 address.
func mountNIDEnd(s string) int {
	start := 0
	if addr, _, ok := strings.Cut(s, "@"); ok {
		if _, err := netip.ParseAddr(strings.TrimSpace(addr)); err == nil {
			start = len(addr)
		}
	}
	if i := strings.IndexAny(s[start:], ",:"); i >= 0 {
		return start + i
	}
	return len(s)
}
