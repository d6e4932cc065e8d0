//go:build linux && (amd64 || arm64)

package rdma

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/rdma/internal/mlx5/mlx5test"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// modelAdapters holds a host for each of suiteNIDs, on which the real verbs and
// the mlx5 provider run.
type modelAdapters map[netip.Addr]*mlx5test.Host

func newModelAdapters(t *testing.T, o mlx5test.Options) modelAdapters {
	fabric, hosts := mlx5test.NewFabric(t), modelAdapters{}
	for _, nid := range suiteNIDs {
		hosts[nid.Addr()] = fabric.Host(o, nid.Addr())
	}
	return hosts
}

func (m modelAdapters) open(local netip.Addr) (verbs.Stack, error) {
	if m[local] == nil {
		return nil, verbs.NoDevices()
	}
	return m[local].Stack(), nil
}

func TestConformanceOnMLX5(t *testing.T) {
	for name, o := range map[string]mlx5test.Options{
		"RoCE":          {},
		"OldInfiniBand": {InfiniBand: true, Generation: mlx5test.WriteOnly, CQEVersion0: true},
	} {
		t.Run(name, func(t *testing.T) {
			var hosts modelAdapters
			b := backendOn(func(t *testing.T) func(netip.Addr) (verbs.Stack, error) {
				hosts = newModelAdapters(t, o)
				return hosts.open
			}, nil)
			b.SetLink = func(_ *testing.T, nid wire.NID, up bool) { hosts[nid.Addr()].SetLink(up) }
			lndtest.Run(t, b)
		})
	}
}

// An mlx5Rig is three nodes on model adapters. A sends; the others store what they get.
type mlx5Rig struct {
	*testing.T
	ctx   context.Context
	hosts modelAdapters
	a     *transport.Node
}

const mlx5Portal, mlx5Lanes, mlx5LaneSize = 20, 4, 16 << 10

func newMLX5Rig(t *testing.T) *mlx5Rig {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	t.Cleanup(cancel)
	r := &mlx5Rig{T: t, ctx: ctx, hosts: newModelAdapters(t, mlx5test.Options{})}
	for _, nid := range suiteNIDs {
		node, err := transport.New(ctx, transport.Config{
			Interfaces: []transport.Interface{{NID: nid, Driver: &Driver{openStack: r.hosts.open}}}, Listen: true, DisableDiscovery: true,
		})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = node.Close() })
		_, err = node.Attach(transport.Buffer{
			Portal: mlx5Portal, Data: make([]byte, mlx5Lanes*mlx5LaneSize), Options: transport.OpPut | transport.OpGet | transport.ManageRemote | transport.Truncate,
		})
		if err != nil {
			t.Fatal(err)
		}
		if nid == nidA {
			r.a = node
		}
	}
	return r
}

// roundTrip puts a numbered block of a lane, and gets it back.
func (r *mlx5Rig) roundTrip(to wire.NID, lane, size int, number uint64) error {
	sent := bytes.Repeat(binary.LittleEndian.AppendUint64(nil, number), size/8)
	request := transport.Request{
		Target: wire.ProcessID{NID: to}, Portal: mlx5Portal, Offset: uint32(lane * mlx5LaneSize), Data: sent, Ack: true, NoResend: true,
	}
	if _, err := r.a.Put(r.ctx, request); err != nil {
		return err
	}
	request.Data, request.Ack, request.Exact = make([]byte, len(sent)), false, true
	if _, err := r.a.Get(r.ctx, request); err != nil {
		return err
	}
	if !bytes.Equal(request.Data, sent) {
		return errors.New("other bytes came back")
	}
	return nil
}

func (r *mlx5Rig) mustReach(to wire.NID) {
	r.Helper()
	if err := r.roundTrip(to, 0, mlx5LaneSize, 1); err != nil {
		r.Fatal(err)
	}
}

// One connection carries messages of every form until the 16-bit counters of both
// its queues have wrapped.
func TestLongTransferOnMLX5(t *testing.T) {
	r := newMLX5Rig(t)
	wrapped := func() bool {
		a, b := r.hosts[nidA.Addr()].Progress(), r.hosts[nidB.Addr()].Progress()
		return min(a.SendBlocks, a.Recvs, b.SendBlocks, b.Recvs) > 1<<16+1000
	}
	var lanes sync.WaitGroup
	for lane, size := range [mlx5Lanes]int{8, 96, 1000, 5000} {
		lanes.Go(func() {
			for n := uint64(0); n%256 != 0 || !wrapped(); n++ {
				if err := r.roundTrip(nidB, lane, size, n); err != nil {
					t.Errorf("message %d of %d bytes: %v", n, size, err)
					return
				}
			}
		})
	}
	lanes.Wait()
}

// A fault of the adapter ends one connection in clear words, frees what it held,
// and leaves the other alone.
func TestAdapterFaultsOnMLX5(t *testing.T) {
	r := newMLX5Rig(t)
	host := r.hosts[nidA.Addr()]
	r.mustReach(nidC)
	toC, before := host.QPs()[0], host.Live()
	onlyCIsLeft := func() {
		t.Helper()
		testproc.Eventually(t, func() error {
			live, b := host.Live(), r.hosts[nidB.Addr()].Live()
			if live.QPs != 1 || live.Windows != before.Windows || live.IDs != before.IDs || b.QPs != 0 || b.Windows != 0 {
				return errors.New("the connection's objects are still there")
			}
			return nil
		})
		if r.mustReach(nidC); host.QPs()[0] != toC {
			t.Error("the other connection was made anew")
		}
	}
	for syndrome, words := range map[uint8]string{0x02: "refused the queue entry", 0x13: "remote access error", 0x15: "retries exceeded"} {
		r.mustReach(nidB)
		host.FailNext(host.QPs()[1], syndrome)
		if err := r.roundTrip(nidB, 0, 8, 2); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("syndrome %#x gave %v, want %q", syndrome, err, words)
		}
		onlyCIsLeft()
	}

	// A completion that matches no request.
	r.mustReach(nidB)
	toB := host.QPs()[1]
	host.Misreport(toB, toB, false)
	onlyCIsLeft()

	r.mustReach(nidB)
	host.Remove()
	if err := r.roundTrip(nidB, 0, 8, 3); err == nil {
		t.Error("a message left on a removed adapter")
	}
}
