package doctor_test

import (
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
)

func TestPaths(t *testing.T) {
	t.Parallel()
	together(t, map[string]func(*testing.T){
		"NAT": throughNAT, "MTU": mtuMismatch, "DeadRail": deadRail, "ListedNIDs": listedNIDs,
		"SharedSubnet": sharedSubnet, "WrongInterface": wrongInterface,
		"GatewayDown": gatewayDown, "NotForwarding": notForwarding, "Asymmetric": asymmetric, "NoWayBack": noWayBack,
	})
}

// network is two switches, 10.0.0.0/24 and 10.1.0.0/24.
type network struct {
	lab       *nstest.Lab
	near, far *nstest.Switch
}

func newNetwork(t *testing.T) network {
	lab := nstest.New(t)
	return network{lab, lab.Switch(t), lab.Switch(t)}
}

// host has an interface for each address, on the switch of its subnet.
func (n network) host(t *testing.T, name string, addresses ...string) (*nstest.Host, []*nstest.Port) {
	h := n.lab.Host(t, name)
	var ports []*nstest.Port
	for _, address := range addresses {
		sw := n.far
		if strings.HasPrefix(address, "10.0.") {
			sw = n.near
		}
		ports = append(ports, h.Plug(t, sw, address+"/24"))
	}
	return h, ports
}

// a -- near -- nat -- far -- b
func throughNAT(t *testing.T) {
	n := newNetwork(t)
	a, _ := n.host(t, "a", "10.0.0.1")
	nat, _ := n.host(t, "nat", "10.0.0.9", "10.1.0.9")
	b, far := n.host(t, "b", "10.1.0.2")
	a.IP(t, "route add default via 10.0.0.9")
	nat.Sysctl(t, "net.ipv4.ip_forward", "1")
	translate := func(how string) {
		nat.Nft(t, "flush ruleset\ntable ip nat { chain out { type nat hook postrouting priority 100; meta l4proto tcp masquerade "+how+"; }; }")
	}
	translate("")
	server := root(b.Launcher).serve(t, "")
	root(a.Launcher).doctor(t, ample+"10.1.0.2@tcp").want(t, 1, "fail nat", `IP gateway 10.0.0.9`, `^fail HELLO`)
	root(a.Launcher).wantPing(t, ample+"10.1.0.2@tcp", 1, `NAT is on the path`)
	server.Stop(t)

	// A peer that believes our HELLO leaves only the addresses as evidence.
	far[0].AddAddress(t, "192.0.2.2/24")
	nat.IP(t, "route add 192.0.2.0/24 dev eth1")
	root(b.Launcher).serve(t, "--allow-nat --nid 192.0.2.2@tcp")
	root(a.Launcher).doctor(t, ample+"192.0.2.2@tcp").want(t, 0, "warn likely nat", `cannot dial back`)

	translate("to :20000-30000")
	root(a.Launcher).doctor(t, ample+"192.0.2.2@tcp").want(t, 1, "fail likely nat", `moves our source port above 1023`)
}

// The hosts have jumbo frames, and the second switch does not.
func mtuMismatch(t *testing.T) {
	n := newNetwork(t)
	a, ours := n.host(t, "a", "10.0.0.1", "10.1.0.1")
	b, theirs := n.host(t, "b", "10.0.0.2", "10.1.0.2")
	for _, port := range append(ours, theirs...) {
		port.SetMTU(t, 9000)
	}
	theirs[1].Outer.SetMTU(t, 1500)
	sendWholePackets(t, a, "eth1")
	root(b.Launcher).serve(t, "--nid 10.0.0.2@tcp,10.1.0.2@tcp")
	root(a.Launcher).doctor(t, short+peer).want(t, 1, "fail likely mtu-mismatch",
		`^ok rail: 10.1.0.1@tcp to 10.1.0.2@tcp`, `^ok large: .*10.0.0.2@tcp`, `^fail large: .*10.1.0.2@tcp`, `ping -M do -s 8972 10.1.0.2`)
}

