package doctor_test

import (
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
)

// The hosts have no RDMA device.
func TestRoCEInSoftware(t *testing.T) {
	const peer, note = "10.0.0.2@o2ib", "warn no-rdma-device"
	pair := func(t *testing.T, serve bool) (a, b *nstest.Host) {
		if a, b = nstest.Pair(t); serve {
			root(b.Launcher).serve(t, "--nid "+peer)
		}
		return a, b
	}
	together(t, map[string]func(*testing.T){
		"Healthy": func(t *testing.T) {
			a, _ := pair(t, true)
			u := root(a.Launcher)
			u.doctor(t, ample+peer).want(t, 0, note, `a kernel mount on this host would`, `^ok buffer`, `^ok large`)
			u.doctor(t, ample+"--verbs xdp "+peer).want(t, 0, "note no-rdma-device", `--verbs xdp`)
			u.doctor(t, ample+"--verbs kernel "+peer).want(t, 3, "fail no-rdma-device", `rdma link add`)
		},
		"NotForATCPTarget": func(t *testing.T) {
			a, b := pair(t, false)
			root(b.Launcher).serve(t, "--nid 10.0.0.2@tcp,"+peer)
			b.Firewall(t, "udp dport 4791 drop")
			root(a.Launcher).doctor(t, ample+"10.0.0.2@tcp").want(t, 0, "", `^skip rail: `+peer+`: this host has no RDMA device`)
		},
		"NoRoCE": func(t *testing.T) {
			a, _ := pair(t, false)
			root(a.Launcher).doctor(t, ample+peer).want(t, 1, "fail likely no-roce, "+note, `refuses UDP port 4791`)
			root(a.Launcher).wantPing(t, peer, 1, `no RoCE v2 on that address`)
		},
		"HostDown": func(t *testing.T) {
			a, _ := pair(t, false)
			root(a.Launcher).doctor(t, ample+"10.0.0.9@o2ib").want(t, 1, "fail likely host-down, "+note)
			root(a.Launcher).doctor(t, ample+"10.9.0.9@o2ib").want(t, 1, "fail no-route")
		},
		"PeersFirewall": func(t *testing.T) {
			a, b := pair(t, true)
			b.Firewall(t, "udp dport 4791 drop")
			root(a.Launcher).doctor(t, short+peer).want(t, 1, "fail likely firewall-drops, "+note, `allow UDP port 4791`)
		},
		"OurStatefulFirewall": func(t *testing.T) {
			a, _ := pair(t, true)
			a.Firewall(t, "tcp dport 22 accept", "meta l4proto udp drop")
			root(a.Launcher).doctor(t, short+peer).want(t, 1, "fail likely firewall-drops, "+note, `this host's firewall drops RoCE`)
		},
		"MTU": func(t *testing.T) {
			a, _ := pair(t, true)
			a.IP(t, "link set eth0 mtu 9000")
			root(a.Launcher).doctor(t, ample+peer).want(t, 1, "fail mtu-mismatch, "+note, `the same MTU`)
		},
		"NAT": func(t *testing.T) {
			gateway, _ := pair(t, true)
			container := gateway.Lab().Host(t, "container")
			inner, outer := nstest.Cable(t, container, gateway)
			inner.AddAddress(t, "172.17.0.2/16")
			outer.AddAddress(t, "172.17.0.1/16")
			container.IP(t, "route add default via 172.17.0.1")
			gateway.Sysctl(t, "net.ipv4.ip_forward", "1")
			gateway.Nft(t, "table ip nat { chain out { type nat hook postrouting priority 100; oifname eth0 masquerade; }; }")
			root(container.Launcher).doctor(t, short+peer).want(t, 1, "fail likely nat, "+note, `RoCE's checksum`)
		},
	})
}
