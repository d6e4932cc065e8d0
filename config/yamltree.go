package config

import (
	"cmp"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/lnetgo/lnetgo/internal/escape"
)

// field is one key of a YAML mapping. Files are walked as trees of nodes, not
// unmarshalled, because keys may repeat and errors need their lines.
type field struct {
	name string // in lower case, with single spaces
	line int
	node *yaml.Node
}

var yamlErrorSyntax = regexp.MustCompile(`^yaml: (?:line (\d+): )?(.*)`)

// parseYAML returns the root of each document.
func (b *builder) parseYAML(start int, lines []string) (roots []*yaml.Node) {
	isJSON, items := strings.HasPrefix(lines[0], "{"), 0
	for i, line := range lines {
		line = strings.TrimPrefix(line, hiddenPrefix)
		indent := line[:len(line)-len(strings.TrimLeft(line, " \t"))]
		if strings.Contains(indent, "\t") && !isBlankOrComment(line) && !isJSON {
			b.failf(start+i+1, "this line is indented with a tab, whose width is anyone's guess; use spaces")
			return nil
		}
		lines[i] = strings.ReplaceAll(line, "\t", " ")
		if items += countItems(line); items > MaxYAMLItems {
			b.failf(start+i+1, "the file has more than the limit of %d keys and list items; \"lnetctl export --backup\" writes fewer", MaxYAMLItems)
			return nil
		}
	}
	decoder := yaml.NewDecoder(strings.NewReader(strings.Join(lines, "\n")))
	aliases := aliasCounter{sizes: map[*yaml.Node]int{}}
	for {
		var document yaml.Node
		if err := decoder.Decode(&document); err == io.EOF {
			return roots
		} else if err != nil {
			b.failSyntax(start, lines, err)
			return nil
		}
		renumber(&document, start)
		if aliases.size(&document); aliases.total > MaxExpansion {
			b.failf(aliases.line, "YAML aliases expand past the limit of %d values; write the values out", MaxExpansion)
			return nil
		}
		roots = append(roots, document.Content...)
	}
}

func renumber(n *yaml.Node, start int) {
	n.Line += start
	for _, child := range n.Content {
		renumber(child, start)
	}
}

// countItems overestimates what a line adds to the parser's tree, where an item of
// two bytes takes hundreds.
func countItems(line string) (n int) {
	if isBlankOrComment(line) {
		return 0
	}
	for _, mark := range []string{":", ",", "[", "{", "- ", "? "} {
		n += strings.Count(line, mark)
	}
	return max(n, 1)
}

func (b *builder) failSyntax(start int, lines []string, err error) {
	line, cause := 1, err.Error()
	if m := yamlErrorSyntax.FindStringSubmatch(cause); m != nil {
		stated, _ := strconv.Atoi(m[1])
		line, cause = max(stated, 1), m[2]
	}
	// The library names the line where the enclosing block began. The fault
	// is on the first line that the file cannot be cut after.
	const searchLimit = 5000
	if line <= len(lines) && len(lines) <= searchLimit {
		low, high := line, len(lines)
		for low < high {
			if middle := (low + high) / 2; failsWith(lines[:middle], cause) {
				high = middle
			} else {
				low = middle + 1
			}
		}
		line = low
	}
	cure := "check the indentation, colons and quotes"
	if strings.Contains(cause, "alphabetic or numeric") || strings.Contains(cause, "unknown anchor") {
		cure = "put quotes around a value that starts with *"
	}
	b.failf(start+min(line, len(lines)), "not valid YAML (%s); %s", strings.Trim(escape.Quote(cause), `"`), cure)
}

func failsWith(lines []string, cause string) bool {
	decoder := yaml.NewDecoder(strings.NewReader(strings.Join(lines, "\n")))
	for {
		if err := decoder.Decode(new(yaml.Node)); err != nil {
			return strings.HasSuffix(err.Error(), cause)
		}
	}
}

// aliasCounter adds up the values that aliases stand for, without expanding any.
type aliasCounter struct {
	sizes map[*yaml.Node]int // of the anchors that have ended
	total int
	line  int // where the total passed the limit
}

func (c *aliasCounter) size(n *yaml.Node) int {
	if n.Kind == yaml.AliasNode {
		size, ended := c.sizes[n.Alias]
		if !ended { // it lies within its own anchor
			size = MaxExpansion + 1
		}
		if c.total <= MaxExpansion {
			c.total, c.line = c.total+size, n.Line
		}
		return size
	}
	// A long text counts as many values, so aliases cannot multiply it either.
	size := 1 + len(n.Value)/64
	for _, child := range n.Content {
		size = min(size+c.size(child), MaxExpansion+1)
	}
	if n.Anchor != "" {
		c.sizes[n] = size
	}
	return size
}