// sendWholePackets turns segmentation offload off, which a virtual switch lets
// through whatever its MTU.
func sendWholePackets(t *testing.T, h *nstest.Host, nic string) {
	h.IP(t, "link set "+nic+" gso_max_segs 1")
}

func deadRail(t *testing.T) {
	n := newNetwork(t)
	a, _ := n.host(t, "a", "10.0.0.1", "10.1.0.1")
	b, ports := n.host(t, "b", "10.0.0.2", "10.1.0.2")
	root(b.Launcher).serve(t, "--nid 10.0.0.2@tcp,10.1.0.2@tcp1")
	ports[1].Detach(t)
	root(a.Launcher).doctor(t, ample+peer).want(t, 1, "fail dead-rail", `^ok rail: .*10.0.0.2@tcp`, `^fail rail: 10.1.0.1@tcp1 to 10.1.0.2@tcp1`, `^ok large`)
	root(a.Launcher).doctor(t, ample+"--nid 10.0.0.1@tcp "+peer).want(t, 0, "", `^skip rail: 10.1.0.2@tcp1`)
	ports[1].Outer.Down(t)
	awaitState(t, a.Launcher, lnetPath(t)+" ping -c 1 "+ample+peer, `\[down\]`)
	root(a.Launcher).doctor(t, ample+peer).want(t, 1, "fail dead-rail", `the peer reports it down`)
}

// The peer lists a loopback address, one of a fabric that we are not on, and one
// that a third host has on our side.
func listedNIDs(t *testing.T) {
	n := newNetwork(t)
	a, _ := n.host(t, "a", "10.0.0.1", "10.1.0.1")
	b, _ := n.host(t, "b", "10.0.0.2")
	b.Plug(t, n.lab.Switch(t), "10.1.0.2/24", "10.7.0.2/24")
	c, _ := n.host(t, "c", "10.1.0.2")
	a.IP(t, "route add default via 10.0.0.2")
	root(c.Launcher).serve(t, "--nid 10.1.0.2@tcp1")
	root(b.Launcher).serve(t, "--nid 10.0.0.2@tcp,10.1.0.2@tcp1,127.0.0.1@tcp2,10.7.0.2@tcp7")
	root(a.Launcher).doctor(t, ample+peer).want(t, 1, "fail bad-nid-list, warn bad-nid-list",
		`lists 127.0.0.1@tcp2, which`, `^skip rail: 10.7.0.2@tcp7`, `lists 10.1.0.2@tcp1, but another node`)
}

func sharedSubnet(t *testing.T) {
	n := newNetwork(t)
	a, _ := n.host(t, "a", "10.0.0.1", "10.0.0.11")
	b, _ := n.host(t, "b", "10.0.0.2")
	a.Sysctl(t, "net.ipv4.conf.all.rp_filter", "2")
	root(b.Launcher).serve(t, "")
	const cure = "ip rule add from 10.0.0.11 table 101; ip route add 10.0.0.0/24 dev eth1 table 101"
	for _, words := range []string{peer, "--networks tcp(eth0,eth1)", "--networks tcp(eth1) " + peer} {
		root(a.Launcher).doctor(t, ample+words).want(t, 0, "warn shared-subnet", `eth1 and eth0 are both in 10.0.0.0/24`, cure)
	}
	a.Sh(t, cure)
	root(a.Launcher).doctor(t, ample+"--networks tcp(eth0,eth1) "+peer).want(t, 0, "", `^ok rail: 10.0.0.11@tcp to`)
}

func wrongInterface(t *testing.T) {
	n := newNetwork(t)
	a, _ := n.host(t, "a", "10.0.0.1", "10.1.0.1")
	b, _ := n.host(t, "b", "10.0.0.2")
	root(b.Launcher).serve(t, "")
	const words = "--networks tcp(eth1) " + peer
	root(a.Launcher).doctor(t, short+words).want(t, 1, "fail likely wrong-interface", `uses eth1 \(10.1.0.1\), but IP routing reaches 10.0.0.2 by eth0`)
	root(a.Launcher).wantPing(t, "--timeout 1s "+words, 1, `likely the wrong interface`)
	b.IP(t, "route add 10.1.0.0/24 via 10.0.0.1")
	root(a.Launcher).doctor(t, ample+words).want(t, 0, "warn wrong-interface")
}

