package packaging_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// bootSystemd runs systemd with no unit but ours, whose log it follows. The guest
// keeps its changes to itself, so the files go where a package puts them.
const bootSystemd = `cp "$0" /usr/bin/lnet
echo "LNET_OPTIONS=\"$1\"" >/etc/default/lnetgo
chmod 666 /dev/infiniband/* # as rdma-core's udev rules do
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /run/units/lnetgo.service.d
cp lnetgo.service /run/units
cd /run/units
printf '[Service]\nStandardOutput=append:/run/lnetgo.log\n' >lnetgo.service.d/log.conf
printf '[Unit]\nWants=lnetgo.service\n' | tee default.target sysinit.target basic.target >/run/lnetgo.log
tail -f /run/lnetgo.log &
export container=test SYSTEMD_UNIT_PATH=/run/units SYSTEMD_GENERATOR_PATH=/nowhere SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/nowhere
exec unshare --pid --fork --mount-proc /lib/systemd/systemd --log-target=kmsg`

func TestServiceUnderSystemd(t *testing.T) {
	testenv.NeedFile(t, "/lib/systemd/systemd", "Debian's systemd")
	g := vmtest.Single(t)
	lnet := testenv.Build(t, "./cmd/lnet")
	const options = "--nid 10.0.0.1@tcp,10.0.0.1@o2ib --allow 10.0.0.[2-3]@tcp --allow 10.0.0.2@o2ib"
	if line := g.Start(t, "/bin/sh", "-ec", bootSystemd, lnet, options).WaitFor(t, `^(listening|lnet).*`)[0]; !strings.HasPrefix(line, "listening") {
		t.Fatal(line)
	}

	status := g.Sh(t, "cat /proc/$(cat /sys/fs/cgroup/system.slice/lnetgo.service/cgroup.procs)/status")
	const bindServiceAlone = "0000000000000400"
	for _, want := range []string{`Uid:\t[1-9]`, `CapEff:\t` + bindServiceAlone, `CapBnd:\t` + bindServiceAlone, `NoNewPrivs:\t1`, `Seccomp:\t2`} {
		if !regexp.MustCompile(want).MatchString(status) {
			t.Errorf("there is no %s in:\n%s", want, status)
		}
	}
	for _, net := range []string{"@tcp", "@o2ib"} {
		g.Run(t, lnet, "bench", "10.0.0.1"+net, "--nid", "10.0.0.2"+net, "--op", "put,get", "--size", "256K", "--count", "2", "--warmup", "0", "--verify", "--timeout", "2m")
		if got := g.Try(t, lnet, "ping", "10.0.0.1"+net, "--nid", "10.0.0.4"+net, "-c", "1", "--timeout", "2m"); got.Status != 1 {
			t.Errorf("a stranger on %s got status %d: %s", net, got.Status, got.Output())
		}
	}
	// Root finds the service's control socket by itself.
	counters := g.Run(t, lnet, "net", "show", "-v", "2")
	if refusing := regexp.MustCompile(`refused_not_allowed_total: [1-9]`).FindAllString(counters, -1); len(refusing) != 2 {
		t.Errorf("both interfaces should have counted a refusal:\n%s", counters)
	}
}
