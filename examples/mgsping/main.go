// Mgsping connects to a Lustre management server, prints its version and the time
// that an RPC takes, and disconnects. It can also list a file system's targets.
//
//	mgsping [--fsname NAME] [--from NID] [--gateway NID] NID
//
// NID may be a mount string's list, such as 10.0.0.1@tcp,10.1.0.1@o2ib:10.0.0.2@tcp,
// whose NIDs are tried in turn. Over TCP it needs the privilege to use a source
// port below 1024, and is safe beside a Lustre mount. Over RDMA, a host with a
// mount needs a second address, given with --from.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"slices"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

type options struct {
	servers       []wire.NID
	from, gateway wire.NID
	fsname        string
	port          int
	timeout       time.Duration
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	status := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) (status int) {
	o, err := parse(args, stderr)
	if errors.Is(err, flag.ErrHelp) {
		return 0
	} else if err != nil {
		fmt.Fprintln(stderr, "mgsping:", err)
		return 2
	}
	for _, server := range o.servers {
		connected, err := o.visit(ctx, server, stdout, stderr)
		if err == nil {
			return 0
		}
		if fmt.Fprintln(stderr, "mgsping:", err); connected {
			break
		}
	}
	return 1
}

func parse(args []string, stderr io.Writer) (*options, error) {
	o := new(options)
	flags := flag.NewFlagSet("mgsping [flags] NID", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.StringVar(&o.fsname, "fsname", "", "also list the targets of this file system")
	flags.TextVar(&o.from, "from", wire.NID{}, "our own `NID` (default: the address that leads to the server)")
	flags.TextVar(&o.gateway, "gateway", wire.NID{}, "the `NID` of a router to go through")
	flags.IntVar(&o.port, "port", 0, "the LNet port (default 988 for tcp, 987 for o2ib)")
	flags.DurationVar(&o.timeout, "timeout", 10*time.Second, "how long to give each NID")
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	list := flags.Arg(0)
	if flags.NArg() > 0 { // flags may follow it too
		if err := flags.Parse(flags.Args()[1:]); err != nil {
			return nil, err
		}
	}
	if list == "" || flags.NArg() > 0 {
		return nil, errors.New("give the NID of one MGS, such as 10.0.0.1@tcp")
	}
	if o.timeout <= 0 {
		return nil, errors.New("the timeout must be above zero")
	}
	nodes, err := wire.ParseMountNIDs(list)
	if o.servers = slices.Concat(nodes...); err == nil && o.fsname != "" {
		err = ptlrpc.CheckFileSystemName(o.fsname)
	}
	return o, err
}

// open starts a node that can reach server. It does not listen, and so has a PID
// of its own, which leaves a kernel's connections from this host alone.
func (o *options) open(ctx context.Context, server wire.NID) (*transport.Node, error) {
	var config transport.Config
	if o.gateway.IsValid() {
		config.Routes = []transport.Route{{Net: server.Net(), Gateway: o.gateway}}
	}
	hop, from := cmp.Or(o.gateway, server), o.from
	var driver lnd.Driver
	switch hop.Net().Type() {
	case wire.TCP:
		driver = &tcp.Driver{Port: o.port}
	case wire.O2IB:
		driver = &rdma.Driver{Port: o.port}
	default:
		return nil, fmt.Errorf("%v is on neither tcp nor o2ib: name a router with --gateway", hop)
	}
	if !from.IsValid() {
		// A UDP socket learns its source address without sending anything.
		probe, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(hop.Addr(), tcp.DefaultPort)))
		if err != nil {
			return nil, fmt.Errorf("no address of this host leads to %v: %w", hop, err)
		}
		from = wire.NIDFromAddr(hop.Net(), probe.LocalAddr().(*net.UDPAddr).AddrPort().Addr())
		probe.Close()
	}
	config.Interfaces = []transport.Interface{{NID: from, Driver: driver}}
	return transport.New(ctx, config)
}

func (o *options) visit(ctx context.Context, server wire.NID, stdout, stderr io.Writer) (connected bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	node, err := o.open(ctx, server)
	if err != nil {
		return false, err
	}
	defer node.Close()
	r := ptlrpc.QueryMGS(ctx, node, ptlrpc.MountSource{Nodes: [][]wire.NID{{server}}, FileSystem: o.fsname})[0]
	if r.RoundTrip > 0 {
		fmt.Fprintf(stdout, "MGS %v: Lustre %v, round trip %v\n", node.PrimaryNID(server), r.Version, r.RoundTrip.Round(time.Microsecond))
	}
	if r.Err == nil && o.fsname != "" && len(r.Targets) == 0 {
		fmt.Fprintf(stderr, "mgsping: warning: %s has no running target. If the name is mistyped, another program has asked "+
			"for it before, which leaves an empty log of that name on the MGS.\n", o.fsname)
	}
	for _, t := range r.Targets {
		fmt.Fprintf(stdout, "%s-%s %v\n", o.fsname, t.Name(), t.NIDs)
	}
	return r.NID.IsValid(), r.Err
}
