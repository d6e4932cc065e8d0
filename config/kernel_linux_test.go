package config

import (
	"fmt"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

const kernelImport = `net:
  - net type: tcp
    local NI(s):
      - interfaces: {0: eth0}
        tunables: {peer_credits: 12, credits: 300}
        lnd tunables: {conns_per_peer: 2}
      - interfaces: {0: eth1}
  - net type: o2ib1
    local NI(s):
      - interfaces: {0: eth1}
        tunables: {peer_credits: 16}
route:
  - {net: tcp7, gateway: 192.0.2.1@tcp, hop: 2, priority: 3}
  - {net: tcp8, gateway: 192.0.2.2@tcp}
peer:
  - primary nid: 192.0.2.1@tcp
    peer ni: [{nid: 198.51.100.1@o2ib1}]
  - {primary nid: 192.0.2.3@tcp, Multi-Rail: false}
routing: {enable: 1}
buffers: {tiny: 1024, small: 4096, large: 320}
global: {retry_count: 3, transaction_timeout: 40, discovery: 0, drop_asym_route: 1}
udsp:
  - {src: o2ib1, priority: 2}
  - {dst: "192.0.2.[1-3]@tcp", priority: 0}
  - {src: 192.0.2.10@tcp, dst: 192.0.2.3@tcp}
lnetgo: {allow: "192.0.2.*@tcp", peers: 1000}
`

// A kernel imports the export of a running node, and its own export then says
// all that ours did outside its comments.
func TestKernelImportsOurExport(t *testing.T) {
	vmtest.EachRelease(t, func(t *testing.T, r vmtest.Release) {
		s := mustRead(t, kernelImport)
		ours := Export(startInMemory(t, s))
		for i := range ours.NIs {
			ours.NIs[i].Interface = s.NIs[i].Interface // the memory backend has no devices
		}

		if r.AtLeast("2.16.0") && !r.AtLeast("2.17.0") { // its importer knows none of these sections
			delete(ours.Global, "routing")
			ours.Buffers, ours.Policies = nil, nil
			ours.Peers[1].NonMultiRail = false // and it makes every peer Multi-Rail
		}

		lab := nstest.New(t)
		guest := vmtest.Boot(t, lab, "kernel")
		guest.Plug(t, lab.Switch(t), "192.0.2.10/24")
		guest.Plug(t, lab.Switch(t), "198.51.100.10/24")
		guest.SoftRoCE(t, "eth1")
		kernel := guest.LoadLNet(t, r, nil)
		kernel.Load(t, "ksocklnd", "ko2iblnd")
		kernel.WriteFile(t, "/tmp/ours.yaml", ours.YAML())
		if result := kernel.Try(t, "lnetctl", "import", "/tmp/ours.yaml"); result.Status != 0 || result.Stderr != "" {
			t.Errorf("importing\n%s: %+v", ours.YAML(), result)
		}

		for _, words := range []string{"export", "net show -v 4", "peer show -v 4", "route show -v", "global show", "routing show"} {
			if warnings := fmt.Sprint(mustRead(t, kernel.Lnetctl(t, words)).Warnings); strings.Contains(warnings, "no such key") {
				t.Errorf("lnetctl %s draws %s", words, warnings)
			}
		}
		theirs := kernel.Lnetctl(t, "export --backup")
		if !strings.Contains(theirs, "udsp:") {
			theirs += kernel.Lnetctl(t, "udsp show")
		}
		got := meaning(mustRead(t, theirs))
		visible, _, _ := strings.Cut(string(ours.YAML()), hiddenPrefix)
		for line := range strings.Lines(meaning(mustRead(t, visible))) {
			if !strings.Contains(got, line) {
				t.Errorf("the kernel lacks %s", line)
			}
		}
		if t.Failed() {
			t.Logf("the kernel has\n%s", theirs)
		}
	})
}
