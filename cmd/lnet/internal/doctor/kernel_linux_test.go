package doctor_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
)

// withKernel returns a user who sees these files in place of /sys/module, debugfs and /etc.
func withKernel(t *testing.T, h *nstest.Host, files map[string]string) user {
	dir := t.TempDir()
	for _, name := range []string{"module", "debug", "etc"} {
		files[name+"/unused"] = ""
	}
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		} else if err := os.WriteFile(path, []byte(text), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	const script = `mount --bind $0/module /sys/module && mount --bind $0/debug /sys/kernel/debug && mount --bind $0/etc /etc && PATH=$0:$PATH exec "$@"`
	return user{on: h.Launcher, prefix: []string{"unshare", "-m", "sh", "-c", script, dir}}
}

// The kernel here is a set of files. TestAgreesWithMount has real ones.
func TestFollowsTheKernel(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a, _ := n.host(t, "a", "10.0.0.1")
	gateway, _ := n.host(t, "gateway", "10.0.0.9", "10.1.0.9")
	b, _ := n.host(t, "b", "10.1.0.2")
	root(gateway.Launcher).serve(t, "--port 6988 --forward --nid 10.0.0.9@tcp,10.1.0.9@tcp1")
	root(b.Launcher).serve(t, "--port 6988 --nid 10.1.0.2@tcp1 --route tcp=10.1.0.9@tcp1")
	a.IP(t, "route add default via 10.0.0.9")
	const (
		far, nis, routes, parameters = "10.1.0.2@tcp1", "debug/lnet/nis", "debug/lnet/routes", "module/lnet/parameters/"
		heading, running             = "nid status alive\n", "nid status alive\n0@lo up 0\n10.0.0.1@tcp up -1\n"
		route                        = "Routing disabled\nnet hops priority state router\ntcp1 -1 0 up 10.0.0.9@tcp\n"
		options                      = `options lnet networks=tcp(eth0) routes="tcp1 10.0.0.9@tcp"`
		lnetctl                      = `#!/bin/sh
case $1 in
net) printf 'net:\n- net type: tcp\n  local NI(s):\n  - nid: 10.0.0.1@tcp\n';;
route) printf 'route:\n- {net: tcp1, gateway: 10.0.0.9@tcp, hop: -1, priority: 0, state: up}\n';;
peer) printf 'peer:\n- peer ni:\n  - nid: 10.1.0.2@tcp1\n    health stats: {health value: 700}\n';;
esac`
	)
	tests := map[string]func(*testing.T){}
	for name, c := range map[string]struct {
		files           map[string]string
		status          int
		findings, shows string
		pings           bool
	}{
		"Routed":       {map[string]string{nis: running, routes: route}, 0, "note nid-owned", `^ok config: .*as it runs`, true},
		"NoRoute":      {map[string]string{nis: running}, 1, "fail no-route, note nid-owned", "lnetctl route add --net tcp1", false},
		"NoNetwork":    {map[string]string{nis: heading + "0@lo up 0\n"}, 1, "fail no-route", "started with no network", false},
		"RouteDown":    {map[string]string{nis: running, routes: "tcp1 -1 0 down 10.0.0.9@tcp"}, 1, "fail route-down, note nid-owned", `^ok ping`, true},
		"NoDebugfs":    {map[string]string{"lnetctl": lnetctl}, 0, "warn unhealthy", "10.1.0.2@tcp1 has health 700", true},
		"Unreadable":   {map[string]string{"etc/modprobe.d/lustre.conf": options}, 0, "", `could not be read, by /etc/modprobe.d/lustre.conf`, true},
		"Unconfigured": {map[string]string{nis: heading, parameters + "networks": "tcp(eth0)\n", parameters + "routes": "tcp1 10.0.0.9@tcp\n"}, 0, "", "not configured, by the lnet module's parameters", true},
		"NotReloaded":  {map[string]string{nis: heading, "etc/modprobe.d/lustre.conf": options}, 0, "warn bad-config", "lustre_rmmod", true},
		"HiddenFile":   {map[string]string{nis: heading, "etc/modprobe.d/lustre.yaml": "net: 7", "etc/modprobe.d/z.conf": options}, 0, "warn bad-config", "by /etc/modprobe.d/z.conf$", true},
		"BadFile":      {map[string]string{nis: heading, "etc/lnet.conf": "net:\n- net type: ib"}, 1, "fail bad-config", "/etc/lnet.conf:2: ", false},
	} {
		tests[name] = func(t *testing.T) {
			c.files[parameters+"accept_port"], c.files[parameters+"accept"] = "6988\n", "secure\n"
			u := withKernel(t, a, c.files)
			u.doctor(t, ample+far).want(t, c.status, c.findings, c.shows)
			if c.pings {
				u.start(t, "ping -c 1 "+ample+far).Succeed(t)
			}
			if name == "Routed" {
				u.start(t, "bench -c 1 --size 1K "+ample+far).Succeed(t)
				u.wantPing(t, "--no-kernel "+ample+"10.0.0.9@tcp", 1, "refused")
				u.wantPing(t, "--port 7988 "+ample+"10.0.0.9@tcp", 1, "refused")
			}
		}
	}
	together(t, tests)
}

