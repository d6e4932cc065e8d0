package main

import "testing"

func TestConfigShow(t *testing.T) {
	const (
		show    = "config show --interface eth0=192.0.2.10/24,eth1=198.51.100.10 "
		ip2nets = `options lnet ip2nets="tcp1(eth1) 198.51.100.*; o2ib(ib0) 10.*.*.*"`
	)
	for _, c := range []offlineCase{
		{show + "-", ip2nets, 0, "net:\n    - net type: tcp1\n      local NI(s):\n        - nid: 198.51.100.10@tcp1\n", ""},
		{show + "--json -", ip2nets, 0, `"0": "eth1"`, ""},
		{show + "../../config/testdata/samples/networks.conf", "", 0, "#lnetgo     lnet.accept_port: 7988\n", "networks.conf:3: these only tune a kernel"},
		{"config show -", "options lnet networks=o2ib(absent0)", 0, "0: absent0", "warning: standard input:1: this host has no interface absent0"},
		{show + "-", "global:\n  discovery: 2", exitUsage, "", `standard input:2: discovery is "2"`},
		{show + "absent.conf", "", exitUsage, "", "absent.conf: no such file"},
		{"config show --interface eth0 -", "", exitUsage, "", "write NAME=ADDRESS"},
	} {
		if out := c.check(t); c.status != 0 && out != "" {
			t.Errorf("a refused file printed %q", out)
		}
	}
}
