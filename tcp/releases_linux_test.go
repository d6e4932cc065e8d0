package tcp_test

// Lustre up to 2.14 does not build for the guests' kernel, so these tests play it.

import (
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

// An oldKernel is the listening side of socklnd in one of those releases. Each
// knows HELLO versions up to 3, one port, and one connection of each type.
type oldKernel struct {
	*scriptedListener
	// misreadsChecksums is set up to 2.13, which in version 3 leaves a contiguous
	// payload out of its sum and then closes the connections.
	misreadsChecksums bool
	conns             map[sockwire.ConnType]*script // by the dialer's type
}

// serveDial answers one dial, and reports whether it kept the connection.
func (k *oldKernel) serveDial() bool {
	s := k.hear()
	switch {
	case s.theirs.Version > sockwire.V3:
		s.mine.Version = sockwire.V3
	case k.conns[s.theirs.Type] == nil:
		// It appends the addresses of its interfaces.
		hello := encoded(k.t, &s.mine)
		binary.LittleEndian.PutUint32(hello[len(hello)-4:], 1)
		s.write(append(hello, k.id.NID.Addr().AsSlice()...))
		k.conns[s.theirs.Type] = s
		return true
	}
	s.refuse()
	return false
}

func (k *oldKernel) wantPut(via sockwire.ConnType, size int) {
	k.t.Helper()
	s := k.conns[via]
	f, b := s.read()
	want := kernelChecksum(b, s.theirs.Version)
	if s.theirs.Version == sockwire.V3 && k.misreadsChecksums {
		want = 0xffffffff
	}
	if int(f.Header.PayloadLength) != size || f.Checksum != 0 && f.Checksum != want {
		k.t.Fatalf("it read %d bytes with the checksum %#x, and wants %d with %#x", f.Header.PayloadLength, f.Checksum, size, want)
	}
}

// A logBook collects a node's warnings.
type logBook struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBook) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func logged(c lnd.Config) (lnd.Config, *logBook) {
	b := new(logBook)
	c.Logger = slog.New(slog.NewTextHandler(b, nil))
	return c, b
}

func (b *logBook) want(t *testing.T, text string) {
	t.Helper()
	testproc.Eventually(t, func() error {
		b.mu.Lock()
		defer b.mu.Unlock()
		if !strings.Contains(b.text.String(), text) {
			return fmt.Errorf("the log lacks %q: %s", text, &b.text)
		}
		return nil
	})
}

func TestReleases(t *testing.T) {
	t.Parallel()
	host := nstest.Inside(t)
	if host == nil {
		return
	}
	host.Plug(t, host.Lab().Switch(t), "10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24", "10.0.1.4/24")
	t.Run("DialsOldKernels", testDialsOldKernels)
	t.Run("SecondAddress", testSecondAddress)
	t.Run("DialsTheBulkPort", testDialsTheBulkPort)
	t.Run("ListensOnTheBulkPort", testListensOnTheBulkPort)
	t.Run("LimitsAndKernels", testLimitsAndKernels)
	t.Run("FirewallDropsTheBulkPort", func(t *testing.T) {
		host.Firewall(t, "tcp dport 1990 drop")
		n, l := open(t, &tcp.Driver{BulkPort: 1990}, client(loopbackNID())), listen(t, loopbackNID(), 988)
		n.start(l.id, 1)
		l.hear().answer().wantPut(1)
		l.hear().answer()
		l.hear().answer()
		if n.awaitCounter("connections", 3); n.counter("dials_total") != 4 {
			t.Errorf("it dialled %d times, want once in vain", n.counter("dials_total"))
		}
	})
}

// The node has the options of a site's newest hosts.
func testDialsOldKernels(t *testing.T) {
	for _, release := range []string{"2.10", "2.12", "2.14"} {
		for _, version := range []int{0, 2, 4} {
			t.Run(fmt.Sprint(release, "/version", version), func(t *testing.T) {
				d := &tcp.Driver{Port: 1988, BulkPort: 988, Checksum: true, ConnsPerPeer: 4, Version: version}
				n := open(t, d, client(loopbackNID()))
				k := &oldKernel{listen(t, loopbackNID(), d.Port), release < "2.14", map[sockwire.ConnType]*script{}}
				n.start(k.id, 100)
				for len(k.conns) < 3 {
					k.serveDial()
				}
				if k.serveDial() {
					t.Fatal("it took a fourth connection")
				}
				k.wantPut(sockwire.ConnControl, 100)
				n.awaitCounter("connections", 3)
				n.start(k.id, 100_000)
				k.wantPut(sockwire.ConnBulkOut, 100_000)
				k.conns[sockwire.ConnBulkIn].put(100_000)
				n.wantMessage(100_000)
				n.Close()
				k.wantNoDial()
			})
		}
	}
}

