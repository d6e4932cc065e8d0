package targets

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/wire"
)

const maxNameLength = 253 // DNS's limit

var (
	nameSyntax = regexp.MustCompile(`^[\w.\[\], -]+$`)
	// A name has a letter, which tells it from an address, unless that is in hexadecimal.
	numberSyntax = regexp.MustCompile(`^(0[xX][[:xdigit:]]+|[^A-Za-z])*$`)
	// An address, a range or a subnet has at least a digit or a star, and no other letters than those of hexadecimal.
	addressSyntax = regexp.MustCompile(`^[[:xdigit:]xXU.:*/\[\], -]*[\d*:][[:xdigit:]xXU.:*/\[\], -]*$`)
	spacedAt      = regexp.MustCompile(`\s*@\s*`)
	spacedEquals  = regexp.MustCompile(`\s*=\s*`)
)

func isName(host string) bool { return nameSyntax.MatchString(host) && !numberSyntax.MatchString(host) }

type item struct {
	text       string
	afterComma bool
}

// split cuts text at the commas, spaces and colons that lie outside brackets and
// outside IPv6 addresses.
func split(text string) (items []item) {
	text = spacedAt.ReplaceAllString(text, "@") + " "
	start, depth, afterComma, inIPv6 := 0, 0, false, startsIPv6(text)
	for i, c := range text {
		switch {
		case c == '[':
			depth++
		case c == ']':
			depth--
		case c == '@':
			inIPv6 = false
		case depth > 0 && i < len(text)-1, c == ':' && inIPv6:
		case strings.ContainsRune(",: \t\n", c):
			if start < i {
				items, afterComma = append(items, item{text[start:i], afterComma}), false
			}
			start, afterComma, inIPv6 = i+1, afterComma || c == ',', startsIPv6(text[i+1:])
		}
	}
	return items
}

// startsIPv6 reports whether text starts with an IPv6 address or prefix, or a PID and one.
func startsIPv6(text string) bool {
	const longest = 64
	text = text[:min(len(text), longest)]
	if end := strings.IndexAny(text, "@/, \t\n"); end >= 0 {
		text = text[:end]
	}
	addr, err := netip.ParseAddr(text[strings.IndexByte(text, '-')+1:])
	return err == nil && addr.Is6()
}

// ExpandNames expands a list of hosts as Slurm and pdsh write it, such as
// "a,r[1-2]n[08-10,12]". It refuses one of more than most names before it builds them.
func ExpandNames(list string, most int) (hosts []string, _ error) {
	names := []string{""}
	for rest := list + ","; rest != ""; {
		at := strings.IndexAny(rest, ",[]")
		suffixes, text, mark := []string{""}, rest[:at], rest[at]
		if rest = rest[at+1:]; mark != ',' {
			ranges, after, closed := strings.Cut(rest, "]")
			var err error
			if !closed || mark == ']' {
				return nil, fmt.Errorf("%s has unmatched brackets", escape.Quote(list))
			} else if suffixes, err = expandRanges(ranges, most); err != nil {
				return nil, fmt.Errorf("%s: %w", escape.Quote(list), err)
			}
			rest = after
		}
		if len(hosts)+len(names)*len(suffixes) > most {
			return nil, fmt.Errorf("%s: %w", escape.Quote(list), errTooMany)
		} else if len(names[0])+len(text) > maxNameLength {
			return nil, fmt.Errorf("%s is too long for a host name", escape.Quote(list))
		}
		var longer []string
		for _, name := range names {
			for _, suffix := range suffixes {
				longer = append(longer, name+text+suffix)
			}
		}
		if names = longer; mark == ',' {
			if names[0] == "" {
				return nil, fmt.Errorf("%s has an empty name", escape.Quote(list))
			}
			hosts, names = append(hosts, names...), []string{""}
		}
	}
	return hosts, nil
}

// expandRanges keeps the width of each range's first number, so 08-10 has leading zeros.
func expandRanges(ranges string, most int) (numbers []string, _ error) {
	for item := range strings.SplitSeq(strings.ReplaceAll(ranges, " ", ""), ",") {
		first, last, ranged := strings.Cut(item, "-")
		if !ranged {
			last = first
		}
		low, lowErr := strconv.ParseUint(first, 10, 32)
		high, highErr := strconv.ParseUint(last, 10, 32)
		if lowErr != nil || highErr != nil || low > high || len(first) > 10 {
			return nil, fmt.Errorf("%s is a bad range; write one as in [01-16,20], the lower number first", escape.Quote(item))
		} else if uint64(len(numbers))+high-low >= uint64(most) {
			return nil, errTooMany
		}
		for n := low; n <= high; n++ {
			numbers = append(numbers, fmt.Sprintf("%0*d", len(first), n))
		}
	}
	return numbers, nil
}

// A Route is a network and its gateways, as --route gives them.
type Route struct {
	Net      wire.Net
	Gateways List
}

// ParseRoutes reads NET=GATEWAYS, or several with commas between them.
func ParseRoutes(text string) (routes []*Route, err error) {
	for _, item := range split(spacedEquals.ReplaceAllString(text, "= ")) {
		if name, isNet := strings.CutSuffix(item.text, "="); isNet {
			routes = append(routes, new(Route))
			routes[len(routes)-1].Net, err = wire.ParseNet(name)
		} else if len(routes) > 0 {
			err = routes[len(routes)-1].Gateways.Add(item.text)
		} else {
			break
		}
		if err != nil {
			return nil, err
		}
	}
	if len(routes) == 0 || slices.ContainsFunc(routes, func(r *Route) bool { return r.Gateways.Targets == nil }) {
		return nil, errors.New("write NET=GATEWAY, such as o2ib=192.0.2.1@tcp")
	}
	return routes, nil
}
