package config_test

import (
	"fmt"
	"log"
	"net/netip"
	"strings"

	"github.com/lnetgo/lnetgo/config"
)

// A program would get this from config.LocalHost.
var host = config.Host{{Name: "eth0", Addrs: []netip.Prefix{netip.MustParsePrefix("192.0.2.10/24")}}}

func ExampleRead() {
	const file = `options lnet networks="tcp1(eth0)" routes="o2ib 192.0.2.1@tcp1"
options ksocklnd peer_credits=16 nscheds=4
`
	settings, err := config.Read("lustre.conf", strings.NewReader(file), host)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(settings.Warnings[0])
	fmt.Printf("%s", settings.YAML())
	// Output:
	// lustre.conf:2: these only tune a kernel, and are ignored: nscheds
	// net:
	//     - net type: tcp1
	//       local NI(s):
	//         - nid: 192.0.2.10@tcp1
	//           interfaces:
	//               0: eth0
	//           tunables:
	//               peer_credits: 16
	// route:
	//     - net: o2ib
	//       gateway: 192.0.2.1@tcp1
	//       hop: -1
	//       priority: 0
}

func ExampleSettings_NodeConfig() {
	settings, err := config.ParseNetworks("tcp(eth0),o2ib(eth0)", host)
	if err != nil {
		log.Fatal(err)
	}
	c, drivers, err := settings.NodeConfig()
	if err != nil {
		log.Fatal(err)
	}
	c.Listen = true
	drivers.TCP.BusyPoll = true

	// transport.New(ctx, c) starts the node.
	for _, ni := range c.Interfaces {
		fmt.Printf("%s %T\n", ni.NID, ni.Driver)
	}
	// Output:
	// 192.0.2.10@tcp *tcp.Driver
	// 192.0.2.10@o2ib *rdma.Driver
}
