package doctor_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// startServer runs a node in this process, with a mock of Lustre unless c is nil.
func startServer(t *testing.T, c *ptlrpctest.Config, nid string) {
	t.Helper()
	node, err := transport.New(t.Context(), transport.Config{Listen: true, Interfaces: []transport.Interface{{NID: wire.MustParseNID(nid), Driver: new(tcp.Driver)}}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { node.Close() })
	if c != nil {
		server, err := ptlrpctest.Start(node, *c)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(server.Close)
	}
}

func ost(index int, nids ...string) ptlrpc.Target {
	const isOST = 2
	target := ptlrpc.Target{Type: isOST, Index: uint32(index), Version: uint64(index + 1)}
	for _, nid := range nids {
		target.NIDs = append(target.NIDs, wire.MustParseNID(nid))
	}
	return target
}

// The servers are addresses of this process's host, 10.0.1.0 and up.
func TestMountSource(t *testing.T) {
	servers := nstest.Inside(t)
	if servers == nil {
		return
	}
	sw, client := servers.Lab().Switch(t), servers.Lab().Host(t, "client")
	port := servers.Plug(t, sw, "10.0.0.2/16", "10.0.0.3/16", "10.0.0.4/16", "10.0.0.5/16", "10.0.0.6/16", "10.0.0.7/16")
	client.Plug(t, sw, "10.0.0.1/16")
	u := root(client.Launcher)

	var many []ptlrpc.Target
	for i := range 200 {
		address := fmt.Sprint("10.0.1.", i)
		port.AddAddress(t, address+"/16")
		startServer(t, nil, address+"@tcp")
		many = append(many, ost(i, fmt.Sprint("192.0.2.", i, "@o2ib"), address+"@tcp"))
	}
	filter(t, servers, "input", "ip daddr { 10.0.1.7, 10.0.1.50, 10.0.1.51, 10.0.1.128, 10.0.1.199, 10.0.0.6 } drop")
	startServer(t, &ptlrpctest.Config{FileSystem: "small"}, "10.0.0.2@tcp")
	startServer(t, &ptlrpctest.Config{NoMGS: true}, "10.0.0.3@tcp")
	startServer(t, &ptlrpctest.Config{FileSystem: "large", Targets: many}, "10.0.0.4@tcp")
	startServer(t, &ptlrpctest.Config{FileSystem: "split", Targets: []ptlrpc.Target{ost(0, "10.0.1.0@tcp"), ost(1, "10.0.1.0@tcp"), ost(2, "192.0.2.1@tcp7")}}, "10.0.0.5@tcp")
	// This MGS has restarted, and no target has registered since.
	down, up := []wire.NID{wire.MustParseNID("10.0.1.7@tcp")}, []wire.NID{wire.MustParseNID("10.0.1.8@tcp")}
	startServer(t, &ptlrpctest.Config{FileSystem: "moved", Targets: []ptlrpc.Target{}, Unregistered: []ptlrpc.ConfiguredTarget{
		{Type: ptlrpc.TypeOST, Index: 0, Nodes: [][]wire.NID{down, up}},
		{Type: ptlrpc.TypeOST, Index: 1, Nodes: [][]wire.NID{down}},
		{Type: ptlrpc.TypeOST, Index: 2, Nodes: [][]wire.NID{{wire.MustParseNID("10.0.1.50@tcp")}}, Inactive: true},
	}}, "10.0.0.7@tcp")

	const patient = "--timeout=20s "
	together(t, map[string]func(*testing.T){
		"Healthy": func(t *testing.T) {
			u.doctor(t, ample+"10.0.0.3@tcp:192.0.2.1@o2ib,10.0.0.2@tcp:/small").want(t, 0, "",
				`^note MGS: 10.0.0.3@tcp runs Lustre, but no MGS`, `^ok MGS: .* lists 2 targets of small`, `^ok servers: 1 of 1`, `^ok large`)
		},
		"WrongName": func(t *testing.T) { u.doctor(t, ample+"10.0.0.2@tcp:/other").want(t, 1, "fail no-file-system") },
		"Standby":   func(t *testing.T) { u.doctor(t, ample+"10.0.0.3@tcp:/small").want(t, 1, "fail no-mgs") },
		"NoLustre": func(t *testing.T) {
			u.doctor(t, patient+"10.0.1.0@tcp:/small").want(t, 0, "warn no-mgs", `^untested: .*file system small`)
		},
		"DeadFailoverNode": func(t *testing.T) {
			u.doctor(t, patient+"10.0.0.6@tcp:10.0.0.2@tcp:/small").want(t, 0, "warn server-down", `^warn MGS: 10.0.0.6@tcp: no answer`)
		},
		"DeadMGS": func(t *testing.T) {
			u.doctor(t, patient+"10.0.0.6@tcp:/small").want(t, 1, "fail likely firewall-drops")
		},
		"NoWay": func(t *testing.T) {
			u.doctor(t, ample+"--networks tcp(eth0) 10.0.0.5@tcp:/split").want(t, 1, "fail no-route", `no way to 1 of the 2 servers of split: 192.0.2.1@tcp7 \(OST0002\)`)
		},
		"RestartedMGS": func(t *testing.T) {
			u.doctor(t, patient+"10.0.0.7@tcp:/moved").want(t, 1, "fail server-down", `1 of the 2 servers of moved do not answer: 10.0.1.7@tcp \(OST0001\);`)
		},
		// The finding "unfinished" would show that it had not kept to its timeout.
		"FiveOf200Silent": func(t *testing.T) {
			r := u.doctor(t, patient+"10.0.0.4@tcp:/large")
			r.want(t, 1, "fail server-down", `^fail servers: 195 of 200`, `do not answer: .*1\.7@tcp.*1\.50@tcp.*1\.51@tcp.*1\.128@tcp.*1\.199@tcp \(OST00c7\)`)
			if n := strings.Count(r.text, "fail server: "); n != 5 {
				t.Errorf("it names %d", n)
			}
		},
	})
}
