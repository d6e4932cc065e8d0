package transport_test

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/fault"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// at reads the scenarios' short NIDs: "2@tcp1" is 10.0.0.2@tcp1, and "2" is on tcp.
func at(short string) wire.NID {
	if !strings.Contains(short, "@") {
		short += "@tcp"
	}
	return wire.MustParseNID("10.0.0." + short)
}

func allAt(list string) (nids []wire.NID) {
	for short := range strings.FieldsSeq(list) {
		nids = append(nids, at(short))
	}
	return nids
}

func shortNID(nid wire.NID) string {
	return strings.TrimSuffix(strings.TrimPrefix(nid.String(), "10.0.0."), "@tcp")
}

// routesTo gives a route to net through each gateway.
func routesTo(net, gateways string) (routes []transport.Route) {
	for _, gateway := range allAt(gateways) {
		routes = append(routes, transport.Route{Net: wire.MustParseNet(net), Gateway: gateway})
	}
	return routes
}

// A cluster is nodes on a memory network, under a fake clock.
type cluster struct {
	*lndtest.Network
	t      *testing.T
	serial atomic.Uint64
	shards int // the most that each node has
}

func scenario(t *testing.T, play func(c *cluster)) {
	synctest.Test(t, func(t *testing.T) { play(&cluster{Network: lndtest.NewNetwork(), t: t, shards: 64}) })
}

// railLayouts plays a scenario for each way of having two rails, and each kind of sender.
func railLayouts(t *testing.T, play func(c *cluster, a, b *member)) {
	for name, nids := range map[string][2]string{
		"one net":      {"1 2", "11 12"},
		"two nets":     {"1 2@tcp1", "11 12@tcp1"},
		"TCP and RDMA": {"1 2@o2ib", "11 12@o2ib"},
	} {
		for kind, listen := range map[string]bool{"full node": true, "client": false} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				scenario(t, func(c *cluster) {
					b := c.node(nids[1])
					a := c.node(nids[0], func(c *transport.Config) { c.Listen = listen })
					a.burst("11", 8)
					play(c, a, b)
				})
			})
		}
	}
}

func (c *cluster) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

// wantError requires an error that matches every cause.
func (c *cluster) wantError(err error, causes ...error) {
	c.t.Helper()
	if err == nil || slices.ContainsFunc(causes, func(cause error) bool { return !errors.Is(err, cause) }) {
		c.t.Fatalf("got %v, want a failure with %v", err, causes)
	}
}

func expect[T comparable](c *cluster, what string, got, want T) {
	c.t.Helper()
	if got != want {
		c.t.Fatalf("%s = %v, want %v", what, got, want)
	}
}

// within requires that f takes less than limit on the fake clock.
func (c *cluster) within(limit time.Duration, f func()) {
	c.t.Helper()
	start := time.Now()
	f()
	if took := time.Since(start); took >= limit {
		c.t.Fatalf("took %v, want under %v", took, limit)
	}
}

// pass lets time pass, and then the nodes come to rest.
func (c *cluster) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// attempts returns the paths, as "local>next", of the PUTs sent while f runs.
func (c *cluster) attempts(f func()) []string {
	var mu sync.Mutex
	var paths []string
	defer c.Intercept(func(m lndtest.Message) lndtest.Action {
		if isData(m) {
			mu.Lock()
			defer mu.Unlock()
			paths = append(paths, shortNID(m.From.NID)+">"+shortNID(m.To.NID))
		}
		return lndtest.Action{}
	})()
	f()
	mu.Lock()
	defer mu.Unlock()
	return slices.Clone(paths)
}

func isData(m lndtest.Message) bool {
	return m.Header.Type == wire.Put && m.Header.Portal == testPortal
}

// A member is a node that takes every PUT and GET on testPortal, and keeps notes.
type member struct {
	*transport.Node
	c      *cluster
	faults fault.Set

	mu      sync.Mutex
	got     map[uint64]int // PUTs, by HdrData
	changes []transport.Change
}

type tweak = func(*transport.Config)

func asClient(c *transport.Config)    { c.Listen = false }
func asRouter(c *transport.Config)    { c.Forward = true }
func noDiscovery(c *transport.Config) { c.DisableDiscovery = true }

