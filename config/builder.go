package config

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/lnetgo/lnetgo/internal/escape"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// builder gathers Settings from files of any kind. The first error sticks: after it,
// methods return zero values and the result is thrown away.
//
// A line number also says which file it is in: each file has linesPerFile of them.
type builder struct {
	Settings
	files []string
	host  Host
	err   error

	expanded int // what ranges have stood for so far
	warned   map[string]bool
	// kernelTuning names the settings that only a kernel has a use for.
	kernelTuning     []string
	kernelTuningLine int

	// What the LND modules' options give to NIs, wherever those are written.
	moduleTunables map[string]map[string]int
	ipifName       string

	// Where each thing was written, for the checks that need the whole file.
	globalLines map[string]int
	niLines     []int
	routeLines  []int

	routeIndex map[routeID]int
	peerIndex  map[wire.NID]int // by any of a peer's NIDs
}

type routeID struct {
	net     wire.Net
	gateway wire.NID
}

func newBuilder(host Host) *builder {
	return &builder{
		Settings: Settings{Global: map[string]int{}, Buffers: map[string]int{}, Options: map[string]string{}, positions: Positions{}},
		host:     host, ipifName: "ib0", moduleTunables: map[string]map[string]int{"ksocklnd": {}, "ko2iblnd": {}},
		warned: map[string]bool{}, globalLines: map[string]int{},
		routeIndex: map[routeID]int{}, peerIndex: map[wire.NID]int{},
	}
}

const linesPerFile = 2 * MaxFileSize

// addFile returns the number of the file's line 0.
func (b *builder) addFile(name string) int {
	b.files = append(b.files, name)
	return (len(b.files) - 1) * linesPerFile
}

func (b *builder) position(line int) Position {
	if len(b.files) == 0 {
		return Position{}
	}
	return Position{b.files[line/linesPerFile], line % linesPerFile}
}

func (b *builder) remember(line int, name string) { b.positions[name] = b.position(line) }

// lineName names another line, in a message about the line here.
func (b *builder) lineName(line, here int) string {
	p := b.position(line)
	if line/linesPerFile == here/linesPerFile {
		return fmt.Sprintf("line %d", p.Line)
	}
	return fmt.Sprintf("line %d of %s", p.Line, p.File)
}

func (b *builder) failed() bool { return b.err != nil }

func (b *builder) failf(line int, format string, args ...any) {
	b.check(line, fmt.Errorf(format, args...))
}

// check records err, and reports whether all is well so far.
func (b *builder) check(line int, err error) bool {
	if err != nil && b.err == nil {
		b.err = &Error{b.position(line), err}
	}
	return b.err == nil
}

// warnf gives each warning once, at the first line that earns it.
func (b *builder) warnf(line int, format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !b.warned[text] {
		b.warned[text] = true
		b.Warnings = append(b.Warnings, Warning{b.position(line), text})
	}
}

func (b *builder) ignore(line int, what, why string) { b.warnf(line, "%s is ignored: %s", what, why) }

// onlyForKernel adds a setting to those that one warning sums up.
func (b *builder) onlyForKernel(line int, name string) {
	if id := "tuning " + name; !b.warned[id] {
		b.warned[id] = true
		b.kernelTuning, b.kernelTuningLine = append(b.kernelTuning, name), cmp.Or(b.kernelTuningLine, line)
	}
}

// value reads the value of a setting, and notes it if we ignore that setting.
func (b *builder) value(line int, k key, text string) int {
	b.remember(line, k.name)
	v, err := k.parse(text)
	if b.check(line, err) && k.kernelOnly {
		b.onlyForKernel(line, k.name)
	}
	return v
}

func (b *builder) setGlobal(line int, k key, text string) {
	b.Global[k.name], b.globalLines[k.name] = b.value(line, k, text), line
}

// spend charges what a range stands for to the file's limit.
func (b *builder) spend(line, count int, what string) bool {
	if count > 1 {
		if b.expanded += count; b.expanded > MaxExpansion {
			b.failf(line, "with %s, the file's ranges expand past the limit of %d; narrow them", escape.Quote(what), MaxExpansion)
		}
	}
	return !b.failed()
}

func (b *builder) net(line int, text string) wire.Net {
	net, err := wire.ParseNet(text)
	b.check(line, err)
	return net
}

// nids reads one NID, or a list or range of them.
func (b *builder) nids(line int, text string) []wire.NID {
	list, err := wire.ParseNIDList(text)
	if b.check(line, err) && list.IsEmpty() {
		b.failf(line, "a NID is missing; write one as in 192.0.2.1@tcp")
	}
	if b.failed() {
		return nil
	}
	nids, err := list.Expand(MaxExpansion)
	if !b.check(line, err) || !b.spend(line, len(nids), text) {
		return nil
	}
	return nids
}

