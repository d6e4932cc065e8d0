package transporttest_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

func ping(t *testing.T, from, to *transport.Node) error {
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	_, err := from.Ping(ctx, to.ID().NID)
	return err
}

func TestRoutesInAnyOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := transporttest.NewNetwork()
		defer network.Close()
		early, both := network.Node("tcp"), network.Node("tcp", "o2ib")
		network.Router("tcp", "o2ib", "gni")
		late, apart := network.Node("gni"), network.Node("tcp7")
		if err := errors.Join(ping(t, early, late), ping(t, late, early)); err != nil {
			t.Error(err)
		}
		if routes := both.Routes(); len(routes) != 1 || routes[0].Net.String() != "gni" {
			t.Errorf("a node on two of the router's nets has the routes %v", routes)
		}
		if err := ping(t, apart, early); !errors.Is(err, transport.ErrNoRoute) {
			t.Errorf("from a net without a router: %v", err)
		}
	})
}

func TestAddressesAvoidThoseNamed(t *testing.T) {
	network := transporttest.NewNetwork()
	defer network.Close()
	got := network.Node("10.0.0.2@tcp", "tcp", "tcp").NIDs()
	if want, _ := wire.MustParseNIDList("10.0.0.[2,1,3]@tcp").Expand(3); !slices.Equal(slices.SortedFunc(slices.Values(got), wire.NID.Compare), slices.SortedFunc(slices.Values(want), wire.NID.Compare)) {
		t.Errorf("got %v", got)
	}
}

func TestIsolateAndDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := transporttest.NewNetwork()
		defer network.Close()
		server, client := network.Node("tcp", "tcp"), network.Client("tcp")
		network.Isolate(server)
		if err := ping(t, client, server); !errors.Is(err, transport.ErrTimeout) {
			t.Errorf("ping of an isolated node: %v", err)
		}
		network.Rejoin(server)
		network.SetDelay(server.ID().NID, time.Second)
		if answer, err := client.Ping(t.Context(), server.ID().NID); err != nil || answer.RoundTrip != 2*time.Second {
			t.Errorf("a delay of 1 s gave a round trip of %v, %v", answer.RoundTrip, err)
		}
	})
}

func TestWiresharkReadsARecording(t *testing.T) {
	tshark := testenv.NeedTool(t, "tshark")
	name := filepath.Join(t.TempDir(), "traffic.pcap")
	file, err := os.Create(name)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	synctest.Test(t, func(t *testing.T) {
		network := transporttest.NewNetwork()
		defer network.Close()
		stop := network.Record(file)
		server, client := network.Node("tcp"), network.Client("o2ib")
		network.Router("tcp", "o2ib")
		_, err := server.Attach(transport.Buffer{Portal: 9, MatchBits: 0x77, Data: make([]byte, wire.MTU), Options: transport.OpPut})
		if err == nil {
			_, err = client.Put(t.Context(), transport.Request{Target: server.ID(), Portal: 9, MatchBits: 0x77, Data: make([]byte, wire.MTU), Ack: true})
		}
		if err := errors.Join(err, stop()); err != nil {
			t.Fatal(err)
		}
	})
	out, err := exec.Command(tshark, "-r", name, "-Y", "lnet.msg_dst_match_bits == 0x77 || (tcp.analysis.flags && !tcp.analysis.window_update)",
		"-T", "fields", "-e", "ip.src", "-e", "ip.dst", "-e", "lnet.msg_type", "-e", "lnet.payload_length").Output()
	want := `10.1.0.1 10.1.0.2 1 1048576  10.0.0.2 10.0.0.1 1 1048576  10.0.0.1 10.0.0.2 0 0  10.1.0.2 10.1.0.1 0 0`
	if err != nil || !slices.Equal(strings.Fields(string(out)), strings.Fields(want)) {
		t.Errorf("tshark: %v\n%s", err, out)
	}
}

type fullDisk struct{ room int }

func (d *fullDisk) Write(b []byte) (int, error) {
	if d.room -= len(b); d.room < 0 {
		return 0, errors.New("disk full")
	}
	return len(b), nil
}

func TestRecordReportsErrors(t *testing.T) {
	for room, want := range map[int]bool{100: true, 1 << 20: false} {
		network := transporttest.NewNetwork()
		stop := network.Record(&fullDisk{room})
		if err := ping(t, network.Client("10.0.0.1@tcp"), network.Node("fd00::1@tcp")); err != nil {
			t.Error(err)
		}
		if err := stop(); (err != nil) != want {
			t.Errorf("with room for %d bytes: %v", room, err)
		}
		network.Close()
	}
}
