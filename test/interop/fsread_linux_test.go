package interop

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// rpcNetworks are the ways from this process to the server. Fsread takes the
// address .21, and the test's own node .22.
var rpcNetworks = []struct {
	net    string
	driver lnd.Driver
}{
	{"tcp", &tcp.Driver{}},
	{"o2ib", &rdma.Driver{}},
}

const mountPoint = "/run/lab"

// Package ptlrpc and fsread against a file system that a kernel client has written:
//
//	server .2, with two OSTs -+- .3 kernel client with a mount
//	                          +- .21, .22 this process
func TestReadFileSystem(t *testing.T) {
	if vmtest.Name() != "" {
		writeFiles(t)
		fmt.Println("object", objectOf(t, mountPoint+"/scratch"))
		return
	}
	modern.Need(t)
	fsread := testenv.Build(t, "./examples/fsread")
	self := nstest.Inside(t)
	if self == nil {
		return
	}
	sw := self.Lab().Switch(t)
	self.Plug(t, sw, "10.0.0.21/24", "10.0.0.22/24").SetMTU(t, 9000)
	// Debugging kernels would take many minutes to write the large directory.
	boot := func(name string) *vmtest.Kernel { return vmtest.Boot(t, self.Lab(), name).LoadLNet(t, modern, nil) }
	server, client := boot("server"), boot("client")
	server.Plug(t, sw, "10.0.0.2/24")
	client.Plug(t, sw, "10.0.0.3/24")
	client.AddNet(t, "tcp", "eth0")
	for _, network := range rpcNetworks {
		if network.net == "o2ib" {
			server.SoftRoCE(t, "eth0")
		}
		server.AddNet(t, network.net, "eth0")
	}
	server.ServeFileSystem(t, "lab", mgsOnTCP)
	server.Sh(t, `mkdir /run/OST1
OSD_WBC_TGT_TYPE=OST OSD_WBC_INDEX=1 OSD_WBC_PRIMARY_MDT=1 OSD_WBC_FSNAME=lab OSD_WBC_MGS_NID=`+mgsOnTCP+` mount.lustre lustre-wbcfs /run/OST1
lctl set_param obdfilter.*.brw_size=16`)
	client.Mount(t, "lab", mgsOnTCP)
	// An idle mount would disconnect from the OSTs, and so change the counts below.
	client.Sh(t, "lctl set_param osc.*.idle_timeout=0")
	writer := client.StartThisTest(t)
	var object ptlrpc.FID
	if _, err := fmt.Sscan(writer.WaitFor(t, `object (.+)`)[1], &object.Sequence, &object.ID); err != nil {
		t.Fatal(err)
	}
	if r := writer.Wait(t); r.Status != 0 {
		t.Errorf("not all files were written: %s", r.Output())
	}

	// Once the mount has dropped its locks, any that the server has are ours.
	state := func(t *testing.T) string {
		return client.Sh(t, "lctl set_param ldlm.namespaces.*.lru_size=clear >/dev/null; lctl get_param '*.*.import' | grep -E 'state:|connection_attempts'") +
			server.Sh(t, `lctl get_param mgs.MGS.num_exports mdt.*.num_exports obdfilter.*.num_exports mdt.*.enable_dmv_implicit_inherit \
ldlm.namespaces.mdt-*.lock_count ldlm.namespaces.filter-*.lock_count ldlm.namespaces.MGS.lock_count`)
	}
	before := state(t)
	t.Log(before)
	check := func(name string, test func(t *testing.T)) {
		t.Run(name, func(t *testing.T) {
			test(t)
			// A server frees an export a moment after the disconnect.
			now := state(t)
			for tries := 0; now != before && tries < 5; tries++ {
				time.Sleep(2 * time.Second)
				now = state(t)
			}
			if now != before {
				t.Errorf("the servers had\n%sand have\n%s", before, now)
				before = now
			}
			server.CheckLog(t)
			client.CheckLog(t)
		})
	}
	for _, network := range rpcNetworks {
		nid := "10.0.0.2@" + network.net
		check("client/"+network.net, func(t *testing.T) {
			exerciseClient(t, server, client, openTestNode(t, "10.0.0.22@"+network.net, network.driver), wire.MustParseNID(nid), object)
		})
		check("fsread/"+network.net, func(t *testing.T) {
			compareWithMount(t, client, self.Launcher, fsread+" --timeout 2m --from 10.0.0.21@"+network.net+" "+nid+":/lab")
		})
	}
	check("fsread/on the mount's host", func(t *testing.T) {
		client.Sh(t, fsread+" --timeout 2m "+mgsOnTCP+":/lab/a cat b/small | cmp - "+mountPoint+"/a/b/small")
	})
}

