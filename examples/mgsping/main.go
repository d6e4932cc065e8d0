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
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/examples/clientnode"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/wire"
)

type options struct {
	clientnode.Options
	servers []wire.NID
	fsname  string
	timeout time.Duration
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	status := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) (status int) {
	o, err := parse(ctx, args, stderr)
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

func parse(ctx context.Context, args []string, stderr io.Writer) (*options, error) {
	o := new(options)
	flags := flag.NewFlagSet("mgsping [flags] NID", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.StringVar(&o.fsname, "fsname", "", "also list the targets of this file system")
	o.AddFlags(flags)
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
	list, err := clientnode.Resolve(ctx, list)
	if err != nil {
		return nil, err
	}
	nodes, err := wire.ParseMountNIDs(list)
	if o.servers = slices.Concat(nodes...); err == nil && o.fsname != "" {
		err = ptlrpc.CheckFileSystemName(o.fsname)
	}
	return o, err
}

func (o *options) visit(ctx context.Context, server wire.NID, stdout, stderr io.Writer) (connected bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()
	node, err := o.Open(ctx, server)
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
