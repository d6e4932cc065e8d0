package main

import (
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/bench/selftest"
	"github.com/lnetgo/lnetgo/cmd/lnet/internal/benchnode"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// benchServices is the part of serve that benchmarks use.
type benchServices struct {
	process
	selftest bool
	consoles wire.NIDList
}

func (s *benchServices) addFlags(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&s.selftest, "selftest", false, "let lst and lnet bench use this node as a selftest client or server")
	cmd.Flags().Var(&funcFlag{kind: "NIDS", set: s.addConsoles}, "selftest-from", "the same, for these consoles only; repeatable")
	s.process.addFlags(cmd)
}

func (s *benchServices) addConsoles(text string) error {
	s.selftest = true
	return nidListFlag(&s.consoles).Set(text)
}

func (s *benchServices) start(node *transport.Node, logger *slog.Logger) (stop func(), err error) {
	restore, err := s.prepare()
	if err != nil {
		return nil, err
	}
	var member *selftest.MemberConfig
	if s.selftest {
		member = &selftest.MemberConfig{Consoles: s.consoles, Logger: logger}
	}
	stopServing, err := benchnode.Serve(node, member)
	if err != nil {
		restore()
		return nil, err
	}
	return func() { stopServing(); restore() }, nil
}
