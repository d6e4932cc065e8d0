package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/exit"
)

// These are the commands' short names for package exit.
const exitOK, exitFailure, exitUsage, exitHost = exit.OK, exit.Failure, exit.Usage, exit.Host

var withStatus, usagef, quietly, statusOf = exit.With, exit.Usagef, exit.Quietly, exit.Status

// execute runs the command line, reports any error and returns the exit status.
func execute(ctx context.Context, root *cobra.Command) int {
	started := false
	prepare(root, &started)
	cmd, err := root.ExecuteContextC(ctx)
	switch {
	case err == nil:
		return exitOK
	case !started: // the flags or the arguments are wrong
		fmt.Fprintf(root.ErrOrStderr(), "%s: %s\nRun '%[1]s --help' for usage.\n", cmd.CommandPath(), plainUsage(err))
		return exitUsage
	case errors.Is(err, syscall.EMFILE):
		fmt.Fprintf(root.ErrOrStderr(), "%s: %v; raise the limit with 'ulimit -n'\n", cmd.CommandPath(), err)
	case err.Error() != "":
		fmt.Fprintf(root.ErrOrStderr(), "%s: %v\n", cmd.CommandPath(), err)
	}
	return statusOf(err)
}

// rewordings put cobra's messages about groups of flags in plain words.
var rewordings = map[string]string{
	`^if any flags in the group \[(\S+) (\S+)\] are set none .*`:      "--$1 and --$2 cannot go together",
	`^if any flags in the group \[(\S+) (\S+)\] are set they must .*`: "--$1 and --$2 need each other",
}

func plainUsage(err error) string {
	text := strings.TrimSpace(err.Error())
	for pattern, plain := range rewordings {
		text = regexp.MustCompile(pattern).ReplaceAllString(text, plain)
	}
	return text
}

// prepare makes each command note that it has started, and makes a group of
// commands refuse a missing or unknown verb.
func prepare(cmd *cobra.Command, started *bool) {
	if run := cmd.RunE; run != nil {
		before := cmd.PreRunE
		cmd.PreRunE = nil // its errors are not about usage
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			*started = true
			if before != nil {
				if err := before(cmd, args); err != nil {
					return err
				}
			}
			return run(cmd, args)
		}
	} else if !cmd.Runnable() && cmd.HasParent() && cmd.HasSubCommands() {
		cmd.FParseErrWhitelist.UnknownFlags = true
		cmd.RunE = needVerb
	}
	for _, sub := range cmd.Commands() {
		prepare(sub, started)
	}
}

func needVerb(cmd *cobra.Command, args []string) error {
	var verbs []string
	for _, sub := range cmd.Commands() {
		verbs = append(verbs, sub.Name())
	}
	if len(args) > 0 {
		return fmt.Errorf("unknown command %q; use one of: %s", args[0], strings.Join(verbs, ", "))
	}
	return fmt.Errorf("add one of: %s", strings.Join(verbs, ", "))
}
