package tcp_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

func kernelAt(nid string) wire.ProcessID {
	return wire.ProcessID{NID: wire.MustParseNID(nid), PID: wire.LustrePID}
}

// A network is this process and a scripted peer on another host:
//
//	us 10.0.0.1 --- switch --- port --- 10.0.0.2 far
type network struct {
	*node
	far  *nstest.Host
	port *nstest.Port
}

// newNetwork returns nil outside the namespace.
func newNetwork(t *testing.T) *network {
	t.Parallel()
	host := nstest.Inside(t)
	if host == nil {
		return nil
	}
	sw := host.Lab().Switch(t)
	host.Plug(t, sw, "10.0.0.1/24")
	far := host.Lab().Host(t, "far")
	return &network{far: far, port: far.Plug(t, sw, "10.0.0.2/24"), node: open(t, &tcp.Driver{Accept: tcp.AcceptAll}, server(wire.MustParseNID("10.0.0.1@tcp")))}
}

func (n *network) dialIn() *script {
	c, err := n.far.Dial(context.Background(), "tcp", "10.0.0.1:988")
	hello := kernelHello(wire.MustParseNID("10.0.0.2@tcp"))
	hello.SrcPID = wire.UserFlag | 1
	return adopt(n.t, c, err).ask(n.id.NID, hello).wantAnswer(sockwire.ConnControl)
}

func TestUnreachableAndDropped(t *testing.T) {
	n := newNetwork(t)
	if n == nil {
		return
	}
	n.start(kernelAt("10.9.9.9@tcp"), 1)
	_ = n.wantFailure(lnd.Unreachable, lnd.StageRoute, syscall.ENETUNREACH)

	far := kernelAt("10.0.0.2@tcp")
	n.far.Firewall(t, "tcp dport 988 reject with icmp type host-unreachable")
	n.start(far, 1)
	_ = n.wantFailure(lnd.Unreachable, lnd.StageRoute, syscall.EHOSTUNREACH)

	n.far.Firewall(t, "tcp dport 988 drop")
	n.start(far, 1)
	n.wantPath(lnd.Silent)
	n.Disconnect(far)
	_ = n.wantFailure(lnd.ConnectError, lnd.StageConnect, os.ErrDeadlineExceeded)

	n.far.Firewall(t)
	n.start(far, 1)
	_ = n.wantFailure(lnd.ConnectError, lnd.StageConnect, syscall.ECONNREFUSED)
	n.wantPath(lnd.Responsive)
}

func TestClosedWindowIsNotSilence(t *testing.T) {
	n := newNetwork(t)
	if n == nil {
		return
	}
	s := n.dialIn()
	const count = 24
	for range count {
		n.start(s.id(), wire.MTU)
	}
	time.Sleep(2 * time.Second) // three window probes
	if len(n.paths) > 0 {
		t.Fatalf("a peer that does not read is reported: %+v", <-n.paths)
	}
	for range count {
		s.wantPut(wire.MTU)
	}

	// A path can also die while the window is closed.
	for range count {
		n.start(s.id(), wire.MTU)
	}
	time.Sleep(100 * time.Millisecond)
	n.port.Detach(t)
	n.wantPath(lnd.Silent)
}

func TestNudgeRevealsSilence(t *testing.T) {
	n := newNetwork(t)
	if n == nil {
		return
	}
	s := n.dialIn()
	s.put(1) // acknowledges our HELLO
	n.wantMessage(1)
	n.port.Detach(t)
	n.Nudge(s.id())
	n.wantPath(lnd.Silent)
	n.port.Attach(t)
	n.wantPath(lnd.Responsive)
}

func TestLossAndDelayFailNothing(t *testing.T) {
	n := newNetwork(t)
	if n == nil {
		return
	}
	s := n.dialIn()
	n.port.Delay(t, 25*time.Millisecond)
	n.port.Lose(t, 1)
	n.port.Outer.Lose(t, 1)
	const count = 20
	for range count {
		n.start(s.id(), 20_000)
	}
	for range count {
		s.wantPut(20_000)
		n.wantSent()
		s.put(100)
	}
	for range count {
		n.wantMessage(100)
	}
}

func heapAndStacks() int {
	var m runtime.MemStats
	runtime.GC()
	runtime.GC() // empties the pools
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc + m.StackInuse)
}

func setDescriptorLimit(t *testing.T, limit uint64) {
	var old syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &old); err != nil {
		t.Fatal(err)
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: limit, Max: max(limit, old.Max)}); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &old) })
}

func countDescriptors(t *testing.T) int {
	open, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		t.Fatal(err)
	}
	return len(open)
}

