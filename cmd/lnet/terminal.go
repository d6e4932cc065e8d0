package main

import (
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/lnetgo/lnetgo/internal/escape"
)

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// safeOutput returns the writer for a peer's bytes: w itself, unless a terminal
// would obey them.
func safeOutput(w io.Writer) io.Writer {
	if isTerminal(w) {
		return escape.Writer(w)
	}
	return w
}

// warner returns the function that prints a warning of cmd's.
func warner(cmd *cobra.Command) func(string) {
	return func(text string) { fmt.Fprintf(cmd.ErrOrStderr(), "warning: %s\n", escape.Line(text)) }
}

// outliveTerminal keeps a hangup or a closed pipe from killing a console, whose
// members would stay in its session, and go on sending, for 100 seconds.
func outliveTerminal(cmd *cobra.Command) (stop func()) {
	signal.Ignore(syscall.SIGPIPE)
	if signal.Ignored(syscall.SIGHUP) { // under nohup
		return func() {}
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGHUP)
	cmd.SetContext(ctx)
	return stop
}
