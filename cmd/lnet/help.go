package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"
	"github.com/spf13/pflag"
)

// nodeFlagMark is the annotation of the flags that help lists apart.
const nodeFlagMark = "node"

// printUsage lists a command's own flags ahead of the many that it shares.
func printUsage(cmd *cobra.Command) error {
	w := cmd.OutOrStderr()
	section := func(title, body string) {
		if body != "" {
			fmt.Fprintf(w, "\n%s:\n%s\n", title, strings.TrimRight(body, "\n"))
		}
	}
	var commands strings.Builder
	for _, sub := range cmd.Commands() {
		if sub.IsAvailableCommand() {
			fmt.Fprintf(&commands, "  %-*s %s\n", sub.NamePadding(), sub.Name(), sub.Short)
		}
	}
	fmt.Fprintln(w, "Usage:")
	if commands.Len() == 0 || cmd.Use != cmd.Name() { // bench takes operands as well as commands
		fmt.Fprintf(w, "  %s\n", cmd.UseLine())
	}
	if commands.Len() > 0 {
		fmt.Fprintf(w, "  %s COMMAND\n", cmd.CommandPath())
	}
	var own, node pflag.FlagSet
	cmd.Flags().VisitAll(func(f *pflag.Flag) {
		if _, shared := f.Annotations[nodeFlagMark]; shared {
			node.AddFlag(f)
		} else {
			own.AddFlag(f)
		}
	})
	section("Examples", cmd.Example)
	section("Commands", commands.String())
	section("Flags", own.FlagUsages())
	section("Flags of the local node", node.FlagUsages())
	return nil
}

func newManCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "man DIRECTORY",
		Short:  "Write the manual pages",
		Hidden: true,
		Args:   operands(1, 1, "a directory"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := os.MkdirAll(args[0], 0o777); err != nil {
				return withStatus(exitUsage, err)
			}
			root := cmd.Root()
			return doc.GenManTree(root, &doc.GenManHeader{Section: "1", Source: "lnet " + root.Version, Manual: "lnetgo"}, args[0])
		},
	}
}