// writeFiles runs on the kernel client.
func writeFiles(t *testing.T) {
	must := func(err error) {
		if t.Helper(); err != nil {
			t.Error(err)
		}
	}
	create := func(name, layout string, size int64, extents ...[2]int) {
		if out, err := exec.Command("lfs", strings.Fields("setstripe "+layout+" "+name)...).CombinedOutput(); err != nil {
			t.Errorf("lfs setstripe %s: %v: %s", layout, err, out)
			return
		}
		f, err := os.OpenFile(name, os.O_WRONLY, 0)
		must(err)
		for _, extent := range extents {
			data := make([]byte, extent[1])
			rand.Read(data)
			_, err := f.WriteAt(data, int64(extent[0]))
			must(err)
		}
		must(errors.Join(f.Truncate(size), f.Close()))
	}
	t.Chdir(mountPoint)
	must(errors.Join(os.MkdirAll("a/b", 0o755), os.Mkdir("many", 0o755), os.Mkdir("none", 0o700),
		os.WriteFile("a/b/small", []byte("hello\n"), 0o644), os.WriteFile("empty", nil, 0o644), unix.Mknod("no-layout", unix.S_IFREG|0o644, 0)))
	create("scratch", "-i 0 -c 1", 0)
	create("striped", "-S 64K -c 2", 700_001, [2]int{0, 700_001})
	create("holes", "-S 1M -c 2", 9*wire.MTU+5, [2]int{5000, 100}, [2]int{2*wire.MTU - 10, 20}, [2]int{4 * wire.MTU, 70_000})
	create("overstriped", "-S 64K -C 5", 900_000, [2]int{100_000, 800_000})
	create("composite", "-E 1M -c 1 -E -1 -c 2", 9, [2]int{0, 9})
	must(os.Chown("holes", 500, 600))
	must(os.Chtimes("striped", time.Time{}, time.Unix(1e9, 0)))
	// More than the 256 KiB of one read.
	for i := range 1000 {
		must(unix.Mknod(fmt.Sprintf("many/%d%s", i, strings.Repeat("x", 250)), unix.S_IFREG|0o644, 0))
	}
}

func compareWithMount(t *testing.T, client *vmtest.Kernel, here testproc.Launcher, fsread string) {
	same := func(ours, theirs string) {
		t.Helper()
		if got, want := here.Sh(t, fsread+" "+ours), client.Sh(t, "export LC_ALL=C TZ=UTC; cd "+mountPoint+"; "+theirs); got != want {
			t.Errorf("fsread %s gives\n%.600s\nand the mount\n%.600s", ours, got, want)
		}
	}
	// The mount still has this in its cache, and must be made to write it out.
	client.Sh(t, "echo more >>"+mountPoint+"/a/b/small")
	for _, file := range []string{"a/b/small", "striped", "holes", "overstriped", "empty", "no-layout"} {
		same("cat /"+file+" | sha256sum", "sha256sum <"+file)
	}
	for _, file := range []string{"a/b/small", "striped", "holes", "a"} {
		same("stat "+file+" | sed -n 2,7p", `stat --printf 'size: %s\nmode: %04a\nlinks: %h\nuid: %u\ngid: %g\n' `+file+"; date -r "+file+" '+modified: %FT%TZ'")
	}
	for _, dir := range []string{".", "none", "many"} {
		same("ls "+dir, "ls -f "+dir+` | grep -vx '\.\.\?' | sort`)
	}
	for args, words := range map[string]string{
		"cat composite": "a composite layout", "cat a": "directory",
		"ls absent": "does not exist", "ls empty/x": "not a directory",
	} {
		if r := here.Try(t, strings.Fields(fsread+" "+args)...); r.Status != 1 || r.Stdout != "" || !strings.Contains(r.Stderr, words) {
			t.Errorf("fsread %s: status %d: %s", args, r.Status, r.Output())
		}
	}
	here.Sh(t, fsread+" cat holes | head -c 1 >/dev/null") // which must still disconnect
}