// routed is a client on tcp and a server on tcp1, with gateways 8 and 9 between.
type routed struct {
	network
	client, server user
	gateways       map[string]user
}

const farPeer, by8, by9 = "10.1.0.2@tcp1", "--route tcp1=10.0.0.8@tcp ", "--route tcp1=10.0.0.9@tcp "

func newRouted(t *testing.T) routed {
	n := newNetwork(t)
	on := func(name string, addresses ...string) user {
		h, _ := n.host(t, name, addresses...)
		return root(h.Launcher)
	}
	return routed{n, on("client", "10.0.0.1"), on("server", "10.1.0.2"), map[string]user{
		"8": on("g8", "10.0.0.8", "10.1.0.8"), "9": on("g9", "10.0.0.9", "10.1.0.9"),
	}}
}

func (r routed) startGateway(t *testing.T, number, flags string) {
	r.gateways[number].serve(t, flags+" --nid 10.0.0."+number+"@tcp,10.1.0."+number+"@tcp1")
}

func (r routed) startServer(t *testing.T, gateway string) {
	r.server.serve(t, "--nid "+farPeer+" --route tcp=10.1.0."+gateway+"@tcp1")
}

func gatewayDown(t *testing.T) {
	r := newRouted(t)
	r.startGateway(t, "8", "--forward")
	r.startServer(t, "8")
	r.client.doctor(t, ample+by8+farPeer).want(t, 0, "", `^ok gateway: 10.0.0.8@tcp is a router`, `^ok ping: answered through 10.0.0.8@tcp`, `^ok large`)
	r.client.doctor(t, ample+by9+farPeer).want(t, 1, "fail gateway-down", `gateway 10.0.0.9@tcp cannot be reached: likely LNet is not running`)
	r.client.doctor(t, ample+by9+by8+farPeer).want(t, 1, "fail gateway-down", `^ok ping: answered through 10.0.0.8@tcp`)
	r.client.wantPing(t, ample+by9+farPeer, 1, `10.0.0.9`)
	r.client.doctor(t, ample+by8+"10.1.0.8@tcp1").want(t, 0, "", `10.1.0.8@tcp1 is the gateway's own NID`, `^skip rail: 10.1.0.8@tcp1`, `^ok large`)
}

func notForwarding(t *testing.T) {
	r := newRouted(t)
	r.startGateway(t, "8", "")
	r.client.doctor(t, ample+by8+farPeer).want(t, 1, "fail not-forwarding", `routing is off`)
	r.client.wantPing(t, "-c 2 --timeout 2s "+by8+farPeer, 1, `not forwarding`)
}

// newAsymmetric puts a second router before the server, whose route back is by
// gateway 9 alone. A server of ours would answer by the way that the ping came.
func newAsymmetric(t *testing.T) routed {
	r := newRouted(t)
	inner, _ := r.host(t, "inner", "10.1.0.7")
	root(inner.Launcher).serve(t, "--forward --nid 10.1.0.7@tcp1,10.1.0.7@tcp2")
	for number, gateway := range r.gateways {
		gateway.serve(t, "--forward --route tcp1=10.1.0.7@tcp2 --nid 10.0.0."+number+"@tcp,10.1.0."+number+"@tcp2")
	}
	root(inner.Launcher).start(t, "route add --net tcp --gateway 10.1.0.9@tcp2").Succeed(t)
	r.startServer(t, "7")
	return r
}

func asymmetric(t *testing.T) {
	newAsymmetric(t).client.doctor(t, ample+by8+by9+farPeer).want(t, 0, "warn asymmetric-route",
		`^warn ping: went through 10.0.0.8@tcp, and came back through 10.0.0.9@tcp`, `^ok ping: answered through 10.0.0.9@tcp`)
}

func noWayBack(t *testing.T) {
	newAsymmetric(t).client.doctor(t, short+by8+farPeer).want(t, 1, "fail likely no-way-back", `replies through a gateway that we do not use`)
}
