package vmtest

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

// lustreVariable names a directory with one subdirectory a Lustre release, each
// holding modules/*.ko, built for the guests' kernel, and the tools in sbin/.
// The repository cannot provide these, so their tests may skip even in CI.
const lustreVariable = "LNETGO_LUSTRE"

// A Release is a version of Lustre, such as "2.17.0".
type Release string

// EachRelease runs test as a subtest for every release at hand.
func EachRelease(t *testing.T, test func(*testing.T, Release)) {
	t.Helper()
	found, _ := filepath.Glob(filepath.Join(lustreDir(t), "*", "modules"))
	if found == nil {
		t.Fatalf("%s=%s has no RELEASE/modules", lustreVariable, lustreDir(t))
	}
	for _, modules := range found {
		name := filepath.Base(filepath.Dir(modules))
		t.Run(name, func(t *testing.T) { test(t, Release(name)) })
	}
}

// Need skips the test unless the release is at hand.
func (r Release) Need(t testing.TB) {
	t.Helper()
	if _, err := os.Stat(r.dir(t)); err != nil {
		t.Skipf("needs Lustre %s in %s: %v", r, lustreVariable, err)
	}
}

// AtLeast reports whether r is that release or a later one. A name that is no
// number, such as "master", is the latest.
func (r Release) AtLeast(other Release) bool {
	var have, want [3]int
	if _, err := fmt.Sscanf(string(r), "%d.%d.%d", &have[0], &have[1], &have[2]); err != nil {
		return true
	}
	_, err := fmt.Sscanf(string(other), "%d.%d.%d", &want[0], &want[1], &want[2])
	return err == nil && slices.Compare(have[:], want[:]) >= 0
}

func (r Release) dir(t testing.TB) string {
	t.Helper()
	return filepath.Join(lustreDir(t), string(r))
}

func lustreDir(t testing.TB) string {
	t.Helper()
	dir := os.Getenv(lustreVariable)
	if dir == "" {
		t.Skipf("needs Lustre's modules and tools, in the directory that %s names", lustreVariable)
	}
	if !filepath.IsAbs(dir) {
		t.Fatalf("%s=%s is not an absolute path", lustreVariable, dir)
	}
	return dir
}

// ModuleOptions holds the parameters of modules, as in
// {"lnet": "accept=all lnet_retry_count=0"}.
type ModuleOptions map[string]string

var defaultOptions = ModuleOptions{
	// Bulk must ask for zero-copy ACKs, as it does on real hardware. A kernel that
	// recognises its hypervisor would override this; plain QEMU is not one.
	"ksocklnd": "zc_min_payload=16384",
	// A router's default of 1 GiB does not always fit in a guest.
	"lnet": "large_router_buffers=256",
}

// A Kernel is a guest that runs kernel LNet, with lnetctl, lctl and lst on its PATH.
type Kernel struct {
	*Guest
	Release Release

	options ModuleOptions
	loaded  []string
	own     []string // those that are Lustre's, in the order of loading
	checked int      // how much of the log CheckLog has seen
}

// LoadLNet starts the guest's kernel LNet, with no network yet.
func (g *Guest) LoadLNet(t testing.TB, r Release, options ModuleOptions) *Kernel {
	t.Helper()
	r.Need(t)
	testenv.NeedTool(t, "insmod")
	g.path = filepath.Join(r.dir(t), "sbin") + ":" + g.path
	k := &Kernel{Guest: g, Release: r, options: options}
	k.Load(t, "lnet")
	k.Lnetctl(t, "lnet configure")
	return k
}

// Load loads modules, such as "lnet_selftest", after those that they need.
func (k *Kernel) Load(t testing.TB, modules ...string) {
	t.Helper()
	for _, name := range modules {
		if slices.Contains(k.loaded, name) {
			continue
		}
		k.loaded = append(k.loaded, name)
		path := filepath.Join(k.Release.dir(t), "modules", name+".ko")
		if _, err := os.Stat(path); err != nil {
			if !slices.Contains(bootModules, name) {
				k.Run(t, "modprobe", name) // one of the kernel's own
			}
			continue
		}
		if needs := moduleInfo(t, path, "depends"); needs != "" {
			k.Load(t, strings.Split(needs, ",")...)
		}
		k.Run(t, append([]string{"insmod", path}, strings.Fields(defaultOptions[name]+" "+k.options[name])...)...)
		k.own = append(k.own, moduleInfo(t, path, "name")) // 2.16 gives ko2iblnd another.
	}
}

// UnloadSelftest fails the test if an RPC or a session has leaked, since rmmod then never
// returns. Load can load the module again.
func (k *Kernel) UnloadSelftest(t testing.TB) {
	t.Helper()
	k.Sh(t, `rmmod lnet_selftest >/dev/null 2>&1 &
		for i in $(seq 60); do [ -d /sys/module/lnet_selftest ] || exit 0; sleep 1; done
		dmesg | tail -n 20; exit 1`)
	isSelftest := func(name string) bool { return name == "lnet_selftest" }
	k.loaded, k.own = slices.DeleteFunc(k.loaded, isSelftest), slices.DeleteFunc(k.own, isSelftest)
}

// Unload stops LNet and removes Lustre's modules, which is when they look for
// leaks. It then has the kernel check every slab, and fails the test as
// CheckUnharmed does. Our own nodes must have ended.
func (k *Kernel) Unload(t testing.TB, expected ...string) {
	t.Helper()
	k.UnloadSelftest(t) // It keeps LNet in use.
	k.AwaitNoQueuePairs(t)
	k.Lnetctl(t, "lnet unconfigure")
	for _, name := range slices.Backward(k.own) {
		k.Run(t, "rmmod", name)
	}
	k.own, k.loaded = nil, nil
	k.CheckSlabs(t, expected...)
}

