// Package escape keeps text from files, peers and kernels from acting on a terminal
// or forging a line of output.
package escape

import (
	"io"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Line returns text with each byte of anything unprintable written as \xNN. Line
// ends and tabs count as unprintable.
func Line(text string) string { return replace(text, "") }

// Lines is Line, but keeps line feeds and tabs.
func Lines(text string) string { return replace(text, "\n\t") }

// Quote returns text in quotes, escaped and cut short enough for a one-line error.
func Quote(text string) string {
	const limit = 80
	if len(text) > limit {
		return strconv.Quote(text[:limit]) + "..."
	}
	return strconv.Quote(text)
}

func replace(text, keep string) string {
	const digits = "0123456789abcdef"
	var b strings.Builder
	copied := 0
	for i := 0; i < len(text); {
		r, size := utf8.DecodeRuneInString(text[i:])
		if r != utf8.RuneError && strconv.IsPrint(r) || strings.IndexByte(keep, text[i]) >= 0 {
			i += size
			continue
		}
		b.WriteString(text[copied:i])
		b.Write([]byte{'\\', 'x', digits[text[i]>>4], digits[text[i]&15]})
		i++
		copied = i
	}
	if copied == 0 {
		return text
	}
	return b.String() + text[copied:]
}

// Writer returns a writer that passes each write to w as Lines gives it.
func Writer(w io.Writer) io.Writer { return writer{w} }

type writer struct{ w io.Writer }

func (w writer) Write(b []byte) (int, error) {
	if _, err := io.WriteString(w.w, Lines(string(b))); err != nil {
		return 0, err
	}
	return len(b), nil
}
