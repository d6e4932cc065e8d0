// Package kernel reads the configuration of this host's kernel LNet, and changes
// nothing. Its sources are sysfs and debugfs, the show commands of lnetctl, and the
// files that the kernel is configured from. It can also have the kernel ping a peer.
package kernel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/config"
	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// State is how far the kernel's LNet has come.
type State uint8

// The states.
const (
	NotLoaded  State = iota
	Unreadable       // loaded, and no more can be told without root, or debugfs or lnetctl
	Stopped          // loaded, and not configured
	Running
)

// LNet is this host's kernel LNet.
type LNet struct {
	State State
	// Settings are those that it runs with or, unless it is Running, would start with.
	Settings *config.Settings
	// Files are where those come from, unless it is Running.
	Files []string
	// Err says why the files were refused. Settings then has only the ports.
	Err error
	// Unread says why a file of modprobe.d, which may concern LNet, was left out.
	Unread error
	// Installed reports that an LNet which is not loaded has a module or files here.
	Installed bool
	// Pending says why a mount would not use the files as they stand, or is empty.
	Pending string
	// DownRoutes are those that the kernel does not use at present.
	DownRoutes []transport.Route
}

// Read looks at this host. An LNet that is not loaded has no Settings unless its
// files set something.
func Read(ctx context.Context, host config.Host) *LNet { return read(ctx, "/", host) }

func read(ctx context.Context, root string, host config.Host) *LNet {
	k, sysfs := new(LNet), filepath.Join(root, hostnet.Sysfs)
	module := hostnet.ReadKernelLNet(sysfs)
	ports := config.File{Name: filepath.Join(sysfs, "module")}
	if module.Loaded {
		ports.Text = fmt.Sprintf("options lnet accept_port=%d accept_port_bulk=%d\n", module.Port, module.BulkPort) +
			parameters(sysfs, "ko2iblnd", "service", "peer_credits", "ipif_name")
	}
	onlyPorts, err := config.Parse(host, ports)
	if err != nil {
		onlyPorts = new(config.Settings)
	}
	onlyPorts.Warnings = nil
	switch {
	case !module.Loaded:
	case module.NIDsKnown:
		k.State = k.readDebugfs(filepath.Join(sysfs, "kernel/debug/lnet"), module.NIDs, onlyPorts)
	default:
		k.State = k.askLnetctl(ctx, onlyPorts)
	}
	if k.Settings = onlyPorts; k.State != Running {
		k.readFiles(root, host, ports)
	}
	return k
}

// parameters returns a modprobe line with those of a loaded module that are set.
func parameters(sysfs, module string, names ...string) string {
	dir := filepath.Join(sysfs, "module", module)
	if _, err := os.Stat(dir); err != nil {
		// Lustre 2.16 gives this name to a ko2iblnd that is built for Linux's own RDMA stack.
		dir = filepath.Join(sysfs, "module", "in_kernel_"+module)
	}
	var line string
	for _, name := range names {
		if value := hostnet.Attribute(dir, "parameters", name); value != "" && value != "(null)" {
			line += fmt.Sprintf(` %s="%s"`, name, strings.NewReplacer("\n", ";", "\r", ";", `"`, "").Replace(value))
		}
	}
	if line == "" {
		return ""
	}
	return "options " + module + line + "\n"
}

// readDebugfs adds the NIs and routes to s.
func (k *LNet) readDebugfs(dir string, nids []wire.NID, s *config.Settings) State {
	if !strings.Contains(hostnet.Attribute(dir, "nis"), wire.LoopbackNID().String()) {
		return Stopped
	}
	for _, nid := range nids {
		s.NIs = append(s.NIs, config.NI{Net: nid.Net(), NID: nid})
	}
	for line := range strings.Lines(hostnet.Attribute(dir, "routes")) {
		if f := strings.Fields(line); len(f) == 5 { // net, hops, priority, state and gateway
			hops, _ := strconv.Atoi(f[1])
			priority, _ := strconv.ParseUint(f[2], 10, 32)
			k.addRoute(s, shownRoute{f[0], f[4], hops, uint32(priority), f[3]})
		}
	}
	return Running
}

type shownRoute struct {
	Net, Gateway string
	Hop          int
	Priority     uint32
	State        string
}

func (k *LNet) addRoute(s *config.Settings, shown shownRoute) {
	net, netErr := wire.ParseNet(shown.Net)
	gateway, err := wire.ParseNID(shown.Gateway)
	if netErr != nil || err != nil {
		return // a heading
	}
	route := transport.Route{Net: net, Gateway: gateway, Hops: max(shown.Hop, 0), Priority: shown.Priority}
	if s.Routes = append(s.Routes, route); shown.State == "down" {
		k.DownRoutes = append(k.DownRoutes, route)
	}
}

