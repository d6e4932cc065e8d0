package main

import (
	"fmt"
	"io"
	"os"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// safeOutput returns the writer for a peer's bytes: w itself, unless a terminal
// would obey them.
func safeOutput(w io.Writer) io.Writer {
	if isTerminal(w) {
		return escaper{w}
	}
	return w
}

// escaper writes what is not printable text as \xNN.
type escaper struct{ w io.Writer }

func (e escaper) Write(b []byte) (int, error) {
	var text []byte
	for rest := b; len(rest) > 0; {
		r, size := utf8.DecodeRune(rest)
		if r == '\n' || r == '\t' || r != utf8.RuneError && unicode.IsPrint(r) {
			text = append(text, rest[:size]...)
		} else {
			text, size = fmt.Appendf(text, `\x%02x`, rest[0]), 1
		}
		rest = rest[size:]
	}
	if _, err := e.w.Write(text); err != nil {
		return 0, err
	}
	return len(b), nil
}
