package config

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/wire"
)

// joinMark stands where a backslash joined two lines, so that a place within
// an option keeps its line number. splitLines lets no other newline through.
const joinMark = "\n"

// option is one name=value of an "options" line.
type option struct {
	module, name string
	raw          string // the value, with join marks
	line         int
}

func (o option) value() string { return strings.ReplaceAll(o.raw, joinMark, "") }

func isModprobeCommand(word string) bool {
	return slices.Contains([]string{"options", "alias", "install", "remove", "blacklist", "softdep", "weakdep"}, word)
}

func isModprobe(lines []string) bool {
	words := strings.Fields(strings.ToLower(firstLine(lines)))
	return len(words) > 0 && isModprobeCommand(words[0])
}

func (b *builder) parseModprobe(start int, lines []string) (options []option) {
	for i := 0; i < len(lines) && !b.failed(); i++ {
		first := i
		for i+1 < len(lines) && strings.HasSuffix(lines[i], `\`) {
			i++
		}
		text := strings.ReplaceAll(strings.Join(lines[first:i+1], "\n"), "\\\n", joinMark)
		options = append(options, b.parseModprobeLine(start+first+1, strings.TrimSuffix(text, `\`))...)
	}
	return options
}

// readModprobe applies the last value of each option.
func (b *builder) readModprobe(all []option) {
	var options []option
	index := map[[2]string]int{}
	for _, o := range all {
		id := [2]string{o.module, o.name}
		if at, repeated := index[id]; repeated {
			if old := options[at]; old.value() != o.value() {
				b.warnf(o.line, "%s replaces its value on %s; repeats do not add up", escape.Quote(o.name), b.lineName(old.line, o.line))
			}
			options[at] = o
		} else {
			index[id], options = len(options), append(options, o)
		}
	}
	_, b.ofKernel = index[[2]string{"lnet", "accept_port"}]
	b.applyOptions(options)
}

// parseModprobeLine returns the options that a line gives to LNet's modules.
func (b *builder) parseModprobeLine(line int, text string) (options []option) {
	if isBlankOrComment(text) {
		if _, rest, joined := strings.Cut(text, joinMark); joined && !isBlankOrComment(rest) {
			b.warnf(line, "this comment ends in a backslash, so it hides the next line too")
		}
		return nil
	}
	head := strings.Fields(strings.ReplaceAll(text, joinMark, ""))
	switch {
	case len(head) == 0:
		return nil
	case !isModprobeCommand(head[0]):
		b.failf(line, `%s is not a modprobe command; start the line with "options lnet", or end the line before it with a backslash`, escape.Quote(head[0]))
		return nil
	case head[0] != "options":
		return nil
	case len(head) < 2 || strings.Contains(head[1], "="):
		b.failf(line, `the module's name is missing; write "options lnet NAME=VALUE"`)
		return nil
	}
	module := strings.ReplaceAll(head[1], "-", "_")
	if !slices.Contains(modules, module) {
		if hint := suggest(module, modules); hint != "" && module != "ko2iblnd_opa" {
			b.ignore(line, "module "+escape.Quote(head[1]), "LNet has none of that name"+hint)
		} else {
			b.onlyForKernel(line, "module "+escape.Quote(head[1]))
		}
		return nil
	}
	words := b.splitWords(line, text)
	for _, word := range words[min(2, len(words)):] {
		name, raw, ok := strings.Cut(word.raw, "=")
		if name = strings.ReplaceAll(name, joinMark, ""); !ok || name == "" {
			b.failf(word.line, "%s is not NAME=VALUE; put no spaces around =, and quotes around a value that has spaces", escape.Quote(word.value()))
		}
		options = append(options, option{module, strings.ReplaceAll(strings.ToLower(name), "-", "_"), raw, word.line})
	}
	return options
}

// splitWords cuts a line at spaces outside quotes, and drops the quotes and any
// comment. Only raw and line are set in the result.
func (b *builder) splitWords(line int, text string) (words []option) {
	var word strings.Builder
	var openQuote rune
	start := line
	for i, c := range text + " " {
		switch {
		case c == '\n':
			if line++; word.Len() > 0 {
				word.WriteString(joinMark)
			}
		case c == openQuote:
			openQuote = 0
		case c == '"' && openQuote == '\'': // the Lustre manual nests them
		case openQuote == 0 && (c == '"' || c == '\''):
			openQuote = c
		case openQuote == 0 && c == '#' && word.Len() == 0:
			if strings.Contains(text[i:], "=") {
				b.warnf(line, "modprobe knows no comment at the end of a line, so a kernel would take the setting after this #")
			}
			return words
		case openQuote == 0 && (c == ' ' || c == '\t'):
			if word.Len() > 0 {
				words = append(words, option{raw: word.String(), line: start})
				word.Reset()
			}
		default:
			if word.Len() == 0 {
				start = line
			}
			word.WriteRune(c)
		}
	}
	if openQuote != 0 {
		b.failf(start, "a quote is not closed; close it, or end the line with a backslash to go on")
	}
	return words
}

func (b *builder) applyOptions(options []option) {
	lists := map[string]option{} // these depend on each other, so they come last
	for _, o := range options {
		tunable, isTunable := findKey(tunableKeys, moduleTunables[o.name])
		switch k, isOption := findKey(optionKeys, o.module+"."+o.name); {
		case !b.isReal(o):
		case o.name == "ipif_name":
			b.ipifName = cmp.Or(append(b.parseInterfaces(o.line, o.value()), "")...)
		case isOption:
			b.setOption(o.line, k, o.value())
		case o.module == "lnet" && (o.name == "networks" || o.name == "ip2nets" || o.name == "routes"):
			if strings.TrimSpace(o.value()) != "" {
				lists[o.name] = o
			}
		case o.module == "lnet":
			b.applyLNetOption(o)
		case isTunable:
			b.moduleTunables[o.module][tunable.name] = b.value(o.line, tunable, o.value())
		default:
			b.onlyForKernel(o.line, o.name)
		}
	}
	networks, hasNetworks := lists["networks"]
	ip2nets, hasIP2Nets := lists["ip2nets"]
	switch {
	case hasNetworks && hasIP2Nets:
		b.failf(max(networks.line, ip2nets.line), "networks and ip2nets are both set, which a kernel refuses too; keep one")
	case hasNetworks:
		b.addNetworks(networks.line, b.parseNetworks(networks.line, networks.value()))
	case hasIP2Nets:
		b.readIP2Nets(ip2nets)
	}
	b.readRoutes(lists["routes"])
}

// applyTunables gives a module's tunables to its NIs. If it has none they are
// kept as options, for NIs that come from elsewhere.
func (b *builder) applyTunables(netType wire.NetType, tunables map[string]int) {
	applied := false
	for _, ni := range b.NIs {
		if ni.Net.Type() == netType {
			for name, v := range tunables {
				if _, own := ni.Tunables[name]; !own {
					ni.Tunables[name] = v
				}
			}
			applied = true
		}
	}
	for name, tunable := range moduleTunables {
		if v, ok := tunables[tunable]; ok && !applied {
			b.Options[lndModules[netType]+"."+name] = strconv.Itoa(v)
		}
	}
}

func (b *builder) setOption(line int, k key, text string) {
	id := k.name
	_, k.name, _ = strings.Cut(id, ".")
	v := b.value(line, k, text)
	b.Options[id] = strconv.Itoa(v)
	if strings.HasPrefix(id, "lnet.accept_port") && v != 988 || id == "ko2iblnd.service" && v != 987 {
		b.warnf(line, "%s is %d, so every peer must use that port too: a NID does not carry one", k.name, v)
	}
}

func (b *builder) applyLNetOption(o option) {
	globalName, hasPrefix := strings.CutPrefix(o.name, "lnet_")
	global, isGlobal := findKey(globalKeys, globalName)
	bufferName, hasSuffix := strings.CutSuffix(o.name, "_router_buffers")
	buffer, isBuffer := findKey(bufferKeys, bufferName)
	switch word := strings.ToLower(strings.TrimSpace(o.value())); {
	case hasPrefix && isGlobal:
		b.setGlobal(o.line, global, word)
	case hasSuffix && isBuffer:
		b.Buffers[buffer.name] = b.value(o.line, buffer, word)
	case o.name == "lnet_peer_discovery_disabled":
		b.Global["discovery"] = 1 - min(1, b.value(o.line, key{o.name, 0, noMax, false}, word))
	case o.name == "forwarding" && (word == "enabled" || word == "disabled"):
		b.setGlobal(o.line, routingKey, strconv.FormatBool(word == "enabled"))
	case o.name == "forwarding" && word != "":
		b.failf(o.line, "forwarding is %s; write enabled or disabled", escape.Quote(word))
	case o.name == "accept" && (word == "secure" || word == "all"):
		b.Options["lnet.accept"] = word
		b.remember(o.line, o.name)
	case o.name == "accept" && word == "none":
		b.ignore(o.line, "accept=none", "the program, not the file, decides whether its node listens")
	case o.name == "accept":
		b.failf(o.line, "accept is %s; write secure, all or none", escape.Quote(word))
	default:
		b.onlyForKernel(o.line, o.name)
	}
}