func resolveAlias(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

func (f field) isEmpty() bool { return f.node.Kind == yaml.ScalarNode && f.node.ShortTag() == "!!null" }

// items returns the items of a list. A lone value counts as a list of one.
func (f field) items() (items []field) {
	if f.isEmpty() {
		return nil
	} else if f.node.Kind != yaml.SequenceNode {
		return []field{f}
	}
	for _, n := range f.node.Content {
		if item := (field{f.name, n.Line, resolveAlias(n)}); !item.isEmpty() {
			items = append(items, item)
		}
	}
	return items
}

// fields returns the keys of a mapping, or of a list of mappings, in order.
// Keys merged in with "<<" come first, unless the mapping has them itself.
func (b *builder) fields(f field) (fields []field) {
	var merged []field
	for _, item := range f.items() {
		if item.node.Kind != yaml.MappingNode {
			b.failf(item.line, "%s should hold lines of the form \"key: value\", indented below it", escape.Quote(f.name))
			return nil
		}
		for pair := range slices.Chunk(item.node.Content, 2) {
			name := strings.ToLower(strings.Join(strings.Fields(pair[0].Value), " "))
			if inner := (field{name, pair[0].Line, resolveAlias(pair[1])}); name == "<<" {
				merged = append(merged, b.fields(inner)...)
			} else {
				fields = append(fields, inner)
			}
		}
	}
	if len(merged) == 0 {
		return fields
	}
	own := map[string]bool{}
	for _, inner := range fields {
		own[inner.name] = true
	}
	return append(slices.DeleteFunc(merged, func(m field) bool { return own[m.name] }), fields...)
}

// text returns the single value of f.
func (b *builder) text(f field) string {
	if f.node.Kind != yaml.ScalarNode {
		b.failf(f.line, "%s should have a single value; check the indentation below it, and put quotes around a value that starts with [", escape.Quote(f.name))
	}
	if f.isEmpty() {
		return ""
	}
	return strings.TrimSpace(f.node.Value)
}

// numbered returns the values of a list that lnetctl writes as "0: a", "1: b".
// An ordinary list, or one value, will do as well.
func (b *builder) numbered(f field) (values []field) {
	for _, item := range f.items() {
		if item.node.Kind != yaml.MappingNode {
			values = append(values, item)
			continue
		}
		for _, value := range b.fields(item) {
			if _, err := strconv.Atoi(value.name); err != nil {
				b.failf(value.line, "%s cannot stand among the numbered %s; check its indentation", escape.Quote(value.name), f.name)
			}
			values = append(values, value)
		}
	}
	return values
}

// entry is an item of a section, such as one route.
type entry struct {
	kind   string
	line   int
	fields []field
}

// entries returns the items of a section, and warns of keys that are neither
// among known nor the counters and states of a full export.
func (b *builder) entries(section field, known ...string) (entries []entry) {
	for _, item := range section.items() {
		e := entry{section.name, item.line, b.fields(item)}
		for _, f := range e.fields {
			if !slices.Contains(known, f.name) && !stateKeys[f.name] {
				b.unknownKey(f, section.name, known)
			}
		}
		entries = append(entries, e)
	}
	return entries
}

func (b *builder) unknownKey(f field, section string, known []string) {
	if isSection(f.name) {
		b.failf(f.line, "the section %s is indented into %s; move it to the start of its line", escape.Quote(f.name), escape.Quote(section))
	}
	b.ignore(f.line, escape.Quote(f.name), "lnetctl has no such key in "+escape.Quote(section)+cmp.Or(suggest(f.name, known), "; check its spelling and indentation"))
}

// all returns each field of that name.
func (e entry) all(names ...string) []field {
	return slices.DeleteFunc(slices.Clone(e.fields), func(f field) bool { return !slices.Contains(names, f.name) })
}

// optional returns the field of that name, which must not have two values: that
// is what a forgotten dash looks like.
func (b *builder) optional(e entry, name string) (field, bool) {
	all := e.all(name)
	if len(all) == 0 {
		return field{name, e.line, &yaml.Node{Kind: yaml.ScalarNode}}, false
	}
	for _, f := range all[1:] {
		if b.text(f) != b.text(all[0]) {
			b.failf(f.line, "%s already has a value on %s; start a new entry of %s with a dash", escape.Quote(name), b.lineName(all[0].line, f.line), escape.Quote(e.kind))
		}
	}
	return all[0], true
}

// required returns the line and text of a field that e must have.
func (b *builder) required(e entry, name string) (int, string) {
	f, _ := b.optional(e, name)
	text := b.text(f)
	if text == "" {
		b.failf(f.line, "this entry of %s has no %s", escape.Quote(e.kind), escape.Quote(name))
	}
	return f.line, text
}
