package vmtest_test

import (
	"strconv"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

const newer, older vmtest.Release = "2.17.0", "2.15.8"

func TestKernelsPingEachOther(t *testing.T) {
	newer.Need(t)
	older.Need(t)
	a, b := vmtest.Pair(t)
	kernels := map[string]*vmtest.Kernel{"10.0.0.1": a.LoadLNet(t, newer, nil), "10.0.0.2": b.LoadLNet(t, older, nil)}
	for _, k := range kernels {
		k.AddNet(t, "tcp", "eth0")
		k.AddNet(t, "o2ib", "eth0")
		k.Load(t, "lnet_selftest")
		if got := k.Run(t, "cat", "/sys/module/ksocklnd/parameters/zc_min_payload"); got != "16384\n" {
			t.Errorf("zc_min_payload is %q", got)
		}
	}
	for from, to := range map[string]string{"10.0.0.1": "10.0.0.2", "10.0.0.2": "10.0.0.1"} {
		for _, net := range []string{"@tcp", "@o2ib"} {
			out := kernels[from].Lnetctl(t, "ping --timeout 60 --source "+from+net+" "+to+net)
			if !strings.Contains(out, "nid: "+to+"@tcp") || !strings.Contains(out, "nid: "+to+"@o2ib") {
				t.Errorf("%s pinged %s%s:\n%s", from, to, net, out)
			}
		}
		kernels[from].CheckLog(t)
	}
}

func TestRouterLeavesHalfTheMemory(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, r vmtest.Release) {
		lab := nstest.New(t)
		guest := vmtest.Boot(t, lab, "router")
		guest.Plug(t, lab.Switch(t), "10.0.0.1/24")
		k := guest.LoadLNet(t, r, nil)
		k.AddNet(t, "tcp", "eth0")
		k.Forward(t)
		out := k.Sh(t, `awk '/^MemTotal/ { all = $2 } /^MemAvailable/ { printf "%d", 100 * $2 / all }' /proc/meminfo`)
		if percent, err := strconv.Atoi(out); err != nil || percent < 50 {
			t.Errorf("%s%% of the memory is available, want at least 50%%", out)
		}
	})
}

func TestFileSystem(t *testing.T) {
	newer.Need(t)
	a, b := vmtest.Pair(t)
	server, client := a.LoadLNet(t, newer, nil), b.LoadLNet(t, newer, nil)
	server.AddNet(t, "tcp", "eth0")
	client.AddNet(t, "tcp", "eth0")
	server.ServeFileSystem(t, "test", "10.0.0.1@tcp")
	dir := client.Mount(t, "test", "10.0.0.1@tcp")
	client.Sh(t, `head -c 3M /dev/urandom >/run/data
dd if=/run/data of=`+dir+`/data bs=1M conv=fsync
lctl set_param ldlm.namespaces.*.lru_size=clear
cmp /run/data `+dir+`/data`)
	server.CheckLog(t)
	client.CheckLog(t)
}