func TestKernelPingsFromItsOwnNID(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a, _ := n.host(t, "a", "10.0.0.1")
	const lnetctl = `#!/bin/sh
case "$*" in
peer*) exit 1;;
*--timeout*) echo "invalid timeout param"; exit 1;;
*10.0.0.[29]@o2ib | *10.1.0.2@o2ib1 | *7@kfi) printf 'ping:\n- primary nid: %s\n  peer_ni:\n  - nid: %s\n' $2 $2;;
*10.0.0.4@o2ib) sleep 60;;
*) printf "manage:\n- ping:\n  errno: -5\n  descr: ! 'failed to ping %s: Input/output error'\n" $2;;
esac`
	tests := map[string]func(*testing.T){}
	for target, c := range map[string]struct {
		status          int
		findings, shows string
	}{
		"10.0.0.2@o2ib":                   {0, "", `^ok kernel ping: 10.0.0.2@o2ib answered(.|\n)*^untested: each rail`},
		"7@kfi":                           {0, "", `^ok kernel ping: 7@kfi answered`},
		"10.0.0.3@o2ib":                   {1, "fail unreachable, ", "cannot reach 10.0.0.3@o2ib: input/output error"},
		"10.0.0.4@o2ib":                   {1, "fail unreachable, ", "cannot reach 10.0.0.4@o2ib: no answer"},
		"10.1.0.2@o2ib1":                  {0, "", `^ok kernel ping: 10.0.0.9@o2ib answered.*\nok kernel ping: 10.1.0.2@o2ib1(.|\n)*has a route back to o2ib;`},
		"10.1.0.3@o2ib1":                  {1, "fail likely no-way-back, ", ""},
		"10.2.0.2@o2ib2":                  {1, "fail gateway-down, ", "the gateway 10.0.0.8@o2ib"},
		"10.0.0.3@o2ib:10.0.0.2@o2ib:/fs": {0, "warn server-down, ", `^untested: .*the MGS, the file system fs and its servers`},
		"10.0.0.3@o2ib:/fs":               {1, "fail unreachable, ", ""},
	} {
		tests[target] = func(t *testing.T) {
			withKernel(t, a, map[string]string{
				"lnetctl": lnetctl, "module/lnet/parameters/accept_port": "988",
				"debug/lnet/nis":    "0@lo up 0\n10.0.0.1@o2ib up -1\n1@kfi up -1\n",
				"debug/lnet/routes": "o2ib1 -1 0 up 10.0.0.9@o2ib\no2ib2 -1 0 up 10.0.0.8@o2ib\n",
			}).doctor(t, short+target).want(t, c.status, c.findings+"note nid-owned, note nid-owned", c.shows)
		}
	}
	together(t, tests)
}

func TestAMountDoesNotReadLNetConf(t *testing.T) {
	t.Parallel()
	a, _ := newNetwork(t).host(t, "a", "10.0.0.1")
	const conf = "net:\n- net type: tcp3\n  local NI(s):\n  - interfaces: {0: eth0}"
	withKernel(t, a, map[string]string{"etc/lnet.conf": conf}).doctor(t, ample).want(t, 0, "warn bad-config", "systemctl start lnet")
	withKernel(t, a, map[string]string{"etc/modprobe.d/lustre.conf": "options lnet networks=tcp3(eth0)"}).doctor(t, ample).want(t, 0, "", "10.0.0.1@tcp3")
}

func TestKernelThatIsNotLoaded(t *testing.T) {
	t.Parallel()
	n := newNetwork(t)
	a, _ := n.host(t, "a", "10.0.0.1")
	b, _ := n.host(t, "b", "10.0.0.2")
	root(b.Launcher).serve(t, "--nid 10.0.0.2@tcp3 --accept all")
	const target, conf = ample + "10.0.0.2@tcp3", "etc/modprobe.d/lustre.conf"
	installed := withKernel(t, a, map[string]string{"etc/modprobe.d/ko2iblnd.conf": "options ko2iblnd-opa peer_credits=32"})
	installed.doctor(t, target).want(t, 0, "", "IP routing")
	installed.doctor(t, target+":/fs").want(t, 1, "fail no-route", "not loaded, by its defaults; .* first interface, eth0")
	withKernel(t, a, map[string]string{conf: "options ksocklnd credits=1024"}).doctor(t, target).want(t, 1, "fail no-route", "first interface, eth0")

	for _, text := range []string{`options lnet ip2nets="tcp(eth0) 10.9.*.*"`, "ip2nets: [{net-spec: tcp, ip-range: {0: 10.9.*.*}}]"} {
		u := withKernel(t, a, map[string]string{conf: text})
		u.doctor(t, ample).want(t, 1, "fail bad-config", "lustre.conf:1: .*no ip2nets rule matches")
		for _, command := range []string{"doctor", "serve"} {
			if r := u.start(t, command+" --config /"+conf).Wait(t); r.Status != 3 || !strings.Contains(r.Stderr, "so LNet has no network") {
				t.Errorf("%s gives %+v", command, r)
			}
		}
	}

	// Root without these capabilities cannot read a file of mode 0.
	u := withKernel(t, a, map[string]string{conf: "options lnet networks=tcp3(eth0)", "etc/modprobe.d/a.conf": "blacklist cramfs"})
	u.prefix = append(u.prefix, "sh", "-c", `chmod 0 /etc/modprobe.d/a.conf && exec setpriv --bounding-set=-dac_override,-dac_read_search "$@"`, "sh")
	u.doctor(t, target).want(t, 0, "warn bad-config", "by /etc/modprobe.d/lustre.conf$", "a.conf: permission denied")
}