func routed(net, gateways string) tweak {
	return func(c *transport.Config) { c.Routes = append(c.Routes, routesTo(net, gateways)...) }
}

func staticPeer(nids string) tweak {
	return func(c *transport.Config) { c.Peers = append(c.Peers, transport.StaticPeer{NIDs: allAt(nids)}) }
}

// offered is what every member gives to a GET.
var offered = func() []byte {
	b := make([]byte, wire.MTU)
	for i := range b {
		b[i] = byte(i * 31 / 7)
	}
	return b
}()

func (c *cluster) node(nids string, tweaks ...tweak) *member {
	c.t.Helper()
	m := &member{c: c, got: map[uint64]int{}}
	config := transport.Config{Listen: true, OnChange: func(change transport.Change) {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.changes = append(m.changes, change)
	}}
	for _, nid := range allAt(nids) {
		config.Interfaces = append(config.Interfaces, m.spec(nid))
	}
	for _, tweak := range tweaks {
		tweak(&config)
	}
	var err error
	m.Node, err = transport.NewWithShards(context.Background(), config, c.shards)
	c.must(err)
	c.t.Cleanup(func() { c.must(m.Close()) })
	const loose = transport.ManageRemote | transport.Truncate
	_, err = m.Attach(transport.Buffer{Portal: testPortal, Options: transport.OpPut | loose, Handler: func(e *transport.Event) {
		if e.Kind == transport.EventPut && e.Err == nil {
			m.mu.Lock()
			defer m.mu.Unlock()
			m.got[e.HdrData]++
		}
	}})
	c.must(err)
	_, err = m.Attach(transport.Buffer{Portal: testPortal, Options: transport.OpGet | loose, Data: offered})
	c.must(err)
	synctest.Wait()
	return m
}

func (m *member) spec(nid wire.NID) transport.Interface {
	return transport.Interface{NID: nid, Driver: m.faults.Wrap(m.c.Network)}
}

// failSends makes one in rate of the member's PUTs to testPortal fail, until undone.
func (m *member) failSends(status lnd.Status, rate int) (undo func()) {
	m.c.must(m.faults.Add(fault.Rule{Portals: []uint32{testPortal}, Rate: rate, Statuses: []lnd.Status{status}}))
	return func() { m.faults.Remove(nil) }
}

type wish = func(*transport.Request)

func repeatable(r *transport.Request) { r.Repeatable = true }
func bulk(r *transport.Request)       { r.Data = offered[:300<<10] } // more than a connection buffers

func leavingFrom(nid string) wish       { return func(r *transport.Request) { r.Source = at(nid) } }
func givenUpAfter(d time.Duration) wish { return func(r *transport.Request) { r.Timeout = d } }

func (m *member) request(target string, wishes ...wish) transport.Request {
	r := transport.Request{Target: wire.ProcessID{NID: at(target)}, Portal: testPortal, Ack: true, HdrData: m.c.serial.Add(1)}
	for _, wish := range wishes {
		wish(&r)
	}
	return r
}

func (m *member) put(target string, wishes ...wish) error {
	_, err := m.Put(context.Background(), m.request(target, wishes...))
	return err
}

// burst sends n PUTs, one after the other, which must all succeed.
func (m *member) burst(target string, n int, wishes ...wish) {
	m.c.t.Helper()
	for range n {
		m.c.must(m.put(target, wishes...))
	}
}

// pathsOf returns the paths of n PUTs. Each is sent by nodes at rest, since a credit
// that has yet to return would outweigh the round robin.
func (m *member) pathsOf(target string, n int, wishes ...wish) []string {
	m.c.t.Helper()
	return m.c.attempts(func() {
		for range n {
			synctest.Wait()
			m.c.must(m.put(target, wishes...))
		}
	})
}

// flood starts n PUTs at once. Its result waits for them and returns the failures.
func (m *member) flood(target string, n int, wishes ...wish) (wait func() []error) {
	m.c.t.Helper()
	done := make(chan error, n)
	for range n {
		m.c.must(m.StartPut(&transport.Op{Request: m.request(target, wishes...), Done: func(op *transport.Op) { done <- op.Err }}))
	}
	return func() (failures []error) {
		for range n {
			if err := <-done; err != nil {
				failures = append(failures, err)
			}
		}
		return failures
	}
}

