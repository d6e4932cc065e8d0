package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/control"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/metrics"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/rails"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/targets"
	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/internal/ratelog"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// leastWatchInterval keeps --watch from becoming a load on the peers.
const leastWatchInterval = 10 * time.Millisecond

// monitor is what serve offers its operator: the control socket, metrics and
// the watch on peers.
type monitor struct {
	socket, address   string
	watch             targets.List
	interval, timeout time.Duration

	flags      []config.Setting // of serve, for an export
	controller *control.Controller
	watched    []wire.NID
	faults     fault.Set
}

func (m *monitor) addFlags(cmd *cobra.Command) {
	m.interval = 10 * time.Second
	fs := cmd.Flags()
	fs.StringVar(&m.socket, "control", "", "put the control socket at `PATH`, for 'lnet net --node PATH' and the like; none turns it off")
	fs.Var(parsedFlag(&m.address, "[ADDRESS:]PORT", metrics.ParseAddress), "metrics", "serve Prometheus metrics; a port alone is on the loopback")
	fs.Var(&funcFlag{kind: "NIDS", set: m.watch.Add}, "watch", "ping every rail of these peers continually; names and ranges work")
	fs.Var(durationFlag(&m.interval), "watch-interval", "the time between those pings")
}

// prepare checks the flags, and puts the fault rules under each interface.
func (m *monitor) prepare(ctx context.Context, p *plan.Plan) error {
	if len(m.watch.Targets) > metrics.MaxWatched {
		return usagef("--watch: %d peers are over the limit of %d", len(m.watch.Targets), metrics.MaxWatched)
	} else if err := m.watch.Resolve(ctx, m.timeout); err != nil {
		return fmt.Errorf("--watch: %w", err)
	} else if m.watched = m.watch.NIDs(); m.interval < leastWatchInterval {
		return usagef("--watch-interval must be at least %v", leastWatchInterval)
	}
	for i, ni := range p.Interfaces {
		p.Interfaces[i].Driver = m.faults.Wrap(ni.Driver)
	}
	return nil
}

// start runs each service until ctx ends, and adds it to running.
func (m *monitor) start(ctx context.Context, cmd *cobra.Command, p *plan.Plan, node *transport.Node, running *sync.WaitGroup) error {
	m.controller = &control.Controller{Node: node, Drivers: p.Drivers, Faults: &m.faults, Flags: m.flags}
	m.controller.NewInterface = func(nid wire.NID) (transport.Interface, error) {
		ni, err := p.NewInterface(nid)
		ni.Driver = m.faults.Wrap(ni.Driver)
		return ni, err
	}
	if err := m.startControl(ctx, p, running); err != nil && m.socket != "" {
		return withStatus(exitHost, fmt.Errorf("--control: %w", err))
	} else if err != nil { // the node itself is of use all the same
		fmt.Fprintf(cmd.ErrOrStderr(), "warning: there is no control socket: %v; name one with --control\n", err)
	}
	sources := []prometheus.Collector{metrics.ForNode(node)}
	if len(m.watched) > 0 {
		for _, nid := range m.watched {
			if len(rails.Sources(node, nid)) == 0 {
				fmt.Fprintf(cmd.ErrOrStderr(), "warning: no local NI or route leads to %s, which is watched\n", nid)
				break
			}
		}
		watcher := metrics.NewWatcher(node, m.interval, m.timeout, ratelog.New(p.Logger))
		running.Go(func() { watcher.Run(ctx, m.watched) })
		sources = append(sources, watcher)
	}
	if m.address == "" {
		return nil
	}
	listener, err := net.Listen("tcp", m.address)
	if err != nil {
		return withStatus(exitHost, fmt.Errorf("--metrics: %w", err))
	}
	fmt.Fprintf(cmd.ErrOrStderr(), "metrics at http://%s/metrics\n", listener.Addr())
	running.Go(func() {
		if err := metrics.Serve(ctx, listener, metrics.Handler(cmd.Root().Version, sources...)); err != nil {
			p.Logger.Error("metrics have stopped", "cause", err)
		}
	})
	return nil
}

func (m *monitor) startControl(ctx context.Context, p *plan.Plan, running *sync.WaitGroup) (err error) {
	path := m.socket
	switch path {
	case "none":
		return nil
	case "":
		if path, err = control.NewSocketPath(); err != nil {
			return err
		}
	}
	listener, err := control.Listen(path)
	if errors.Is(err, syscall.EINVAL) {
		return fmt.Errorf("%s is too long for a socket's path", path)
	} else if err != nil {
		return err
	}
	p.Logger.Info("control socket", "path", path, "pid", os.Getpid())
	running.Go(func() { m.controller.Serve(ctx, listener) })
	return nil
}
