package interop

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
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

const (
	mgsOnTCP  = "10.0.0.2@tcp"
	mgsOnRDMA = "10.0.0.2@o2ib"
	file      = "/run/lab/file" // on the client's mount
)

// The examples against a real MGS and OST:
//
//	server .2 -+- tcp, o2ib -- .3 kernel client with a mount, and a spare .4
//	           +- tcp -- .21-.24 this process
//	           +- tcp -- .9 kernel router .9 -- tcp1 -- .5 far host
func TestLustreServer(t *testing.T) {
	if vmtest.Name() != "" {
		name := objectOf(t, file)
		fmt.Println("object", name)
		exerciseOST(t, openTestNode(t, "10.0.0.4@o2ib", &rdma.Driver{}), mgsOnRDMA, name)
		return
	}
	const release vmtest.Release = "2.17.0"
	release.Need(t)
	mgsping, ping := testenv.Build(t, "./examples/mgsping"), testenv.Build(t, "./examples/ping")
	self := nstest.Inside(t)
	if self == nil {
		return
	}
	lab := self.Lab()
	near, far := lab.Switch(t), lab.Switch(t)
	self.Plug(t, near, "10.0.0.21/24", "10.0.0.22/24", "10.0.0.23/24", "10.0.0.24/24")
	options := vmtest.ModuleOptions{"lnet": "alive_router_check_interval=5 router_ping_timeout=20"}
	boot := func(name string, addresses ...string) *vmtest.Kernel {
		k := vmtest.Boot(t, lab, name).LoadLNet(t, release, options)
		k.Plug(t, near, addresses...)
		k.AddNet(t, "tcp", "eth0")
		return k
	}
	router := boot("router", "10.0.0.9/24")
	router.Plug(t, far, "10.0.1.9/24")
	router.AddNet(t, "tcp1", "eth1")
	router.Forward(t)
	server, client := boot("server", "10.0.0.2/24"), boot("client", "10.0.0.3/24", "10.0.0.4/24")
	for _, k := range []*vmtest.Kernel{server, client} {
		k.SoftRoCE(t, "eth0")
		k.AddNet(t, "o2ib", "eth0")
	}
	server.ServeFileSystem(t, "lab", mgsOnTCP)
	client.Mount(t, "lab", mgsOnTCP)
	client.Sh(t, "echo seed | dd conv=fsync of="+file)

	listing := regexp.MustCompile(`^MGS ` + mgsOnTCP + `: Lustre 2\.17\.0\.0, round trip \S+\n` +
		`lab-MDT0000 \[.*10\.0\.0\.2@.*\]\nlab-OST0000 \[.*10\.0\.0\.2@.*\]\n$`)
	list := func(t *testing.T, on testproc.Launcher, args ...string) error {
		r := on.Try(t, append([]string{mgsping, "--fsname", "lab", "--timeout", "1m"}, args...)...)
		if t.Log(r.Output()); r.Status != 0 || !listing.MatchString(r.Stdout) {
			return fmt.Errorf("mgsping exited with %d: %s", r.Status, r.Output())
		}
		return nil
	}
	// The mount's connections are never remade, and the MGS forgets each visitor.
	mountState := func(t *testing.T) string {
		return client.Sh(t, "lctl get_param '*.*.import' | grep -E 'state:|connection_attempts'") +
			server.Sh(t, "lctl get_param mgs.MGS.num_exports; lctl get_param -n mgs.MGS.live.lab | grep -i nonir")
	}
	before := mountState(t)
	check := func(name string, test func(t *testing.T) error) {
		t.Run(name, func(t *testing.T) {
			if err := test(t); err != nil {
				t.Error(err)
			}
			client.Sh(t, "touch "+file+"; stat -f "+file)
			testproc.Eventually(t, func() error {
				if now := mountState(t); now != before {
					return fmt.Errorf("the mount was\n%sand is\n%s", before, now)
				}
				return nil
			})
			for _, k := range []*vmtest.Kernel{server, client, router} {
				k.CheckLog(t, "route to tcp1 .* has gone from")
			}
		})
	}

	check("TCP", func(t *testing.T) error { return list(t, self.Launcher, mgsOnTCP) })
	check("TCPBesideMount", func(t *testing.T) error { return list(t, client.Launcher, mgsOnTCP) })
	check("RDMABesideMount", func(t *testing.T) error {
		if r := client.Try(t, mgsping, mgsOnRDMA); r.Status != 1 || !strings.Contains(r.Stderr, "in use") {
			t.Errorf("from the kernel's own NID: status %d: %s", r.Status, r.Output())
		}
		return list(t, client.Launcher, "--from", "10.0.0.4@o2ib", mgsOnRDMA)
	})
	check("DoctorBesideMount", func(t *testing.T) error {
		doctor := cmdtest.User{On: client.Launcher}.With("--timeout", cmdtest.Timeout)
		t.Log(doctor.Start(t, "doctor", mgsOnTCP).Succeed(t))
		t.Log(doctor.Start(t, "doctor", mgsOnRDMA, "--nid", "10.0.0.4@o2ib").Succeed(t))
		if r := doctor.Start(t, "doctor", mgsOnRDMA).Wait(t); r.Status != 0 || !strings.Contains(r.Stdout, "kernel ping") {
			return fmt.Errorf("from the kernel's own NID: status %d: %s", r.Status, r.Output())
		}
		return nil
	})
	check("UnknownName", func(t *testing.T) error { return askForUnknownName(t, server, self.Launcher, mgsping) })
	check("ManyClients", func(t *testing.T) error { return mountStorm(t) })

	sameAsMount := func(t *testing.T, written string) error {
		got := client.Sh(t, "lctl set_param ldlm.namespaces.*.lru_size=clear >/dev/null; sha256sum <"+file)
		if !strings.HasPrefix(got, written) {
			return fmt.Errorf("the mount reads %s, and we wrote %s", got, written)
		}
		return nil
	}
	guest := client.StartThisTest(t)
	written := guest.WaitFor(t, `wrote (\w+)`)[1]
	guest.Succeed(t)
	check("BulkOverRDMA", func(t *testing.T) error { return sameAsMount(t, written) })
	name := guest.WaitFor(t, `object (.+)`)[1]
	check("BulkOverTCP", func(t *testing.T) error {
		return sameAsMount(t, exerciseOST(t, openTestNode(t, "10.0.0.24@tcp", &tcp.Driver{}), mgsOnTCP, name))
	})

	check("Routed", func(t *testing.T) error {
		host := lab.Host(t, "far")
		host.Plug(t, far, "10.0.1.5/24")
		// The router calls its far net down until it is pinged from there.
		server.Lnetctl(t, "route add --net tcp1 --gateway 10.0.0.9@tcp")
		testproc.Eventually(t, func() error {
			host.Run(t, ping, "10.0.1.5@tcp1", "10.0.1.9@tcp1")
			server.Lnetctl(t, "discover --force 10.0.0.9@tcp")
			if routes := server.Lnetctl(t, "route show -v"); !strings.Contains(routes, "state: up") {
				return fmt.Errorf("the route is not up:\n%s", routes)
			}
			return nil
		})
		return list(t, host.Launcher, "--gateway", "10.0.1.9@tcp1", mgsOnTCP)
	})
}

