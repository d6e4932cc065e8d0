package main

import (
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
)

// withHosts runs a line with the file "hosts" as its only source of names.
const withHosts = "echo 'hosts: files' >nsswitch && unshare -m sh -c 'mount --bind hosts /etc/hosts && mount --bind nsswitch /etc/nsswitch.conf && exec \"$@\"' - "

func TestSeveralConfigFilesCountTogether(t *testing.T) {
	s := newSite(t)
	s.listen("lnet serve $P --nid $A@tcp3")
	s.write("lustre.conf", "options lnet accept_port=$PORT accept_port_bulk=$PORT")
	s.write("lnet.yaml", "net:\n- net type: tcp3\n  local NI(s):\n  - nid: $B@tcp3")
	for _, files := range []string{"lustre.conf --config lnet.yaml", "lnet.yaml --config - <lustre.conf", "."} {
		s.want("lnet ping -c 1 --timeout 2m $A@tcp3 --config "+files, exitOK)
	}
	s.want("lnet send $A@tcp3 --config - <lustre.conf", exitUsage, "has taken standard input")
	s.want("lnet ping --targets - --config - <lustre.conf", exitUsage, "cannot both")
}

func TestEveryCommandTakesNames(t *testing.T) {
	s := newSite(t)
	s = s.on(nstest.New(t).Host(t, "a").Launcher, 0)
	s.write("hosts", "$A store1.example.test oss01\n$B oss02 gw\n$C twice\n$D twice spare\n")
	s.write("list", "# servers\r\noss01@tcp\r\n$B@tcp\r\n")
	s.listen(withHosts + "lnet serve $P --nid $A@tcp,$B@tcp --watch gw")
	for line, want := range map[string]string{
		lnetPing + "store1.example.test@tcp":                                               `^store1.example.test \($A@tcp\): 3 sent`,
		lnetPing + "'oss[01-02]@tcp'":                                                      `^oss02 \($B@tcp\) +3/3`,
		lnetPing + "--json oss01":                                                          `"nid": "$A@tcp",\n +"name": "oss01"`,
		lnetPing + "--targets list":                                                        `^$B@tcp +3/3`,
		lnetPing + "--targets - <list":                                                     `^oss01 \($A@tcp\) +3/3`,
		lnetPing + "oss01@tcp:$B@tcp:/scratch":                                             `^$B@tcp +3/3`,
		lnetPing + "--route 'tcp1=oss[01-02]' $A":                                          "^oss02 is $B@tcp",
		"lnet doctor $P --timeout 2m store1.example.test@tcp":                              "store1.example.test.*$A@tcp",
		"lnet get $P oss01 --portal 0 --match 0x8000000000000000 --length 16 --timeout 2m": "oss01 is $A@tcp",
		"lnet route add --net tcp5 --gateway spare@tcp":                                    "^spare is $D@tcp",
		"lnet discover --timeout 2m --targets list":                                        "^oss01 is $A@tcp",
		"lnet bench $P --timeout 2m -c 1 --size 1K --targets list":                         "^oss01 is $A@tcp",
		"lnet route explain oss01":                                                         "destination: $A@tcp",
	} {
		s.want(withHosts+line, exitOK, want)
	}
	s.want(withHosts+lnetPing+"twice@tcp", exitUsage, `"twice" has several addresses, \[$C $D\]`)
	s.want(withHosts+lnetPing+"oss03@tcp", exitUsage, `"oss03" has no address`)
	s.want(withHosts+lnetPing+"--route tcp1=oss03 $A", exitUsage, `--route: the name "oss03" has no address`)
}
