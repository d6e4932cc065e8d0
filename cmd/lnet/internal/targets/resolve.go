package targets

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/exit"
	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/internal/parallel"
	"github.com/lnetgo/lnetgo/wire"
)

// atOnce bounds the queries that a name server gets from us at one time.
const atOnce = 64

type lookupFunc func(ctx context.Context, network, host string) ([]netip.Addr, error)

// Resolve gives each name its address, within the timeout, and drops repeated targets.
// It asks for each name once, and fails if any has no address or several.
func (l *List) Resolve(ctx context.Context, timeout time.Duration) error {
	return l.resolve(ctx, timeout, net.DefaultResolver.LookupNetIP)
}

type answer struct {
	addrs []netip.Addr
	err   error
}

func (l *List) resolve(ctx context.Context, timeout time.Duration, lookup lookupFunc) error {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("no answer came within %v; check the name server, or raise --timeout", timeout))
	defer cancel()
	answers := map[string]*answer{}
	var names []string
	for _, t := range l.Targets {
		if t.Name != "" && answers[t.Name] == nil {
			names, answers[t.Name] = append(names, t.Name), new(answer)
		}
	}
	parallel.Each(names, atOnce, func(_ int, name string) {
		a := answers[name]
		if a.err = ctx.Err(); a.err == nil {
			a.addrs, a.err = lookup(ctx, "ip", name)
		}
		if a.err != nil && ctx.Err() != nil {
			a.err = context.Cause(ctx)
		}
	})

	var failures []error
	for i := range l.Targets {
		if t := &l.Targets[i]; t.Name != "" {
			if err := t.take(answers[t.Name]); err != nil {
				failures = append(failures, err)
			}
		}
	}
	if len(failures) > 1 {
		return fmt.Errorf("%w; %d names failed in all", failures[0], len(failures))
	} else if len(failures) == 1 {
		return failures[0]
	}
	seen := map[wire.ProcessID]bool{}
	l.Targets = slices.DeleteFunc(l.Targets, func(t Target) bool {
		repeated := seen[t.ProcessID]
		seen[t.ProcessID] = true
		return repeated
	})
	return nil
}

// take prefers IPv4, as LNet does. Only tcp networks carry IPv6.
func (t *Target) take(a *answer) error {
	name, network := t.where+"the name "+escape.Quote(t.Name), t.NID.Net()
	if failed, ok := errors.AsType[*net.DNSError](a.err); ok && failed.IsNotFound {
		return exit.Usagef("%s has no address: the host is unknown", name)
	} else if a.err != nil {
		return exit.With(exit.Failure, fmt.Errorf("%s could not be resolved: %s", name, escape.Line(a.err.Error())))
	}
	var v4, v6 []netip.Addr
	for _, addr := range a.addrs {
		if addr = addr.Unmap(); addr.Is4() {
			v4 = append(v4, addr)
		} else if !addr.IsLinkLocalUnicast() {
			v6 = append(v6, addr)
		}
	}
	addrs := v4
	if v4 == nil && network.Type() == wire.TCP {
		addrs = v6
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	switch addrs = slices.Compact(addrs); len(addrs) {
	case 0:
		return exit.Usagef("%s has no address that %s can use", name, network)
	case 1:
		t.NID = wire.NIDFromAddr(network, addrs[0])
		return nil
	}
	return exit.Usagef("%s has several addresses, %v; write the one that is on %s", name, addrs[:min(len(addrs), 8)], network)
}