func openTestNode(t *testing.T, nid string, driver lnd.Driver) *transport.Node {
	t.Helper()
	node, err := transport.New(t.Context(), transport.Config{Interfaces: []transport.Interface{{NID: wire.MustParseNID(nid), Driver: driver}}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { node.Close() })
	return node
}

// askForUnknownName shows that mgsping leaves nothing on the MGS, though the bare
// request for a target list does.
func askForUnknownName(t *testing.T, server *vmtest.Kernel, on testproc.Launcher, mgsping string) error {
	known := func() string { return server.Sh(t, "lctl list_param 'mgs.MGS.live.*'; lctl --device MGS llog_catlist") }
	if r := on.Try(t, mgsping, "--fsname", "typo", mgsOnTCP); r.Status != 1 || !strings.Contains(r.Stderr, "no such file system") {
		t.Errorf("status %d: %s", r.Status, r.Output())
	}
	if now := known(); strings.Contains(now, "typo") {
		t.Errorf("mgsping left a trace:\n%s", now)
	}

	dialer := ptlrpc.Dialer{Allow: []ptlrpc.Hazard{ptlrpc.UnknownFileSystem}}
	mgs, err := dialer.Connect(t.Context(), openTestNode(t, "10.0.0.21@tcp", &tcp.Driver{}), [][]wire.NID{{wire.MustParseNID(mgsOnTCP)}}, ptlrpc.MGS, "MGS")
	if err != nil {
		return err
	}
	request := ptlrpc.ConfigRequest{From: 1, Type: ptlrpc.ConfigTargets, NIDSize: 20, UnitBits: 12, Units: 1}
	copy(request.Name[:], "typo-cliir")
	_, err = mgs.Call(t.Context(), ptlrpc.Request{Opcode: rpcwire.MGSConfigRead, Buffers: [][]byte{mgs.Pack(&request)}, Bulk: make([]byte, 4096)})
	now := known()
	if t.Log(now); !strings.Contains(now, "live.typo") || !strings.Contains(now, "typo-client") {
		t.Errorf("the bare request left no record or no log:\n%s", now)
	}
	if r := on.Try(t, mgsping, "--fsname", "typo", mgsOnTCP); !strings.Contains(r.Stderr, "warning") {
		t.Errorf("no warning of the empty log: %s", r.Output())
	}
	err = errors.Join(err, mgs.Disconnect(t.Context()))
	if late := mgs.Ping(t.Context()); !errors.Is(late, ptlrpc.ErrDisconnected) {
		t.Errorf("a ping after the disconnect gave %v", late)
	}
	return err
}

// mountStorm has 100 nodes on two addresses connected at the same time.
func mountStorm(t *testing.T) error {
	const count = 100
	driver, errs := &tcp.Driver{}, make([]error, count)
	var connected, done sync.WaitGroup
	connected.Add(count)
	for i := range count {
		node := openTestNode(t, fmt.Sprintf("10.0.0.%d@tcp", 22+i%2), driver)
		done.Go(func() {
			mgs, err := ptlrpc.Connect(t.Context(), node, wire.MustParseNID(mgsOnTCP), ptlrpc.MGS, "MGS")
			connected.Done()
			if connected.Wait(); err == nil {
				_, err = mgs.Targets(t.Context(), "lab")
				err = errors.Join(err, mgs.Disconnect(t.Context()))
			}
			errs[i] = err
		})
	}
	done.Wait()
	return errors.Join(errs...)
}

// objectOf returns the sequence and the id of a file's only object, which follow
// the header of its layout.
func objectOf(t *testing.T, file string) string {
	const header, entry = 32, 24
	layout := make([]byte, 4096)
	if n, err := unix.Getxattr(file, "lustre.lov", layout); err != nil || n != header+entry {
		t.Fatalf("the layout has %d bytes: %v", n, err)
	}
	return fmt.Sprintf("%#x %#x", binary.LittleEndian.Uint64(layout[header:]), binary.LittleEndian.Uint32(layout[header+8:]))
}

// exerciseOST writes three pieces in one RPC, and reads them back in one of four.
// It returns their hash.
func exerciseOST(t *testing.T, node *transport.Node, server, name string) string {
	var object ptlrpc.FID
	if _, err := fmt.Sscan(name, &object.Sequence, &object.ID); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	ost, err := ptlrpc.Connect(ctx, node, wire.MustParseNID(server), ptlrpc.OST, "lab-OST0000_UUID")
	if err != nil {
		t.Fatal(err)
	}
	data, back := make([]byte, 2*wire.MTU+12345), make([]byte, 4*wire.MTU)
	rand.Read(data)
	if n, err := ost.WriteObject(ctx, object, 0, data); n != len(data) || err != nil {
		t.Fatalf("wrote %d of %d bytes: %v", n, len(data), err)
	}
	// The server pads a short read to the end of its page.
	if n, err := ost.ReadObject(ctx, object, 0, back); n < len(data) || err != nil || !bytes.Equal(back[:len(data)], data) {
		t.Fatalf("read %d of %d bytes, or other ones: %v", n, len(data), err)
	}
	var space struct{ Type, Blocks, Free uint64 }
	if reply, err := ost.Call(ctx, ptlrpc.Request{Opcode: rpcwire.OSTStatfs}); err != nil || reply.Unpack(0, &space) != nil || space.Free == 0 || space.Free > space.Blocks {
		t.Errorf("the OST's space is %+v: %v", space, err)
	}
	if err := ost.Disconnect(ctx); err != nil {
		t.Fatal(err)
	}
	hash := fmt.Sprintf("%x", sha256.Sum256(data))
	fmt.Println("wrote", hash)
	return hash
}
