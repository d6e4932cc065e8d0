package wire

import (
	"errors"
	"fmt"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
)

// NIDList is a set of NIDs in Lustre's list syntax. Its items, separated by
// spaces or commas, look like these:
//
//	192.0.2.1@tcp
//	10.0.[1-3,7].*@tcp1
//	10.1.0.0/16@o2ib
//	fd00::/64@tcp
//	[2-64/2]@gni
//	*@o2ib1
//
// The zero NIDList is empty. A NIDList never changes, so it may be shared.
type NIDList struct {
	text  string
	items []listItem
}

type listItem struct {
	net   Net
	addrs addrRange
}

// ParseNIDList reads a list. An item without "@" is on the tcp network, as in
// ParseNID, and blank text gives the empty list.
func ParseNIDList(s string) (NIDList, error) {
	texts := splitItems(s)
	list := NIDList{text: strings.Join(texts, " ")}
	for _, text := range texts {
		item, err := parseListItem(text)
		if err != nil {
			kind := "NID"
			if strings.ContainsAny(text, "*[/") {
				kind = "NID range"
			}
			return NIDList{}, fmt.Errorf("invalid %s %s: %w", kind, escape.Quote(text), err)
		}
		list.items = append(list.items, item)
	}
	return list, nil
}

// MustParseNIDList is ParseNIDList for constants: it panics on an error.
func MustParseNIDList(s string) NIDList { return must(ParseNIDList(s)) }

func parseListItem(s string) (item listItem, err error) {
	addrText, netText, hasNet := strings.Cut(s, "@")
	if !hasNet {
		if s == "*" {
			return item, errors.New("the network is missing; write *@NETWORK, as in *@tcp")
		}
		netText = TCP.String()
	}
	if item.net, err = parseNet(netText); err != nil {
		return item, err
	}
	if item.net.Type() == Lo {
		addrText = "0"
	}
	item.addrs, err = parseAddrRange(addrText, item.net.Type())
	return item, err
}

// IsEmpty reports whether the list has no items.
func (l NIDList) IsEmpty() bool { return len(l.items) == 0 }

// Contains reports whether n is in the list. It does not allocate.
func (l NIDList) Contains(n NID) bool {
	for i := range l.items {
		if item := &l.items[i]; item.net == n.Net() && item.addrs.contains(n) {
			return true
		}
	}
	return false
}

// Expand returns each NID of the list once, in the order written. If the items
// add up to more than limit NIDs it fails at once, without expanding any.
func (l NIDList) Expand(limit int) ([]NID, error) {
	total := 0.0
	for i := range l.items {
		total += l.items[i].addrs.count()
	}
	if total > float64(limit) {
		return nil, fmt.Errorf("the NID range %s has %.12g NIDs, over the limit of %d; narrow it", escape.Quote(l.text), total, limit)
	}
	var nids []NID
	seen := map[NID]bool{}
	for _, item := range l.items {
		for nid := range item.addrs.nids(item.net) {
			if !seen[nid] {
				seen[nid] = true
				nids = append(nids, nid)
			}
		}
	}
	return nids, nil
}

// String returns the items as written, in lower case and separated by spaces.
func (l NIDList) String() string { return l.text }

// MarshalText returns what String does.
func (l NIDList) MarshalText() ([]byte, error) { return []byte(l.text), nil }

// UnmarshalText reads what ParseNIDList does.
func (l *NIDList) UnmarshalText(text []byte) error { return assign(l, ParseNIDList, string(text)) }
