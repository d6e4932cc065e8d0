package clientnode

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

var (
	// nidText takes each address whole, with the colons of IPv6.
	nidText  = regexp.MustCompile(`(^|[,:])([^@]*)@(\w+)`)
	hostName = regexp.MustCompile(`^[\w.-]*[A-Za-z][\w.-]*$`)
)

// Resolve replaces the host names in a mount source, such as mds01@tcp:/scratch,
// with their IPv4 addresses.
func Resolve(ctx context.Context, source string) (string, error) {
	servers, _, _ := strings.Cut(source, ":/")
	for _, at := range slices.Backward(nidText.FindAllStringSubmatchIndex(servers, -1)) {
		name, network := servers[at[4]:at[5]], strings.TrimRight(servers[at[6]:at[7]], "0123456789")
		if !hostName.MatchString(name) || network != "tcp" && network != "o2ib" {
			continue
		}
		addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip4", name)
		if err != nil {
			return "", err
		}
		slices.SortFunc(addrs, netip.Addr.Compare)
		if addrs = slices.Compact(addrs); len(addrs) != 1 {
			return "", fmt.Errorf("%s has several addresses, %v: write one of them instead", name, addrs)
		}
		source = source[:at[4]] + addrs[0].Unmap().String() + source[at[5]:]
	}
	return source, nil
}
