package rdma

import (
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// TestBondOnSoftRoCE has two nodes on one bond, whose two interfaces each have a
// device. Soft-RoCE takes no packet that a bond has received, so both are in one guest.
//
//	10.0.0.1, 10.0.0.2 -- bond0 -+- eth0 (rxe0)
//	                             +- eth1 (rxe1)
func TestBondOnSoftRoCE(t *testing.T) {
	if vmtest.Name() != "" {
		failBondOver(onDevices(t))
		return
	}
	lab := nstest.New(t)
	g, fabric := vmtest.Boot(t, lab, "bonded"), lab.Switch(t)
	for _, nic := range []string{"eth0", "eth1"} {
		g.Plug(t, fabric)
		g.SoftRoCE(t, nic)
	}
	g.Sh(t, `modprobe bonding max_bonds=0
ip link add bond0 mtu 9000 type bond mode active-backup miimon 100
for nic in eth0 eth1; do ip link set $nic down; ip link set $nic master bond0; done
ip link set bond0 up
ip address add 10.0.0.1/24 dev bond0
ip address add 10.0.0.2/24 dev bond0`)
	g.Test(t, testproc.OnlyThis(t))
}

func failBondOver(r *rig) {
	const portal = 20
	start := func(nid wire.NID) (node *transport.Node, memory []byte) {
		testproc.Eventually(r, func() (err error) { // The devices learn of the addresses a little later.
			node, err = transport.New(r.Context(), transport.Config{Interfaces: []transport.Interface{{NID: nid, Driver: new(Driver)}}, Listen: true})
			return err
		})
		r.Cleanup(func() { _ = node.Close() })
		m, err := node.Alloc(wire.MTU)
		r.must(err)
		return node, m.Bytes()
	}
	client, source := start(nidA)
	server, sink := start(nidB)
	_, err := server.Attach(transport.Buffer{Portal: portal, Data: sink, Options: transport.OpPut | transport.ManageRemote})
	r.must(err)

	for i, step := range []struct{ command, device string }{
		{"true", "rxe0"},
		{"ip link set bond0 type bond active_slave eth1", "rxe1"},
		{"ip link set eth1 down", "rxe0"},
	} {
		r.sh(step.command)
		payload := pattern(wire.MTU - i)
		copy(source, payload)
		testproc.Eventually(r, func() error {
			if listeners := listenersOn(step.device); listeners != 2 {
				return fmt.Errorf("%s has %d listeners", step.device, listeners)
			}
			for _, node := range []*transport.Node{client, server} {
				if node.Interfaces()[0].Counters["device_changes_total"] != uint64(i) {
					return errors.New("a node has not moved")
				}
			}
			_, err := client.Put(r.Context(), transport.Request{Target: process(nidB), Portal: portal, Data: source[:len(payload)], Ack: true})
			return err
		})
		r.same("the sink", sink[:len(payload)], payload)
	}
	for _, node := range []*transport.Node{client, server} {
		equal(r, "bounced_bytes_total", node.Interfaces()[0].Counters["bounced_bytes_total"], 0)
	}
}

func listenersOn(device string) int {
	out, _ := exec.Command("rdma", "resource", "show", "cm_id", "link", device+"/1").Output()
	return strings.Count(string(out), "LISTEN")
}
