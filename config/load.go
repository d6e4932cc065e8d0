package config

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/lnetgo/lnetgo/internal/textfile"
)

// Load reads a configuration file of any kind, or a directory of them, as it applies
// to host. Any error is an *Error.
func Load(path string, host Host) (*Settings, error) {
	files, err := Open(path)
	if err != nil {
		return nil, err
	}
	return Parse(host, files...)
}

// Read is Load for a file that is already open. name appears in errors and warnings.
func Read(name string, r io.Reader, host Host) (*Settings, error) {
	file, err := ReadFile(name, r)
	if err != nil {
		return nil, err
	}
	return Parse(host, file)
}

// A File is the text of a configuration file, and its name for errors and warnings.
type File struct{ Name, Text string }

// ReadFile reads up to MaxFileSize bytes.
func ReadFile(name string, r io.Reader) (File, error) {
	data, err := io.ReadAll(io.LimitReader(r, MaxFileSize+1))
	if err == nil && len(data) > MaxFileSize {
		err = fmt.Errorf("the file is larger than the limit of %d MiB; \"lnetctl export --backup\" writes a smaller one", MaxFileSize>>20)
	}
	if err != nil {
		return File{}, fileError(name, err)
	}
	return File{name, textfile.Decode(data)}, nil
}

// aboutLNet tells the files of a directory that concern LNet from those of other software.
var aboutLNet = regexp.MustCompile(`(?im)^\s*options\s+(lnet|ksocklnd|ko2iblnd)\b|^\s*(#lnetgo |\{)|` +
	`^(net|ip2nets|route|peer|udsp|global|routing|buffers|numa|lnetgo|lnet serve):|^\w+\s*:\s*\{.*gateway`)

// Open returns the file at path. Of a directory it returns, in the order of their
// names, the files that end in .conf, .yaml or .yml and concern LNet. If one cannot be
// read, it returns the others with the error.
func Open(path string) (files []File, failure error) {
	entries, err := os.ReadDir(path)
	if err != nil {
		file, err := openFile(path)
		return []File{file}, err
	}
	for _, entry := range entries {
		name := filepath.Join(path, entry.Name())
		// A link to /dev/null is how a file of modprobe.d is switched off.
		if info, err := os.Stat(name); err != nil || !info.Mode().IsRegular() || entry.Name()[0] == '.' ||
			!slices.Contains([]string{".conf", ".yaml", ".yml"}, filepath.Ext(name)) {
			continue
		}
		if file, err := openFile(name); err != nil {
			failure = cmp.Or(failure, err)
		} else if aboutLNet.MatchString(file.Text) {
			files = append(files, file)
		}
	}
	if files == nil {
		files = []File{{Name: path}}
	}
	return files, failure
}

func openFile(path string) (File, error) {
	f, err := os.Open(path)
	if err != nil {
		return File{}, fileError(path, err)
	}
	defer f.Close() //nolint:errcheck // only read
	return ReadFile(path, f)
}

// Parse reads files together, as a kernel would: first all modprobe lines, of which
// the last for an option wins, and then each other file in turn. The contents, not
// the name, tell a file's kind. Any error is an *Error.
func Parse(host Host, files ...File) (*Settings, error) {
	b := newBuilder(host)
	var options []option
	var later []func()
	for _, file := range files {
		start := b.addFile(file.Name)
		switch lines := b.splitLines(start, file.Text); {
		case b.failed():
		case isModprobe(lines):
			options = append(options, b.parseModprobe(start, lines)...)
		case isRoutesFile(lines):
			later = append(later, func() { b.readRoutesFile(start, lines) })
		default:
			later = append(later, func() { b.readYAML(start, lines) })
		}
	}
	b.readModprobe(options)
	for _, read := range later {
		if !b.failed() {
			read()
		}
	}
	return b.finish()
}

// ParseNetworks reads the value of Lustre's "networks" option, such as
// "tcp(eth0),o2ib1(ib0,ib1)", as it applies to host. Any error is an *Error.
func ParseNetworks(networks string, host Host) (*Settings, error) {
	b := newBuilder(host)
	start := b.addFile("networks")
	b.addNetworks(start, b.parseNetworks(start, strings.Trim(strings.TrimSpace(networks), `"`)))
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
func (b *builder) splitLines(start int, text string) []string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		lines[i] = strings.TrimRight(line, " \t")
		if at := strings.IndexFunc(line, func(c rune) bool { return c != '\t' && unicode.IsControl(c) }); at >= 0 {
			b.failf(start+i+1, "this is not a text file: it holds the control character %+q", []rune(line[at:])[0])
			break
		}
		if strings.HasPrefix(line, "```") {
			b.failf(start+i+1, "this is a Markdown fence, copied along with the settings; delete the line")
		}
		if code, _, _ := strings.Cut(line, "#"); strings.ContainsAny(code, "“”‘’") {
			b.failf(start+i+1, `curly quotes, as a word processor makes them, are not quotes; write "`)
		}
	}
	return lines
}

func isBlankOrComment(line string) bool {
	line = strings.TrimLeft(line, " \t")
	return line == "" || line[0] == '#'
}

// firstLine returns the first that is neither blank nor a comment.
func firstLine(lines []string) string {
	if i := slices.IndexFunc(lines, func(line string) bool { return !isBlankOrComment(line) }); i >= 0 {
		return lines[i]
	}
	return ""
}