// load keeps sixteen PUTs under way, a millisecond apart, while f runs. It returns the failures.
func (m *member) load(target string, f func(), wishes ...wish) error {
	var stop atomic.Bool
	var senders sync.WaitGroup
	failures := make([]error, 16)
	for i := range failures {
		senders.Go(func() {
			for ; !stop.Load() && failures[i] == nil; time.Sleep(16 * time.Millisecond) {
				failures[i] = m.put(target, wishes...)
			}
		})
		time.Sleep(time.Millisecond)
	}
	f()
	stop.Store(true)
	senders.Wait()
	return errors.Join(failures...)
}

// uses requires that a burst to target takes just the paths listed, in sorted order.
func (m *member) uses(target, want string, wishes ...wish) {
	m.c.t.Helper()
	paths := m.pathsOf(target, 16, wishes...)
	slices.Sort(paths)
	expect(m.c, "paths", strings.Join(slices.Compact(paths), " "), want)
}

// usesEveryRail requires that a burst spreads equally over the NIs of both ends.
func (m *member) usesEveryRail(peer *member) {
	m.c.t.Helper()
	counts := map[string]int{}
	for _, path := range m.pathsOf(shortNID(peer.ID().NID), 24) {
		local, next, _ := strings.Cut(path, ">")
		counts[local]++
		counts[next]++
	}
	for _, end := range []*member{m, peer} {
		for _, nid := range end.NIDs() {
			if off := counts[shortNID(nid)] - 24/len(end.NIDs()); off*off > 4 { // pings take turns too
				m.c.t.Fatalf("shares of 24: %v", counts)
			}
		}
	}
}

func (m *member) local(nid string) transport.InterfaceStatus {
	all := m.Interfaces()
	return all[slices.IndexFunc(all, func(s transport.InterfaceStatus) bool { return s.NID == at(nid) })]
}

func (m *member) peerNI(nid string) transport.PeerNIStatus {
	m.c.t.Helper()
	peer, ok := m.Peer(wire.ProcessID{NID: at(nid)})
	expect(m.c, nid+" is known", ok, true)
	return peer.NIs[slices.IndexFunc(peer.NIs, func(s transport.PeerNIStatus) bool { return s.NID == at(nid) })]
}

// peerList gives each peer's NIDs, with a star after those of a Multi-Rail one.
func (m *member) peerList() string {
	var peers []string
	for _, peer := range m.Peers() {
		var nids []string
		for _, ni := range peer.NIs {
			nids = append(nids, shortNID(ni.NID))
		}
		if peer.MultiRail {
			nids = append(nids, "*")
		}
		peers = append(peers, strings.Join(nids, " "))
	}
	return strings.Join(peers, ", ")
}

func (m *member) changed(kind transport.ChangeKind) (count int) {
	synctest.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, change := range m.changes {
		if change.Kind == kind {
			count++
		}
	}
	return count
}

func (m *member) deliveries() map[uint64]int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.got)
}

func (m *member) gotNothingTwice() {
	m.c.t.Helper()
	for id, times := range m.deliveries() {
		if times > 1 {
			m.c.t.Fatalf("PUT %d arrived %d times", id, times)
		}
	}
}

// isAtRest requires that every message, credit and buffer has come back.
func (m *member) isAtRest() {
	m.c.t.Helper()
	s := m.Stats()
	expect(m.c, "messages, operations and receipts of "+m.ID().String(), [3]int{s.Messages, s.Operations, s.Receiving}, [3]int{})
	for _, pool := range s.RouterPools {
		expect(m.c, "router buffers in use", pool.InUse, 0)
	}
	for _, local := range m.Interfaces() {
		expect(m.c, "credits of "+local.NID.String(), local.FreeCredits, local.Credits)
	}
	for _, peer := range m.Peers() {
		for _, ni := range peer.NIs {
			expect(m.c, "credits for "+ni.NID.String(), ni.FreeCredits, ni.Credits)
		}
	}
}
