package benchnode

import (
	"context"
	"errors"
	"net"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/exit"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/plan"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/survey/probe"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// Serve makes node a target and, unless config is nil, a member. The function that it
// returns closes the node.
func Serve(node *transport.Node, config *selftest.MemberConfig) (stop func(), err error) {
	responder, err := bench.Serve(node)
	if err != nil {
		node.Close()
		return nil, err
	}
	stopTarget := func() {
		node.Close()
		responder.Close()
	}
	if config == nil {
		return stopTarget, nil
	}
	stopMember, err := ServeMember(node, *config)
	if err != nil {
		stopTarget()
		return nil, err
	}
	return func() { stopMember(); stopTarget() }, nil
}

// ServeMember makes node a member for selftests and surveys.
func ServeMember(node *transport.Node, config selftest.MemberConfig) (stop func(), err error) {
	member, err := selftest.Serve(node, config)
	if err != nil {
		return nil, err
	}
	agent, err := probe.Serve(node, member)
	if err != nil {
		return nil, errors.Join(err, member.Close())
	}
	return func() {
		member.Close()
		agent.Close()
	}, nil
}

// Loopback is the NID of ServeLoopback's target.
func Loopback() wire.NID { return wire.MustParseNID("127.0.0.1@tcp") }

// ServeLoopback starts a target in this process, on a free port unless the options name one.
func ServeLoopback(ctx context.Context, options plan.Options, config *selftest.MemberConfig) (port int, stop func(), err error) {
	const tries = 5 // another process can take a free port before we do
	chosen := options.Port != 0
	for try := 1; ; try++ {
		if !chosen {
			probe, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				return 0, nil, exit.With(exit.Host, err)
			}
			options.Port = probe.Addr().(*net.TCPAddr).Port
			probe.Close()
		}
		p, err := plan.New(options, Loopback())
		if err != nil {
			return 0, nil, err
		}
		p.Listen = true
		peer, err := p.Start(ctx)
		if err == nil {
			stop, err = Serve(peer, config)
		}
		if chosen || try == tries || !errors.Is(err, lnd.ErrInUse) {
			return options.Port, stop, err
		}
	}
}