// readFiles puts the loaded module's parameters after modprobe's files, so that they win.
func (k *LNet) readFiles(root string, host config.Host, loaded config.File) {
	const lists = `options lnet networks="" ip2nets="" routes=""` + "\n"
	given := parameters(filepath.Join(root, hostnet.Sysfs), "lnet", "networks", "ip2nets", "routes", "forwarding")
	if strings.Contains(given, " networks=") || strings.Contains(given, " ip2nets=") {
		loaded.Text += lists
	}
	loaded.Text += given
	options, err := modprobeFiles(root)
	if errors.Is(err, fs.ErrPermission) { // Hardened hosts keep other software's files private.
		k.Unread, err = err, nil
	}
	files := slices.Clone(options)
	if more, confErr := config.Open(filepath.Join(root, "etc/lnet.conf")); !errors.Is(confErr, fs.ErrNotExist) {
		files, err = append(files, more...), cmp.Or(err, confErr)
	}
	if k.Err = err; err != nil {
		return
	}
	k.Installed = len(files) > 0 || hasModule(root)
	files = slices.DeleteFunc(files, func(f config.File) bool { return !hasSettings(f.Text) })
	if given != "" {
		k.Files = []string{"the lnet module's parameters"}
	}
	for _, file := range files {
		k.Files = append(k.Files, file.Name)
	}
	s, err := config.Parse(host, append(files, loaded)...)
	switch {
	case err != nil:
		k.Err = err
		return
	case k.State == NotLoaded && len(s.Positions()) == 0:
		k.Settings, k.Files = nil, nil
		return
	}
	s.Warnings = slices.DeleteFunc(s.Warnings, func(w config.Warning) bool { return w.File == loaded.Name || len(files) == 0 })
	k.Settings = s
	lacksSome := func(files ...config.File) bool {
		part, err := config.Parse(host, files...)
		return err == nil && (len(part.NIs) != len(s.NIs) || len(part.Routes) != len(s.Routes))
	}
	switch {
	case k.State == Stopped && lacksSome(loaded):
		k.Pending = "the files have networks or routes that the loaded module lacks, and a mount does not read them"
	case k.State == NotLoaded && lacksSome(options...):
		k.Pending = "some networks or routes are only in /etc/lnet.conf, and a mount that loads the module does not read it"
	}
}

// modprobeFiles returns those that concern LNet. As for modprobe, they are in the order of
// their names, and a file hides those of the same name in the later directories.
func modprobeFiles(root string) (files []config.File, failure error) {
	hidden := map[string]bool{}
	for _, dir := range []string{"etc", "run", "usr/local/lib", "usr/lib", "lib"} {
		dir = filepath.Join(root, dir, "modprobe.d")
		entries, err := os.ReadDir(dir)
		if err != nil {
			continue
		}
		more, err := config.Open(dir)
		failure = cmp.Or(failure, err)
		for _, file := range more {
			if filepath.Ext(file.Name) == ".conf" && !hidden[filepath.Base(file.Name)] {
				files = append(files, file)
			}
		}
		for _, entry := range entries {
			hidden[entry.Name()] = true
		}
	}
	slices.SortFunc(files, func(a, b config.File) int { return cmp.Compare(filepath.Base(a.Name), filepath.Base(b.Name)) })
	return files, failure
}

// hasModule reports whether modprobe would find lnet for the running kernel.
func hasModule(root string) bool {
	release := hostnet.Attribute(root, "proc/sys/kernel/osrelease")
	index, _ := os.ReadFile(filepath.Join(root, "lib/modules", release, "modules.dep"))
	return strings.Contains(string(index), "/lnet.ko")
}

func hasSettings(text string) bool {
	for line := range strings.Lines(text) {
		if line = strings.TrimSpace(line); line != "" && line[0] != '#' {
			return true
		}
	}
	return false
}

// Describe says whose configuration Settings is.
func (k *LNet) Describe() string {
	if k.State == Running {
		return "this host's kernel LNet, as it runs"
	}
	why := [...]string{NotLoaded: "is not loaded", Unreadable: "could not be read", Stopped: "is loaded but not configured"}[k.State]
	from := "its defaults"
	if k.Files != nil {
		from = strings.Join(k.Files, ", ")
	}
	return fmt.Sprintf("this host's kernel LNet, which %s, by %s", why, from)
}
