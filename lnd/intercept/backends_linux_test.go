package intercept_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/intercept"
	"github.com/lnetgo/lnetgo/rdma"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// A realSite is client -- router -- server on sockets, with one chain under all three.
type realSite struct {
	chain          intercept.Chain
	client, server *transport.Node
	inbox          *transport.Inbox
	hops           [2][2]wire.NID // the ends of each hop, from the client's side
	stored         []byte         // what a GET reads
}

func newRealSite(t *testing.T, near, far string) *realSite {
	s := &realSite{stored: make([]byte, 300_000)}
	rand.Read(s.stored)
	for i, net := range []string{near, near, far, far} {
		s.hops[i/2][i%2] = wire.MustParseNID(fmt.Sprintf("127.0.0.%d@%s", i+1, net))
	}
	start := func(c transport.Config, nids ...wire.NID) *transport.Node {
		for _, nid := range nids {
			var driver lnd.Driver = &tcp.Driver{}
			if nid.Net().Type() == wire.O2IB {
				driver = &rdma.Driver{Verbs: rdma.UDP}
			}
			c.Interfaces = append(c.Interfaces, transport.Interface{NID: nid, Driver: s.chain.Wrap(driver)})
		}
		c.Listen = true
		node, err := transport.New(t.Context(), c)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { node.Close() })
		return node
	}
	client, nearSide, farSide, server := s.hops[0][0], s.hops[0][1], s.hops[1][0], s.hops[1][1]
	start(transport.Config{Forward: true}, nearSide, farSide)
	s.server = start(transport.Config{Routes: []transport.Route{{Net: client.Net(), Gateway: farSide}}}, server)
	s.client = start(transport.Config{Routes: []transport.Route{{Net: server.Net(), Gateway: nearSide}}}, client)
	_, err1 := s.server.Attach(transport.Buffer{Portal: portal + 1, Options: transport.OpGet | transport.ManageRemote, Data: s.stored})
	inbox, err2 := s.server.OpenInbox(transport.InboxConfig{Portal: portal})
	if err := errors.Join(err1, err2); err != nil {
		t.Fatal(err)
	}
	s.inbox = inbox
	return s
}

// at applies an action to the message that carries payload from one NID to the next, as it
// is sent or received. It returns a function that counts the hits.
func (s *realSite) at(t *testing.T, from, to wire.NID, incoming bool, payload []byte, a intercept.Action) func() int32 {
	var hits atomic.Int32
	t.Cleanup(s.chain.Add(func(m intercept.Message) intercept.Action {
		if m.From.NID != from || m.To.NID != to || m.Incoming != incoming || !bytes.Equal(m.Bytes(), payload) {
			return intercept.Action{}
		}
		hits.Add(1)
		return a
	}))
	return hits.Load
}

// releasing calls wait, and meanwhile releases the delayed message whenever it turns up.
func (s *realSite) releasing(wait func()) {
	done := make(chan struct{})
	defer close(done)
	go func() {
		for {
			select {
			case <-done:
				return
			case <-time.After(time.Millisecond):
				s.chain.Release("late")
			}
		}
	}()
	wait()
}

func (s *realSite) expect(t *testing.T, want []byte) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if m, err := s.inbox.Receive(ctx); err != nil {
		t.Fatal(err)
	} else if !bytes.Equal(m.Data, want) {
		t.Fatalf("the server got %d bytes, which are not the %d expected", len(m.Data), len(want))
	}
}

// pass sends a PUT that nothing intercepts, which must be the next to arrive.
func (s *realSite) pass(t *testing.T) {
	t.Helper()
	text := []byte(rand.Text())
	if _, err := s.client.Put(t.Context(), transport.Request{Target: s.server.ID(), Portal: portal, Data: text, Ack: true}); err != nil {
		t.Fatal(err)
	}
	s.expect(t, text)
}

// Each action meets a small and a large payload, which RDMA moves in different ways, at both
// ends of a hop over TCP and of one over RoCE.
func TestActionsOnRealBackends(t *testing.T) {
	for _, nets := range [][2]string{{"tcp", "o2ib"}, {"o2ib", "tcp"}} {
		t.Run(nets[0]+" to "+nets[1], func(t *testing.T) {
			if nstest.Inside(t) == nil {
				return
			}
			s := newRealSite(t, nets[0], nets[1])
			s.pass(t)
			for _, size := range []int{100, len(s.stored)} {
				for _, hop := range s.hops {
					for _, incoming := range []bool{false, true} {
						t.Run(fmt.Sprintf("%d bytes on %v, incoming %v", size, hop[0].Net(), incoming), func(t *testing.T) {
							s.testPuts(t, hop[0], hop[1], incoming, size)
							s.testReplies(t, hop[1], hop[0], incoming, size)
						})
					}
				}
			}
		})
	}
}

func (s *realSite) testPuts(t *testing.T, from, to wire.NID, incoming bool, size int) {
	other := s.stored[:len(s.stored)+100-size] // small in place of large, and the reverse
	for name, c := range map[string]struct {
		action intercept.Action
		copies int
	}{
		"pass":      {intercept.Action{}, 1},
		"drop":      {intercept.Action{Drop: true}, 0},
		"delay":     {intercept.Action{Delay: time.Hour, Tag: "late"}, 1},
		"duplicate": {intercept.Action{Duplicates: 2}, 3},
		"alter":     {intercept.Action{Payload: other}, 1},
		"fail":      {intercept.Action{Fail: lnd.Result{Status: lnd.Unexpected}}, 0},
	} {
		t.Run("PUT "+name, func(t *testing.T) {
			data := make([]byte, size)
			rand.Read(data)
			hits := s.at(t, from, to, incoming, data, c.action)
			_, err := s.client.Put(t.Context(), transport.Request{Target: s.server.ID(), Portal: portal, Data: data, NoResend: true})
			if fails := name == "fail" && from == s.client.ID().NID && !incoming; fails != errors.Is(err, intercept.ErrInjected) || !fails && err != nil {
				t.Errorf("the PUT gave %v", err)
			}
			for start := time.Now(); hits() == 0; time.Sleep(time.Millisecond) {
				if time.Since(start) > time.Minute {
					t.Fatal("the function never saw the message")
				}
			}
			switch name {
			case "delay":
				s.pass(t)
			case "alter":
				data = other
			}
			s.releasing(func() {
				for range c.copies {
					s.expect(t, data)
				}
			})
			s.pass(t)
		})
	}
}

func (s *realSite) testReplies(t *testing.T, from, to wire.NID, incoming bool, size int) {
	for name, action := range map[string]intercept.Action{
		"pass": {}, "delay": {Delay: time.Hour, Tag: "late"}, "duplicate": {Duplicates: 1}, "shorten": {Payload: s.stored[1 : size/2]},
	} {
		t.Run("REPLY "+name, func(t *testing.T) {
			want, got := s.stored[:size], make([]byte, size)
			hits := s.at(t, from, to, incoming, want, action)
			if action.Payload != nil {
				want = action.Payload
			}
			s.releasing(func() {
				n, err := s.client.Get(t.Context(), transport.Request{Target: s.server.ID(), Portal: portal + 1, Data: got, NoResend: true})
				if err != nil || !bytes.Equal(got[:n], want) || hits() == 0 {
					t.Errorf("after %d hits the GET gave %d bytes of %d, or other ones: %v", hits(), n, len(want), err)
				}
			})
		})
	}
}
