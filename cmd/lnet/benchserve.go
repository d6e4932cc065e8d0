package main

import (
	"errors"
	"log/slog"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/bench"
	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// benchServices is the part of serve that benchmarks use.
type benchServices struct {
	process
	selftest bool
	consoles []string
}

func (s *benchServices) addFlags(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&s.selftest, "selftest", false, "let lst and lnet bench use this node as a selftest client or server")
	cmd.Flags().Var(&funcFlag{kind: "NIDS", set: s.addConsoles}, "selftest-from", "the same, for these consoles only; repeatable")
	s.process.addFlags(cmd)
}

func (s *benchServices) addConsoles(text string) error {
	list, err := wire.ParseNIDList(text)
	if err == nil && list.IsEmpty() {
		err = errors.New("the list is empty")
	}
	s.selftest, s.consoles = true, append(s.consoles, text)
	return err
}

func (s *benchServices) start(node *transport.Node, logger *slog.Logger) (stop func(), err error) {
	restore, err := s.prepare()
	if err != nil {
		return nil, err
	}
	consoles := wire.MustParseNIDList(strings.Join(s.consoles, " ")) // each part has been parsed
	stopServing, err := serveBenchmarks(node, s.selftest, consoles, logger)
	if err != nil {
		restore()
		return nil, err
	}
	return func() { stopServing(); restore() }, nil
}

// serveBenchmarks makes node a target. The function that it returns closes the node.
func serveBenchmarks(node *transport.Node, withSelftest bool, consoles wire.NIDList, logger *slog.Logger) (stop func(), err error) {
	responder, err := bench.Serve(node)
	if err != nil {
		return nil, err
	}
	var member *selftest.Member
	stop = func() {
		if member != nil {
			member.Close()
		}
		node.Close()
		responder.Close()
	}
	if withSelftest {
		if member, err = selftest.Serve(node, selftest.MemberConfig{Consoles: consoles, Logger: logger}); err != nil {
			stop()
			return nil, err
		}
	}
	return stop, nil
}