// TestResources has a process to itself, to measure and to starve.
func TestResources(t *testing.T) {
	t.Parallel()
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	d := &tcp.Driver{}
	n := newServer(t, d)

	t.Run("IdleConnections", func(t *testing.T) {
		var clients []*node
		for range 40 {
			clients = append(clients, open(t, d, client(loopbackNID())))
		}
		before := heapAndStacks()
		for _, c := range clients {
			for _, size := range []int{1, 100_000} {
				c.reach(n, size)
				c.awaitCounter("connections", 3)
				n.reach(c, size)
			}
		}
		each := (heapAndStacks() - before) / len(clients)
		if t.Logf("both ends of three connections hold %d bytes", each); each > 128<<10 {
			t.Error("that is too much")
		}
	})

	t.Run("StalledHandshakes", func(t *testing.T) {
		setDescriptorLimit(t, 8192)
		n := newServer(t, &tcp.Driver{})
		before := heapAndStacks()
		for range 2000 {
			connect(n, n.id.NID.Addr(), 0).write([]byte{0})
		}
		open(t, n.driver, client(loopbackNID())).reach(n, 1)
		held := heapAndStacks() - before
		if t.Logf("%d handshakes hold %d bytes", n.counter("handshakes"), held); held > 48<<20 {
			t.Error("that is too much")
		}
	})

	t.Run("OneAddressLeavesDescriptorsForOthers", func(t *testing.T) {
		var n *node
		t.Run("open", func(inner *testing.T) {
			setDescriptorLimit(inner, 400)
			n = newServer(t, &tcp.Driver{})
		})
		hello := withType(kernelHello(loopbackNID()), sockwire.ConnBulkOut)
		for range 300 {
			dialIn(n, hello)
		}
		connect(n, hello.Src.Addr(), 0).ask(n.id.NID, hello).wantAnswer(sockwire.ConnNone)
		dialIn(n, kernelHello(loopbackNID()))
	})

	t.Run("AbortedDialsGiveTheirDescriptorsBack", func(t *testing.T) {
		host.Firewall(t, "ip daddr 127.50.0.0/16 drop")
		n := open(t, &tcp.Driver{}, client(wire.MustParseNID("127.0.0.1@tcp")))
		before := countDescriptors(t)
		var sends []*lnd.Tx
		for i := range 30 {
			sends = append(sends, n.start(kernelAt(fmt.Sprintf("127.50.0.%d@tcp", i+1)), 0))
		}
		for range sends {
			n.wantPath(lnd.Silent)
		}
		for _, tx := range sends {
			n.Abort(tx.Peer, tx.ID)
		}
		testproc.Eventually(t, func() error {
			if now := countDescriptors(t); now > before {
				return fmt.Errorf("%d descriptors are open, and %d were", now, before)
			}
			return nil
		})
	})

	t.Run("NoDescriptors", func(t *testing.T) {
		n := newServer(t, &tcp.Driver{})
		established, newcomer := open(t, n.driver, client(loopbackNID())), open(t, n.driver, client(loopbackNID()))
		established.reach(n, 1)
		established.awaitCounter("connections", 3)
		waiting, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
		if err != nil {
			t.Fatal(err)
		}
		defer syscall.Close(waiting)

		t.Run("starved", func(t *testing.T) {
			setDescriptorLimit(t, 0)
			if err := syscall.Connect(waiting, &syscall.SockaddrInet4{Addr: n.id.NID.Addr().As4(), Port: n.driver.Port}); err != nil {
				t.Fatal(err)
			}
			testproc.Eventually(t, func() error {
				if n.counter("accept_failures_total") == 0 {
					return fmt.Errorf("accepting has not failed")
				}
				return nil
			})
			newcomer.start(n.id, 1)
			_ = newcomer.wantFailure(lnd.LocalError, lnd.StageConnect, lnd.ErrLimit, syscall.EMFILE)
			established.reach(n, 5000)
		})
		newcomer.reach(n, 1)
	})
}

func TestTsharkDecodesOurFrames(t *testing.T) {
	t.Parallel()
	tshark, dumpcap := testenv.NeedTool(t, "tshark"), testenv.NeedTool(t, "dumpcap")
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	file := filepath.Join(t.TempDir(), "ours.pcapng")
	capture := host.Start(t, dumpcap, "-i", "lo", "-w", file)
	capture.WaitFor(t, "File:")
	// Packets are written some time after they pass, and the first may be missed.
	mark := func(text string) {
		testproc.Eventually(t, func() error {
			c, err := net.Dial("udp", "127.0.0.1:9")
			if err == nil {
				_, err = c.Write([]byte(text))
				c.Close()
			}
			if b, _ := os.ReadFile(file); err == nil && !strings.Contains(string(b), text) {
				err = fmt.Errorf("the capture lacks %q", text)
			}
			return err
		})
	}
	mark("the start of the test")

	d := &tcp.Driver{TOS: 0x68}
	a, b := open(t, d, server(wire.MustParseNID("127.0.0.1@tcp"))), open(t, d, server(wire.MustParseNID("127.0.0.2@tcp")))
	a.reach(b, 10)
	a.awaitCounter("connections", 3)
	a.reach(b, 5000)
	for _, kind := range []wire.MsgType{wire.Ack, wire.Get, wire.Reply} {
		h := put(b.id, a.id, 0)
		h.Type = kind
		b.Send(&lnd.Tx{ID: b.lastID.Add(1), Peer: a.id, Header: h})
		a.wantMessage(0)
	}
	mark("the end of the test")
	capture.Stop(t)

	// To tshark a payload is malformed unless it is a Lustre RPC, so ask for the fields.
	got := host.Run(t, tshark, "-r", file, "-Y", "lnet.msg_type", "-T", "fields", "-E", "separator=,",
		"-e", "ip.dsfield", "-e", "lnet.nid.addr", "-e", "lnet.msg_type", "-e", "lnet.payload_length", "-e", "lnet.ptl_index")
	want := `0x68,127.0.0.2,127.0.0.1,1,10,7
0x68,127.0.0.2,127.0.0.1,1,5000,7
0x68,127.0.0.1,127.0.0.2,0,0,
0x68,127.0.0.1,127.0.0.2,2,0,7
0x68,127.0.0.1,127.0.0.2,3,0,`
	if strings.TrimSpace(got) != want {
		t.Errorf("tshark sees\n%s\nwant\n%s", got, want)
	}
}