// exerciseClient shows that a real OST takes what the mock takes.
func exerciseClient(t *testing.T, server, client *vmtest.Kernel, node *transport.Node, nid wire.NID, object ptlrpc.FID) {
	ctx, calledBack := t.Context(), make(chan struct{}, 1)
	callbacks, err := ptlrpc.Serve(node, ptlrpc.ServerConfig{Service: ptlrpc.Callbacks, Handler: ptlrpc.Mux{
		rpcwire.LDLMBLCallback: func(*ptlrpc.Call) error {
			calledBack <- struct{}{}
			return rpcwire.EINVAL // "no such lock", on which the server cancels it
		},
	}})
	if err != nil {
		t.Fatal(err)
	}
	defer callbacks.Close()
	connect := func(d ptlrpc.Dialer) *ptlrpc.Client {
		ost, err := d.Connect(ctx, node, [][]wire.NID{{nid}}, ptlrpc.OST, "lab-OST0000_UUID")
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = ost.Disconnect(ctx) }) // in case the test stops early
		return ost
	}
	expect := func(what string, got, want error) {
		if t.Helper(); !errors.Is(got, want) {
			t.Errorf("%s gave %v, want %v", what, got, want)
		}
	}
	ost, hasty := connect(ptlrpc.Dialer{Timeout: 2 * time.Minute, Callbacks: callbacks}), connect(ptlrpc.Dialer{Timeout: 20 * time.Second})
	data, back := make([]byte, 16*wire.MTU), make([]byte, 16*wire.MTU)
	rand.Read(data)
	_, err = ost.WriteObject(ctx, object, 0, data)
	expect("a write of 16 MiB", err, nil)
	if n, err := ost.ReadObject(ctx, object, 0, back); err != nil || !bytes.Equal(back[:n], data) {
		t.Errorf("read %d bytes, or other ones: %v", n, err)
	}

	// The server holds this read for longer than its client would wait. One network shows that.
	if nid.Net() == wire.MustParseNet("tcp") {
		server.Sh(t, "lctl set_param fail_val=28 fail_loc=0x80000214")
		start := time.Now()
		if n, err := hasty.ReadObject(ctx, object, 4096, back[:8192]); err != nil || !bytes.Equal(back[:n], data[4096:][:8192]) ||
			time.Since(start) < 26*time.Second || hasty.Stats().Resends != 0 {
			t.Errorf("a slow read gave %d bytes after %v, %+v: %v", n, time.Since(start), hasty.Stats(), err)
		}
		server.Sh(t, "lctl set_param fail_val=0 fail_loc=0")
	}
	expect("a disconnect", hasty.Disconnect(ctx), nil)

	reply, err := ost.Call(ctx, ptlrpc.Request{Opcode: rpcwire.OBDPing, Edit: func(m *rpcwire.Message) {
		if m.Body.Flags&rpcwire.FlagResent == 0 {
			m.Body.Handle++
		}
	}})
	if err != nil || reply.Resends != 1 || ost.Stats().Reconnects != 1 {
		t.Errorf("after a stale handle: %+v, %v", ost.Stats(), err)
	}

	const extentLock, protectedRead = 11, 4
	lock := [13]uint64{1: extentLock, 2: object.Sequence, 3: uint64(object.ID), 6: protectedRead, 8: 1<<64 - 1, 11: 77}
	_, err = ost.Call(ctx, ptlrpc.Request{Opcode: rpcwire.LDLMEnqueue, Buffers: [][]byte{ost.Pack(lock)}})
	expect("asking for a lock", err, nil)
	client.Sh(t, "echo x | dd conv=notrunc,fsync of="+mountPoint+"/scratch")
	select {
	case <-calledBack:
	default:
		t.Error("the mount wrote, and our lock was not called back")
	}
	expect("a disconnect", ost.Disconnect(ctx), nil)

	doomed := connect(ptlrpc.Dialer{UUID: "doomed"})
	server.Sh(t, "lctl set_param obdfilter.lab-OST0000.evict_client=doomed")
	expect("a ping after an eviction", doomed.Ping(ctx), ptlrpc.ErrEvicted)
}