// addNI adds an interface, or merges the tunables of a repeated one. Either
// its name or its NID may be missing; with neither it is the default one.
func (b *builder) addNI(line int, ni NI) {
	if b.failed() || ni.Net.Type() == wire.Lo {
		return
	}
	b.resolve(line, &ni)
	for _, known := range b.NIs {
		if known.Net == ni.Net && known.Interface == ni.Interface && known.NID == ni.NID {
			maps.Copy(known.Tunables, ni.Tunables)
			return
		}
	}
	if len(b.NIs) == transport.MaxInterfaces {
		b.failf(line, "a node has at most %d interfaces", transport.MaxInterfaces)
	}
	tunables := map[string]int{}
	maps.Copy(tunables, ni.Tunables)
	ni.Tunables = tunables
	b.NIs, b.niLines = append(b.NIs, ni), append(b.niLines, line)
}

// resolve fills in what the host says of ni. An export names the NID of the
// machine that wrote it, so the interface decides where the two disagree.
func (b *builder) resolve(line int, ni *NI) {
	if lndModules[ni.Net.Type()] == "" {
		b.ignore(line, "network "+ni.Net.String(), "only tcp and o2ib networks are supported")
		return
	}
	written := ni.NID
	if ni.Interface == "" {
		if external := b.host.external(); written.IsValid() {
			ni.Interface = b.host.owner(written.Addr())
		} else if ni.Net.Type() == wire.O2IB {
			if ni.Interface = b.ipifName; len(external) > 0 && external[0].Name != b.ipifName {
				b.warnf(line, "%s names no interface, so it takes %s (ko2iblnd's ipif_name); Lustre 2.17 refuses to start unless that is the first, so write %[1]s(%[2]s)", ni.Net, b.ipifName)
			}
		} else if len(external) > 0 {
			ni.Interface = external[0].Name
		}
	}
	link := b.host.named(ni.Interface)
	switch addr := link.addrFor(ni.Net.Type()); {
	case link.subnet(written.Addr()).IsValid():
	case addr.IsValid():
		if ni.NID = wire.NIDFromAddr(ni.Net, addr); written.IsValid() {
			b.warnf(line, "%s is not an address of %s on this host, where that interface gives %s", written, ni.Interface, ni.NID)
		}
	case ni.Interface != "":
		b.warnf(line, "this host has no interface %s that is up and has an address for %s", ni.Interface, ni.Net)
	case written.IsValid():
		b.warnf(line, "no interface of this host has the address of %s", written)
	default:
		b.warnf(line, "%s names no interface, and this host has none but loopback", ni.Net)
	}
}

func (b *builder) addRoute(line int, r transport.Route) {
	if r.Net.Type() == wire.Lo || r.Gateway.Net().Type() == wire.Lo {
		b.failf(line, "a route cannot lead to or through the loopback network")
	} else if r.Net == r.Gateway.Net() {
		b.failf(line, "the gateway %s is on %s, the network that it should lead to; give its NID on one of this host's networks", r.Gateway, r.Net)
	}
	id := routeID{r.Net, r.Gateway}
	if i, repeated := b.routeIndex[id]; !repeated {
		b.routeIndex[id] = len(b.Routes)
		b.Routes, b.routeLines = append(b.Routes, r), append(b.routeLines, line)
	} else if b.Routes[i] != r {
		b.warnf(line, "the route to %s through %s repeats that of %s with other values; as in the kernel, the first counts", r.Net, r.Gateway, b.lineName(b.routeLines[i], line))
	}
}

// addPeer returns the peer with that primary NID, which it adds if it is new.
func (b *builder) addPeer(line int, primary wire.NID) int {
	if i, ok := b.peerIndex[primary]; ok && b.Peers[i].NIDs[0] == primary {
		return i
	}
	b.remember(line, primary.String())
	b.Peers = append(b.Peers, transport.StaticPeer{})
	b.addPeerNID(line, len(b.Peers)-1, primary)
	return len(b.Peers) - 1
}

func (b *builder) addPeerNID(line, peer int, nid wire.NID) {
	if owner, ok := b.peerIndex[nid]; ok {
		if owner != peer {
			b.failf(line, "%s already belongs to the peer %s; list each NID under one peer only", nid, b.Peers[owner].NIDs[0])
		}
		return
	}
	p := &b.Peers[peer]
	if p.NIDs = append(p.NIDs, nid); len(p.NIDs) >= wire.MaxInterfaces {
		b.failf(line, "the peer %s has more than %d NIDs, the most that a node can have", p.NIDs[0], wire.MaxInterfaces-1)
	}
	b.peerIndex[nid] = peer
}

func (b *builder) finish() (*Settings, error) {
	if !b.failed() {
		for netType, module := range lndModules {
			b.applyTunables(netType, b.moduleTunables[module])
		}
		b.checkWhole()
	}
	if b.failed() {
		return nil, b.err
	}
	slices.SortStableFunc(b.Warnings, func(x, y Warning) int {
		return cmp.Or(cmp.Compare(slices.Index(b.files, x.File), slices.Index(b.files, y.File)), cmp.Compare(x.Line, y.Line))
	})
	for i, r := range b.Routes {
		b.remember(b.routeLines[i], RouteName(r))
	}
	for i, ni := range b.NIs {
		b.remember(b.niLines[i], ni.NID.String())
	}
	s := b.Settings
	return &s, nil
}
