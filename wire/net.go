package wire

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
)

// NetType says which network driver (LND) carries a network.
type NetType uint8

// The network types that have a name in Lustre.
const (
	TCP   NetType = 2
	O2IB  NetType = 5
	Lo    NetType = 9
	GNI   NetType = 13
	GIP   NetType = 14
	PTLF  NetType = 15
	KFI   NetType = 16
	EFA   NetType = 18
	BXI3F NetType = 19

	anyNetType NetType = 0xff
)

// addrKind is how the addresses of a network type are written.
type addrKind uint8

const (
	addrUnknown addrKind = iota
	addrNumber
	addrIPv4
	addrIP // IPv4 or IPv6
)

var netTypes = [256]struct {
	name string
	addr addrKind
}{
	TCP: {"tcp", addrIP}, O2IB: {"o2ib", addrIP}, Lo: {"lo", addrNumber},
	GNI: {"gni", addrNumber}, GIP: {"gip", addrIPv4}, PTLF: {"ptlf", addrNumber},
	KFI: {"kfi", addrNumber}, EFA: {"efa", addrIP}, BXI3F: {"bxi3f", addrNumber},
}

func (t NetType) hasIP() bool { return netTypes[t].addr >= addrIPv4 }

// String returns the name of the type, such as "tcp".
func (t NetType) String() string {
	if name := netTypes[t].name; name != "" {
		return name
	}
	return "<" + strconv.Itoa(int(t)) + ">"
}

// Net names one network, such as tcp or o2ib1: the type in bits 16-23 and the
// number in bits 0-15. The zero Net is invalid.
type Net uint32

// MakeNet returns network number num of type t.
func MakeNet(t NetType, num uint16) Net { return Net(t)<<16 | Net(num) }

// ParseNet reads a network name such as "tcp" or "o2ib1". Letter case and
// surrounding spaces do not matter.
func ParseNet(s string) (Net, error) {
	n, err := parseNet(s)
	if err != nil {
		return 0, fmt.Errorf("invalid network %s: %w", escape.Quote(s), err)
	}
	return n, nil
}

// MustParseNet is ParseNet for constants: it panics on an error.
func MustParseNet(s string) Net { return must(ParseNet(s)) }

func parseNet(s string) (Net, error) {
	t, rest, err := cutNetType(s)
	if err != nil {
		return 0, err
	}
	if rest == "" {
		return MakeNet(t, 0), nil
	}
	num, err := strconv.ParseUint(rest, 10, 16)
	if err != nil {
		return 0, fmt.Errorf("%s is not a network number; write 0 to 65535, as in %s1", escape.Quote(rest), t)
	}
	if t == Lo && num != 0 {
		return 0, errors.New("the loopback network has no number; write lo")
	}
	return MakeNet(t, uint16(num)), nil
}

// cutNetType splits a network name into its type and what follows.
func cutNetType(s string) (NetType, string, error) {
	s = strings.ToLower(strings.TrimSpace(s))
	if s == "" {
		return 0, "", errors.New("the network name is missing; write one such as tcp or o2ib1")
	}
	for t := TCP; t <= BXI3F; t++ {
		if name := netTypes[t].name; name != "" && strings.HasPrefix(s, name) {
			return t, s[len(name):], nil
		}
	}
	return 0, "", fmt.Errorf("unknown network type %s; write tcp or o2ib, with a number if it is not 0", escape.Quote(s))
}

// Type returns the network's type.
func (n Net) Type() NetType { return NetType(n >> 16) }

// Num returns the network's number.
func (n Net) Num() uint16 { return uint16(n) }

// IsValid reports whether n has a type.
func (n Net) IsValid() bool { return n.Type() != 0 }

// String returns the name as Lustre prints it: network 0 has no number.
func (n Net) String() string { return string(n.appendName(make([]byte, 0, 16))) }

func (n Net) appendName(b []byte) []byte {
	name := netTypes[n.Type()].name
	if name == "" {
		return fmt.Appendf(b, "<%d:%d>", uint8(n.Type()), n.Num())
	}
	b = append(b, name...)
	if n.Num() != 0 {
		b = strconv.AppendUint(b, uint64(n.Num()), 10)
	}
	return b
}

// AppendText appends the name to b; the zero Net appends nothing.
func (n Net) AppendText(b []byte) ([]byte, error) {
	if n == 0 {
		return b, nil
	}
	return n.appendName(b), nil
}

// MarshalText returns the name; the zero Net gives empty text.
func (n Net) MarshalText() ([]byte, error) { return n.AppendText([]byte{}) }

// UnmarshalText reads what MarshalText writes, and whatever ParseNet reads.
func (n *Net) UnmarshalText(text []byte) error {
	s := string(text)
	if unnamed, ok := parseUnnamedNet(s); ok || s == "" {
		*n = unnamed
		return nil
	}
	return assign(n, ParseNet, s)
}

// parseUnnamedNet reads "<TYPE:NUM>", the form of a type that has no name.
func parseUnnamedNet(s string) (Net, bool) {
	s, opened := strings.CutPrefix(s, "<")
	s, closed := strings.CutSuffix(s, ">")
	if !opened || !closed {
		return 0, false
	}
	typeText, numText, _ := strings.Cut(s, ":")
	t, typeErr := strconv.ParseUint(typeText, 10, 8)
	num, numErr := strconv.ParseUint(numText, 10, 16)
	if typeErr != nil || numErr != nil {
		return 0, false
	}
	return MakeNet(NetType(t), uint16(num)), true
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// assign parses s into *dst, which an error leaves as it was.
func assign[T any](dst *T, parse func(string) (T, error), s string) error {
	v, err := parse(s)
	if err == nil {
		*dst = v
	}
	return err
}
