package main

import (
	"fmt"
	"io"
	"os"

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
