package roce

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
)

// Other people's programs judge every packet of a transfer, from its REQ to its DREP.
func TestScapyAndTsharkAgree(t *testing.T) {
	for _, tool := range []string{"tcpdump", "tshark", "ethtool"} {
		testenv.NeedTool(t, tool)
	}
	testenv.NeedFile(t, "/usr/lib/python3/dist-packages/scapy/contrib/roce.py", "Debian's python3-scapy")
	for _, test := range []struct {
		verbs         string
		link, pathMTU int
	}{{"udp", 1500, 1024}, {"xdp", 9000, 4096}} {
		t.Run(test.verbs, func(t *testing.T) {
			s, file := newSite(t, test.link), filepath.Join(t.TempDir(), "roce.pcap")
			s.a.Sh(t, "ethtool -K eth0 tx-udp-segmentation off")
			s.b.Sh(t, "ethtool -K eth0 tx-udp-segmentation off")
			dump := s.lab.Fabric.Start(t, "tcpdump", "-i", s.portA.Outer.Name, "-Z", "root", "-B", "16384", "-s", "4200", "--immediate-mode", "-U", "-w", file, "udp")
			dump.WaitFor(t, "listening on")
			a, b := s.users(test.verbs)
			cmdtest.Transfer(t, a, b, nidB, 200*test.pathMTU+1)
			testproc.Eventually(t, func() error {
				const dreqHeader = "\x01\x07\x02\x03"
				if data, _ := os.ReadFile(file); strings.Count(string(data), dreqHeader) < 4 {
					return fmt.Errorf("the capture lacks the disconnect")
				}
				return nil
			})
			dump.Stop(t)

			packets := checkWithTshark(t, file, test.pathMTU)
			out, err := exec.Command("/usr/bin/python3", "testdata/icrc.py", file).CombinedOutput()
			if want := fmt.Sprintf("%d right, 0 wrong\n", packets); err != nil || !strings.HasSuffix("\n"+string(out), "\n"+want) {
				t.Errorf("scapy says %s (%v), want %s", out, err, want)
			}
		})
	}
}

// checkWithTshark holds each packet to what an adapter demands, and counts them.
func checkWithTshark(t *testing.T, file string, mtu int) (packets int) {
	fields := []string{
		"ip.flags.df", "ip.checksum.status", "udp.srcport", "udp.dstport", "udp.length", "udp.checksum", "_ws.malformed",
		"infiniband.bth.opcode", "infiniband.bth.m", "infiniband.bth.p_key", "infiniband.aeth.syndrome", "infiniband.mad.attributeid",
		"infiniband.cm.req.serviceid.dport", "infiniband.cm.req.pppmtu", "ip.dsfield",
	}
	// The heuristics would take o2iblnd's messages for those of other protocols, and some data for Ethernet.
	args := []string{
		"-r", file, "-o", "ip.check_checksum:TRUE", "-T", "fields",
		"--disable-protocol", "rpcordma", "--disable-protocol", "lnet", "--disable-heuristic", "eth_over_ib",
	}
	for _, f := range fields {
		args = append(args, "-e", f)
	}
	out, err := exec.Command("tshark", args...).Output()
	if err != nil {
		t.Fatal(err)
	}
	opcodes, kinds := map[int64]int{}, map[int64]bool{}
	for line := range strings.Lines(string(out)) {
		text, v := strings.Split(strings.TrimSuffix(line, "\n"), "\t"), map[string]int64{}
		for i, f := range fields {
			v[f[strings.LastIndex(f, ".")+1:]], _ = strconv.ParseInt(strings.Replace(text[i], "True", "1", 1), 0, 64)
		}
		const udpHeader, bth, reth, icrc = 8, 12, 16, 4
		payload := int(v["length"]) - udpHeader - bth - icrc
		ok := v["df"] == 1 && v["status"] == 1 && v["srcport"] >= 0xc000 && v["dstport"] == 4791 && text[6] == "" &&
			v["m"] == 1 && v["p_key"] == 0xffff && v["dsfield"] == 0 && payload%4 == 0
		switch v["opcode"] {
		case 0x00, 0x01, 0x07: // first and middle packets
			ok = ok && payload == mtu
		case 0x06:
			ok = ok && payload == mtu+reth
		case 0x11:
			ok = ok && (v["syndrome"] == 0x1f || v["syndrome"] == 0x60)
		case 0x64:
			isREQ := v["attributeid"] == 0x10
			ok = ok && v["checksum"] == 0 && (!isREQ || v["dport"] == 987 && 128<<v["pppmtu"] == mtu)
			kinds[v["attributeid"]] = true
		}
		if packets++; !ok {
			t.Fatalf("packet %d: %v", packets, v)
		}
		opcodes[v["opcode"]]++
	}
	if opcodes[0x04] == 0 || opcodes[0x06] == 0 || opcodes[0x07] < 190 || opcodes[0x11] == 0 || !kinds[0x10] || !kinds[0x13] || !kinds[0x14] || !kinds[0x15] {
		t.Errorf("tshark saw the opcodes %v and the CM messages %v", opcodes, kinds)
	}
	return packets
}

// The guest's kernel has the connection manager and the queue pairs, and checks each ICRC.
func TestAgainstSoftRoCE(t *testing.T) {
	s := newSite(t, 9000)
	guest := vmtest.Boot(t, s.lab, "guest")
	guest.Plug(t, s.sw, "10.0.0.3/24")
	guest.SoftRoCE(t, "eth0")
	const nid, size = "10.0.0.3@o2ib", 1<<20 + 5001
	kernel := cmdtest.As(guest.Launcher, nid)
	for _, verbs := range []string{"udp", "xdp"} {
		a, _ := s.users(verbs)
		cmdtest.Transfer(t, a, kernel, nid, size)
		cmdtest.Transfer(t, kernel, a, nidA, size)
	}

	_, b := s.users("auto")
	s.portB.SetMTU(t, 1500)
	cmdtest.Transfer(t, b, kernel, nid, size)
	b.Listen(t, "serve")
	wantFailure(t, kernel.StartPing(t, nidB), 1, "the same MTU")
	s.portB.SetMTU(t, 9000)
	wantVerbs(t, kernel.StartPing(t, nidB).Succeed(t), "kernel")
	load(t, kernel, "kernel,udp", nidB, "--size", "64", "--count", "2", "--warmup", "0")
	if r := kernel.With("--verbs", "udp").StartPing(t, nidB).Wait(t); r.Status != 3 || !strings.Contains(r.Output(), "belongs to the RDMA device rxe0") {
		t.Errorf("on an address of Soft-RoCE, --verbs udp gives the status %d: %s", r.Status, r.Output())
	}
}
