// Package targets reads the nodes that a command is aimed at, as administrators
// write them: NIDs, host names, ranges of either, mount sources and lists in files.
package targets

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"

	"github.com/lnetgo/lnetgo/cmd/lnet/internal/exit"
	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/internal/textfile"
	"github.com/lnetgo/lnetgo/wire"
)

const (
	// Max bounds the NIDs or names that one List may stand for.
	Max = 1 << 16
	// maxFileSize bounds a list in a file.
	maxFileSize = 16 << 20
)

// A Target is one process at one NID.
type Target struct {
	wire.ProcessID
	// Name is the host name that gave the address, or empty.
	Name string

	where string // FILE:LINE, with a colon and a space, or empty
	node  int    // which failover node of a mount source it belongs to
}

// String returns the NID, with its PID if that is not Lustre's, and after any name.
func (t Target) String() string {
	text := t.ProcessID.String()
	if t.PID == wire.LustrePID {
		text = t.NID.String()
	}
	if t.Name != "" {
		return fmt.Sprintf("%s (%s)", t.Name, text)
	}
	return text
}

// A List gathers targets. Its zero value is empty. Names have no address until Resolve.
type List struct {
	Targets []Target
	// Ranged reports that a range or a list was expanded.
	Ranged bool
	// FileSystem is the one that a mount source named.
	FileSystem string
}

// Parse reads and resolves the arguments, within the timeout.
func Parse(ctx context.Context, timeout time.Duration, args ...string) (*List, error) {
	var l List
	for _, arg := range args {
		if err := l.Add(arg); err != nil {
			return nil, err
		}
	}
	return &l, l.Resolve(ctx, timeout)
}

// Add reads one argument.
func (l *List) Add(text string) error { return exit.With(exit.Usage, l.add(text, "")) }

// Read adds the lines of a file, where # starts a comment. Errors give its name.
func (l *List) Read(name string, r io.Reader) error {
	var data bytes.Buffer
	if n, err := data.ReadFrom(io.LimitReader(r, maxFileSize+1)); err != nil {
		return exit.With(exit.Usage, err)
	} else if n > maxFileSize {
		return exit.Usagef("%s: the file is larger than the limit of %d MiB", name, maxFileSize>>20)
	}
	before, number := len(l.Targets), 0
	for line := range strings.Lines(textfile.Decode(data.Bytes())) {
		number++
		if line, _, _ = strings.Cut(line, "#"); strings.TrimSpace(line) == "" {
			continue
		}
		where := fmt.Sprintf("%s:%d: ", name, number)
		if err := l.add(strings.TrimSpace(line), where); err != nil {
			return exit.Usagef("%s%w", where, err)
		}
	}
	if len(l.Targets) == before {
		return exit.Usagef("%s lists no target", name)
	}
	l.Ranged = true
	return nil
}

// NIDs returns each target's NID.
func (l *List) NIDs() []wire.NID {
	nids := make([]wire.NID, len(l.Targets))
	for i, t := range l.Targets {
		nids[i] = t.NID
	}
	return nids
}

// Nodes groups the targets as a mount source does: commas join the NIDs of one node.
// Each target of a range is a node of its own.
func (l *List) Nodes() (nodes [][]Target) {
	for i, t := range l.Targets {
		if i == 0 || t.node != l.Targets[i-1].node {
			nodes = append(nodes, nil)
		}
		nodes[len(nodes)-1] = append(nodes[len(nodes)-1], t)
	}
	return nodes
}

func (l *List) add(text, where string) error {
	if id, err := wire.ParseProcessID(text); err == nil && (id.NID.IsAny() || id.PID == wire.AnyPID) {
		return fmt.Errorf("%s is a wildcard; name one node", escape.Quote(text))
	} else if err == nil {
		return l.append(Target{ProcessID: id, where: where}, false)
	}
	servers, path, isMount := strings.Cut(text, ":/")
	if words := strings.Fields(path); len(words) > 1 {
		return fmt.Errorf("%s follows the mount source; give one source, without its mount point or options", escape.Quote(words[1]))
	} else if isMount {
		if l.FileSystem, _, _ = strings.Cut(strings.TrimSpace(path), "/"); l.FileSystem == "" {
			return fmt.Errorf("%s has no file system after :/", escape.Quote(text))
		}
	}
	items := split(servers)
	if len(items) == 0 {
		return fmt.Errorf("%s names no NID", escape.Quote(text))
	}
	l.Ranged = l.Ranged || len(items) > 1 && !isMount
	for _, item := range items {
		targets, err := expand(item.text, Max-len(l.Targets))
		if err != nil {
			return err
		}
		l.Ranged = l.Ranged || len(targets) > 1
		for _, t := range targets {
			t.where = where
			if err := l.append(t, item.afterComma && len(targets) == 1); err != nil {
				return err
			}
		}
	}
	return nil
}

var errTooMany = errors.New("the targets are over the limit of 65536; narrow the ranges")

func (l *List) append(t Target, sameNode bool) error {
	if len(l.Targets) == Max {
		return errTooMany
	}
	if t.node = len(l.Targets); sameNode && t.node > 0 {
		t.node = l.Targets[t.node-1].node
	}
	l.Targets = append(l.Targets, t)
	return nil
}

// expand returns what one NID, name or range stands for.
func expand(text string, most int) (targets []Target, _ error) {
	if id, err := wire.ParseProcessID(text); err == nil && !id.NID.IsAny() && id.PID != wire.AnyPID {
		return []Target{{ProcessID: id}}, nil
	}
	host, netName, hasNet := strings.Cut(text, "@")
	if !isName(host) && !addressSyntax.MatchString(host) {
		return nil, fmt.Errorf("%s is not a NID, a host name or a range of them", escape.Quote(text))
	} else if !isName(host) {
		list, err := wire.ParseNIDList(text)
		if err != nil {
			return nil, err
		}
		nids, err := list.Expand(Max)
		for _, nid := range nids {
			targets = append(targets, Target{ProcessID: wire.ProcessID{NID: nid, PID: wire.LustrePID}})
		}
		return targets, err
	}
	if !hasNet {
		netName = "tcp"
	}
	net, err := wire.ParseNet(netName)
	if err != nil {
		return nil, err
	}
	// Until Resolve, the NID holds only the network.
	unresolved := wire.NIDFromAddr(net, netip.IPv4Unspecified())
	if !unresolved.Addr().IsValid() {
		return nil, fmt.Errorf("%s: the addresses of %s are numbers, so it takes no host name", escape.Quote(text), net)
	}
	names, err := ExpandNames(strings.TrimPrefix(host, "12345-"), most)
	for _, name := range names {
		targets = append(targets, Target{ProcessID: wire.ProcessID{NID: unresolved, PID: wire.LustrePID}, Name: name})
	}
	return targets, err
}