// Up to 2.12 a kernel lets IP routing choose its source address, and from 2.14 it
// takes its interface's last one in our subnet.
func testSecondAddress(t *testing.T) {
	const refused, mismatch = "refused_not_allowed_total", "refused_address_mismatch_total"
	for i, c := range []struct {
		nid, from, allow string
		highPort         bool
		counter, setting string
	}{
		{nid: "10.0.0.2@tcp", from: "10.0.0.3"},
		{nid: "10.0.0.2@tcp", from: "10.0.0.3", allow: "10.0.0.[2-3]@tcp"},
		{nid: "10.0.0.2@tcp", from: "10.0.0.3", allow: "10.0.0.2@tcp", counter: refused, setting: "--allow)"},
		{nid: "10.0.0.2@tcp", from: "10.0.0.3", allow: "10.0.0.3@tcp", counter: refused, setting: "--allow)"},
		{nid: "10.0.0.2@tcp", from: "10.0.1.4", counter: mismatch, setting: "--allow-nat"},
		{nid: "10.0.1.4@tcp", from: "10.0.0.3", counter: mismatch, setting: "--allow-nat"},
		{nid: "10.0.0.2@tcp", from: "10.0.0.3", highPort: true, counter: mismatch, setting: "--allow-nat"},
	} {
		config, log := logged(server(wire.MustParseNID("10.0.0.1@tcp")))
		if c.allow != "" {
			config.Allow = wire.MustParseNIDList(c.allow)
		}
		n, from, port := open(t, &tcp.Driver{Port: 1988}, config), netip.MustParseAddr(c.from), 700+i
		if c.highPort {
			port = 0
		}
		n.hold.Store(true)
		s := connect(n, from, port).ask(config.NID, kernelHello(wire.MustParseNID(c.nid)))
		if c.counter == "" {
			s.wantAnswer(sockwire.ConnControl).put(0)
			rx := next(t, n.held, "a header")
			if rx.From() != s.id() || rx.RemoteAddr() != from {
				t.Errorf("%+v: the message is from %s at %s", c, rx.From(), rx.RemoteAddr())
			}
			rx.Drop()
		} else {
			n.awaitCounter(c.counter, 1)
			log.want(t, c.setting)
		}
		s.Close()
		n.Close()
	}
}

func testDialsTheBulkPort(t *testing.T) {
	d := &tcp.Driver{BulkPort: 1989}
	n, first := open(t, d, client(loopbackNID())), listen(t, loopbackNID(), 988)
	bulk := listen(t, first.id.NID, d.BulkPort)
	n.start(first.id, 1)
	control := first.hear().answer()
	bulk.hear().answer()
	bulkOut := bulk.hear().answer()
	n.awaitCounter("connections", 3)
	n.start(first.id, 5000)
	bulkOut.wantPut(5000)

	// Something else on the bulk port is not a restart of the peer.
	control.Close()
	n.wantPath(lnd.Lost)
	n.start(first.id, 1)
	control = first.hear().answer()
	other := bulk.hear()
	other.mine.SrcIncarnation++
	other.answer().wantClosed()
	first.hear().answer()
	bulkOut = first.hear().answer()
	control.wantPut(1)
	n.awaitCounter("connections", 3)
	n.start(first.id, 5000)
	bulkOut.wantPut(5000)
}

func testListensOnTheBulkPort(t *testing.T) {
	hello := kernelHello(loopbackNID())
	n := open(t, &tcp.Driver{Port: 1988, BulkPort: 988}, server(loopbackNID()))
	connect(n, hello.Src.Addr(), 700).ask(n.id.NID, hello).wantAnswer(sockwire.ConnControl)
	atBulkPort := &node{t: t, id: n.id, driver: &tcp.Driver{}}
	connect(atBulkPort, hello.Src.Addr(), 701).ask(n.id.NID, withType(hello, sockwire.ConnBulkOut)).wantAnswer(sockwire.ConnBulkIn).put(5000)
	n.wantMessage(5000)

	// Port 988 is a default and may be done without. Any other was asked for.
	config, log := logged(server(loopbackNID()))
	config.Timeout = 2 * time.Second
	kernel := listen(t, config.NID, 988)
	listen(t, config.NID, 1989)
	if _, err := tryOpen(t, &tcp.Driver{Port: 1988, BulkPort: 1989}, config); err == nil || !strings.Contains(err.Error(), "port 1989") {
		t.Errorf("with the bulk port taken, Open gave %v", err)
	}
	n = open(t, &tcp.Driver{Port: 1988, BulkPort: 988}, config)
	log.want(t, "not listening on the bulk port")
	connect(n, hello.Src.Addr(), 702).ask(n.id.NID, hello).wantAnswer(sockwire.ConnControl)
	log.want(t, "opened no bulk connection")

	// Our own dialer leaves alone the kernel that has the port.
	ours := open(t, n.driver, client(loopbackNID()))
	ours.reach(n, 1)
	ours.awaitCounter("connections", 3)
	kernel.wantNoDial()
}

// A kernel is refused as a kernel would refuse it, and one of our nodes is told why.
func testLimitsAndKernels(t *testing.T) {
	config, log := logged(server(loopbackNID()))
	n, hello, port := open(t, &tcp.Driver{MaxConns: 1}, config), kernelHello(loopbackNID()), 700
	dial := func(hello sockwire.Hello, kind sockwire.ConnType) *script {
		port++
		return connect(n, hello.Src.Addr(), port).ask(n.id.NID, withType(hello, kind))
	}
	for _, kind := range []sockwire.ConnType{sockwire.ConnControl, sockwire.ConnBulkIn, sockwire.ConnBulkOut} {
		if s := dial(hello, kind).wantAnswer(kind.Invert()); s.theirs.DstPID != 0 {
			t.Errorf("the answer is %+v", s.theirs)
		}
	}
	if s := dial(hello, sockwire.ConnBulkIn).wantAnswer(sockwire.ConnNone); s.theirs.DstPID != 0 || s.theirs.DstIncarnation != 0 {
		t.Errorf("the refusal of a spare connection is %+v", s.theirs)
	}
	if b, err := io.ReadAll(dial(kernelHello(loopbackNID()), sockwire.ConnControl)); len(b) > 0 || err != nil {
		t.Errorf("a second kernel read %x, %v", b, err)
	}
	log.want(t, "--limit connections")

	ours := open(t, &tcp.Driver{}, lnd.Config{NID: loopbackNID(), PID: wire.LustrePID})
	ours.start(n.id, 1)
	_ = ours.wantFailure(lnd.Rejected, lnd.StageHandshake, tcp.ErrRefused, lnd.ErrLimit)
}
