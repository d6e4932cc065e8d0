package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/bench/selftest"
)

func newEndSessionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "end-session TARGET...",
		Short: "End the selftest session that a console has left behind",
		Long: `End-session stops the tests of whatever selftest session the nodes are in, and then
ends it. It works on kernels and on "lnet serve --selftest", whoever began the session.
Name all its members: one that others are still loading is left alone.`,
		Example: "  lnet bench end-session '192.0.2.[1-8]@tcp'",
		Args:    someTargets,
	}
	flags := addNodeFlags(cmd, oneShot, pingTimeout, "give up on a node that is silent this long")
	addTargetsFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		members, err := flags.readNIDs(cmd, args)
		if err != nil {
			return err
		}
		node, err := flags.start(cmd, members...)
		if err != nil {
			return err
		}
		defer node.Close()
		ended, err := selftest.End(cmd.Context(), node, members, flags.timeout)
		if flags.json {
			return errors.Join(err, printJSON(cmd.OutOrStdout(), map[string]any{"ended": append([]selftest.Ended{}, ended...)}))
		}
		for _, e := range ended {
			fmt.Fprintf(cmd.OutOrStdout(), "%s: ended the session %q of %s\n", e.Member, e.Name, e.Console)
		}
		if len(ended) == 0 && err == nil {
			fmt.Fprintln(cmd.OutOrStdout(), "no node was in a session")
		}
		return err
	}
	return cmd
}
