package failover

import (
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
)

const (
	testRate = "1gbit"
	// beyondWindow is more than a receiver can have waiting behind a lost chunk.
	beyondWindow = 64 * mebibyte
	// inUse is more than probes could put on a rail before the test gave up.
	inUse = 8 * mebibyte
)

// Each rail in turn is the only one left, so each must have come back.
func TestF12_F28_TransferOutlivesEachFault(t *testing.T) {
	t.Parallel()
	for _, l := range layouts {
		t.Run(string(l), func(t *testing.T) {
			t.Parallel()
			client, server := l.build(t, testRate)
			s := startStream(t, client.user(), server.user(), server.nids[0])
			for _, f := range l.faults() {
				t.Log(f.name)
				struck, other := f.ports(client, server)
				s.await(t, inUse, traffic(t, struck))
				s.await(t, inUse, traffic(t, other))
				f.begin(struck, t)
				s.advance(t, beyondWindow)
				f.end(struck, t)
				s.await(t, inUse, traffic(t, struck))
			}
			s.finish(t)
		})
	}
}

// The last words of both sides must find the live rail too.
func TestTransferEndsOnOneRail(t *testing.T) {
	t.Parallel()
	for _, f := range twoNets.faults() {
		t.Run(f.name, func(t *testing.T) {
			t.Parallel()
			client, server := twoNets.build(t, testRate)
			s := startStream(t, client.user(), server.user(), server.nids[0])
			struck, _ := f.ports(client, server)
			s.await(t, inUse, traffic(t, struck))
			f.begin(struck, t)
			s.finish(t)
		})
	}
}

func TestRailDeadFromTheStartComesIntoUse(t *testing.T) {
	t.Parallel()
	for _, f := range []fault{
		{name: "Silent", damage: silent, rail: 1},
		{name: "LinkDown", damage: unplugged, rail: 1},
		{name: "RemoteLinkDown", damage: unplugged, rail: 1, atServer: true},
	} {
		t.Run(f.name, func(t *testing.T) {
			t.Parallel()
			client, server := twoNets.build(t, testRate)
			struck, _ := f.ports(client, server)
			f.begin(struck, t)
			s := startStream(t, client.user(), server.user(), server.nids[0])
			s.advance(t, beyondWindow)
			f.end(struck, t)
			s.await(t, inUse, traffic(t, struck))
			s.finish(t)
		})
	}
}

// The client's first ping must not keep to the NI that it lists first.
func TestTransferStartsFromTheLiveNI(t *testing.T) {
	t.Parallel()
	client, server := oneNet.build(t, testRate)
	client.ports[0].Detach(t)
	s := startStream(t, client.user(), server.user(), server.nids[0])
	s.advance(t, inUse)
	s.finish(t)
}

func TestAllPathsNamesTheDeadOnes(t *testing.T) {
	t.Parallel()
	client, server := oneNet.build(t, testRate)
	server.user().Listen(t, "serve")
	ping := func(timeout string) (status int, alive string) {
		r := client.user().Start(t, "ping", "--all-paths", "-c", "1", "--json", "--timeout", timeout, server.nids[0]).Wait(t)
		paths := cmdtest.Results[struct {
			Paths []struct {
				Local string `json:"local_nid"`
				NID   string
				OK    bool
			}
		}](t, r.Stdout)[0].Paths
		if len(paths) != 4 {
			t.Fatalf("want four paths, got %s", r.Output())
		}
		for _, p := range paths {
			if p.OK {
				alive += strings.NewReplacer("10.0.0.", "", "@tcp", "").Replace(p.Local + ">" + p.NID + " ")
			}
		}
		return r.Status, alive
	}
	if status, alive := ping(cmdtest.Timeout); status != 0 || alive != "10>20 11>20 10>21 11>21 " {
		t.Errorf("status %d, and answers on %s", status, alive)
	}
	server.ports[1].Detach(t)
	if status, alive := ping("3s"); status != 1 || alive != "10>20 11>20 " {
		t.Errorf("with .21 silent: status %d, and answers on %s", status, alive)
	}
}