// CheckSlabs has the kernel check every slab, and then calls CheckUnharmed.
func (k *Kernel) CheckSlabs(t testing.TB, expected ...string) {
	t.Helper()
	k.Sh(t, `for slab in /sys/kernel/slab/*; do echo 1 2>/dev/null >$slab/validate || true; done`)
	k.CheckUnharmed(t, expected...)
}

// RenewO2IB removes the network o2ib and adds it again. Our own nodes must have ended.
//
// It is for a kernel that has lost a connection under load. ko2iblnd advances a region's
// key when it queues the registration, and Soft-RoCE only when it carries that out. After
// a flush the two differ, and each later use of the region breaks its connection.
func (k *Kernel) RenewO2IB(t testing.TB, nic string) {
	t.Helper()
	k.AwaitNoQueuePairs(t)
	k.Lnetctl(t, "net del --net o2ib")
	k.Lnetctl(t, "set recovery_limit 0")
	k.AddNet(t, "o2ib", nic)
}

// AwaitNoQueuePairs reports whether the o2ib connections have gone within a minute or so.
// 2.15.8 can panic if an o2ib network stops before then.
func (k *Kernel) AwaitNoQueuePairs(t testing.TB) bool {
	t.Helper()
	return k.Try(t, "sh", "-c", `lnetctl set recovery_limit 1
for i in $(seq 60); do rdma resource show qp | grep -q 'type RC' || exit 0; sleep 1; done; exit 1`).Status == 0
}

func moduleInfo(t testing.TB, module, key string) string {
	t.Helper()
	f, err := elf.Open(module)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = f.Close() }()
	section := f.Section(".modinfo")
	if section == nil {
		t.Fatalf("%s is not a kernel module", module)
	}
	info, err := section.Data()
	if err != nil {
		t.Fatal(err)
	}
	for entry := range strings.SplitSeq(string(info), "\x00") {
		if value, ok := strings.CutPrefix(entry, key+"="); ok {
			return value
		}
	}
	return ""
}

// Lnetctl runs lnetctl with the given words, which must succeed, as in
// "route add --net tcp1 --gateway 10.0.0.9@tcp".
func (k *Kernel) Lnetctl(t testing.TB, words string) string {
	t.Helper()
	return k.Run(t, append([]string{"lnetctl"}, strings.Fields(words)...)...)
}

// PingVerb returns the start of an lnetctl ping that waits for that many seconds.
// 2.16.1 refuses any timeout, and waits for three minutes without one.
func (k *Kernel) PingVerb(seconds int) string {
	if k.Release == "2.16.1" {
		return "ping "
	}
	return fmt.Sprintf("ping --timeout %d ", seconds)
}

// AddNet puts an interface on a net, such as "tcp1" or "o2ib". An o2ib
// interface needs SoftRoCE first.
func (k *Kernel) AddNet(t testing.TB, net, nic string) {
	t.Helper()
	if strings.HasPrefix(net, "o2ib") {
		k.Load(t, "ko2iblnd")
	} else {
		k.Load(t, "ksocklnd")
	}
	k.Lnetctl(t, "net add --skip-mr-route-setup --net "+net+" --if "+nic)
}

// Forward makes the kernel a router, and returns once it forwards. From 2.17
// that takes the sum of two parameters, 110 s, so they are lowered meanwhile.
func (k *Kernel) Forward(t testing.TB) {
	t.Helper()
	k.Sh(t, `cd /sys/module/lnet/parameters
interval=$(cat alive_router_check_interval); echo 1 >alive_router_check_interval
timeout=$(cat router_ping_timeout); echo 1 >router_ping_timeout
lnetctl set routing 1
while dmesg | grep 'Message forwarding' | tail -n 1 | grep -q 'will be enabled'; do sleep 1; done
echo $interval >alive_router_check_interval; echo $timeout >router_ping_timeout`)
}

// ServeFileSystem starts a file system in memory: an MGS with an MDT, and one
// OST. The nid is one of the kernel's own. It needs osd_wbcfs, new in 2.17.
func (k *Kernel) ServeFileSystem(t testing.TB, name, nid string) {
	t.Helper()
	k.Load(t, "osd_wbcfs", "mgs", "mgc", "mdt", "mdd", "lod", "osp", "ofd", "lustre", "lov", "osc")
	for _, target := range []string{"MDT", "OST"} {
		k.Sh(t, fmt.Sprintf(`mkdir -p /run/%[1]s
export OSD_WBC_TGT_TYPE=%[1]s OSD_WBC_INDEX=0 OSD_WBC_PRIMARY_MDT=1 OSD_WBC_FSNAME=%[2]s OSD_WBC_MGS_NID=%[3]s
mount.lustre lustre-wbcfs /run/%[1]s`, target, name, nid))
	}
}

// Mount mounts the file system of that name whose MGS is at nid, and returns
// the directory.
func (k *Kernel) Mount(t testing.TB, name, nid string) string {
	t.Helper()
	k.Load(t, "lustre", "mgc", "osc")
	dir := "/run/" + name
	k.Sh(t, fmt.Sprintf("mkdir -p %[1]s; mount.lustre %[2]s:/%[3]s %[1]s", dir, nid, name))
	return dir
}
