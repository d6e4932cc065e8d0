package config

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"
	"unicode"

	"github.com/lnetgo/lnetgo/internal/textfile"
)

// Load reads a configuration file, of either kind, as it applies to host. Any
// error is an *Error.
func Load(path string, host Host) (*Settings, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, fileError(path, err)
	}
	defer f.Close() //nolint:errcheck // only read
	return Read(path, f, host)
}

// Read is Load for a file that is already open. name appears in errors and
// warnings. The contents, not the name, tell YAML from modprobe lines.
func Read(name string, r io.Reader, host Host) (*Settings, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxFileSize+1))
	if err != nil {
		return nil, fileError(name, err)
	}
	b := newBuilder(name, host)
	if len(data) > MaxFileSize {
		b.failf(0, "the file is larger than the limit of %d MiB; \"lnetctl export --backup\" writes a smaller one", MaxFileSize>>20)
		return b.finish()
	}
	switch lines := b.splitLines(textfile.Decode(data)); {
	case b.failed():
	case isModprobe(lines):
		b.readModprobe(lines)
	default:
		b.readYAML(lines)
	}
	return b.finish()
}

// ParseNetworks reads the value of Lustre's "networks" option, such as
// "tcp(eth0),o2ib1(ib0,ib1)", as it applies to host. Any error is an *Error.
func ParseNetworks(networks string, host Host) (*Settings, error) {
	b := newBuilder("networks", host)
	b.addNetworks(0, b.parseNetworks(0, strings.Trim(strings.TrimSpace(networks), `"`)))
	return b.finish()
}

func fileError(name string, err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err // the Position already names the file
	}
	return &Error{Position{File: name}, err}
}

// splitLines cuts text into lines without trailing space, and checks that it
// is text at all.
func (b *builder) splitLines(text string) []string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		lines[i] = strings.TrimRight(line, " \t")
		if at := strings.IndexFunc(line, func(c rune) bool { return c != '\t' && unicode.IsControl(c) }); at >= 0 {
			b.failf(i+1, "this is not a text file: it holds the control character %+q", []rune(line[at:])[0])
			break
		}
		if strings.HasPrefix(line, "```") {
			b.failf(i+1, "this is a Markdown fence, copied along with the settings; delete the line")
		}
		if code, _, _ := strings.Cut(line, "#"); strings.ContainsAny(code, "“”‘’") {
			b.failf(i+1, `curly quotes, as a word processor makes them, are not quotes; write "`)
		}
	}
	return lines
}

func isBlankOrComment(line string) bool {
	line = strings.TrimLeft(line, " \t")
	return line == "" || line[0] == '#'
}
