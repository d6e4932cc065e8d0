package doctor_test

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/doctor"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
)

// The kernel judges our reading of each ruleset: it must refuse what we say is blocked.
func TestFirewallAgreesWithTheKernel(t *testing.T) {
	t.Parallel()
	a, b := nstest.Pair(t)
	listenAndSay(t, a, "")
	a.Sysctl(t, "net.ipv4.icmp_ratelimit", "0")
	const zones = `chain open { tcp dport 988 accept; }; chain shut { tcp dport 22 accept; }; chain back { tcp dport 988 return; reject; };`
	for rules, blocked := range map[string]bool{
		"tcp dport 988 reject":                                       true,
		"tcp dport != 22 reject":                                     true,
		"tcp dport { 22, 900-999 } counter reject":                   true,
		"tcp dport { 22, 989-999 } reject":                           false,
		"udp dport 988 reject; ip6 saddr ::/0 reject":                false,
		"ct state established,related accept; iif lo accept; reject": true,
		"ct state new,established accept; reject":                    false,
		`iifname "eth*" accept; reject`:                              false,
		`iifname "ib0" accept; reject`:                               true,
		"ip saddr 10.0.0.0/30 accept; reject":                        false,
		"ip saddr { 10.9.0.0/16, 10.0.0.3 } accept; reject":          true,
		"ip daddr 10.0.0.1 meta l4proto tcp reject":                  true,
		"jump open; reject":                                          false,
		"jump shut; reject":                                          true,
		"jump back":                                                  false,
		"goto shut; reject":                                          false,
		`iifname vmap { "eth0" : jump open }; reject`:                false,
		`iifname vmap { "eth1" : jump open }; reject`:                true,
		"meta mark 0 accept; reject":                                 false, // these two we cannot read
		"meta mark 5 reject":                                         false,
	} {
		a.Nft(t, "flush ruleset\ntable inet t { "+zones+" chain in { type filter hook input priority 0; "+rules+"; }; }")
		conn, err := b.Dial(context.Background(), "tcp", "10.0.0.1:988")
		if err == nil {
			_ = conn.Close()
		}
		ours := doctor.FirewallBlocks([]byte(a.Run(t, strings.Fields("nft --json list ruleset")...)))
		if refused := errors.Is(err, syscall.ECONNREFUSED); ours != blocked || refused != blocked {
			t.Errorf("%s: we say blocked is %v, and the dial gave %v", rules, ours, err)
		}
	}
	a.Nft(t, "flush ruleset\ntable ip t { chain in { type filter hook input priority 0; policy drop; }; }")
	if !doctor.FirewallBlocks([]byte(a.Run(t, strings.Fields("nft --json list ruleset")...))) {
		t.Error("a policy of drop blocks nothing")
	}
}
