package intercept_test

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/intercept"
	"github.com/lnetgo/lnetgo/lnd/internal/lndrig"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

const portal = 10

// A site is client -- router -- server, with a chain on one of the three.
type site struct {
	chain          intercept.Chain
	client, server *transport.Node

	mu  sync.Mutex
	got []string
}

// onEachPlace runs test with f applied at each place that a message can be intercepted,
// going the way of a request or, with back, of its answer.
func onEachPlace(t *testing.T, back bool, f intercept.Func, test func(*testing.T, *site)) {
	for _, place := range []string{"client out", "router in", "router out", "server in"} {
		t.Run(place, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, network := new(site), transporttest.New(t)
				start := func(name string, c transport.Config, nets ...string) *transport.Node {
					for _, net := range nets {
						i := network.Interface(net)
						if name == place[:6] {
							i.Driver = s.chain.Wrap(i.Driver)
						}
						c.Interfaces = append(c.Interfaces, i)
					}
					return network.Start(c)
				}
				start("router", transport.Config{Listen: true, Forward: true}, "tcp", "o2ib")
				s.client, s.server = start("client", transport.Config{}, "tcp"), start("server", transport.Config{Listen: true}, "o2ib")
				s.serve(t)
				s.chain.Add(func(m intercept.Message) intercept.Action {
					ours := !back && m.Header.Type == wire.Put && m.Header.Portal == portal || back && string(m.Bytes()) == "stored"
					if ours && m.Incoming == (place[7:] == "in") != back {
						return f(m)
					}
					return intercept.Action{}
				})
				test(t, s)
			})
		})
	}
}

func (s *site) serve(t *testing.T) {
	_, err1 := s.server.Attach(transport.Buffer{Portal: portal, Options: transport.OpGet | transport.ManageRemote, Data: []byte("stored")})
	_, err2 := s.server.Attach(transport.Buffer{
		Portal: portal, IgnoreBits: ^uint64(0), Options: transport.OpPut, Data: make([]byte, 4096),
		Handler: func(e *transport.Event) {
			s.mu.Lock()
			defer s.mu.Unlock()
			if e.Kind == transport.EventPut && e.Err == nil {
				s.got = append(s.got, fmt.Sprintf("%s/%d", e.Data, e.HdrData))
			}
		},
	})
	if err := errors.Join(err1, err2); err != nil {
		t.Fatal(err)
	}
}

func (s *site) put(t *testing.T, text string) error {
	_, err := s.client.Put(t.Context(), transport.Request{Target: s.server.ID(), Portal: portal, Data: []byte(text), NoResend: true})
	synctest.Wait()
	return err
}

func (s *site) expect(t *testing.T, want ...string) {
	t.Helper()
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Equal(s.got, want) {
		t.Errorf("the server got %q, want %q", s.got, want)
	}
}

func TestEachActionAtEachPlace(t *testing.T) {
	for name, c := range map[string]struct {
		action intercept.Action
		want   []string
	}{
		"pass":      {intercept.Action{}, []string{"first/0", "second/0"}},
		"drop":      {intercept.Action{Drop: true}, []string{"second/0"}},
		"delay":     {intercept.Action{Delay: time.Second}, []string{"second/0", "first/0"}},
		"duplicate": {intercept.Action{Duplicates: 2}, []string{"first/0", "first/0", "first/0", "second/0"}},
		"shorten":   {intercept.Action{Payload: []byte{}}, []string{"/0", "second/0"}},
		"alter":     {intercept.Action{Payload: []byte("much longer")}, []string{"much longer/0", "second/0"}},
		"fail":      {intercept.Action{Fail: lnd.Result{Status: lnd.Unexpected}}, []string{"second/0"}},
		"together":  {intercept.Action{Payload: []byte("x"), Duplicates: 1, Delay: time.Second}, []string{"second/0", "x/0", "x/0"}},
	} {
		t.Run(name, func(t *testing.T) {
			onEachPlace(t, false, func(m intercept.Message) intercept.Action {
				if string(m.Bytes()) == "first" {
					return c.action
				}
				return intercept.Action{}
			}, func(t *testing.T, s *site) {
				if err := errors.Join(s.put(t, "first"), s.put(t, "second")); err != nil && (name != "fail" || !errors.Is(err, intercept.ErrInjected)) {
					t.Error(err)
				}
				time.Sleep(2 * time.Second)
				s.expect(t, c.want...)
			})
		})
	}
}

// More messages wait than a peer has credits, and each goes on when it is told to.
func TestDelayHoldsUpNoOtherMessage(t *testing.T) {
	onEachPlace(t, false, func(m intercept.Message) intercept.Action {
		if text := string(m.Bytes()); text != "free" {
			m.Header.HdrData = 7
			return intercept.Action{Delay: time.Hour, Tag: text, Header: &m.Header}
		}
		return intercept.Action{}
	}, func(t *testing.T, s *site) {
		for k := range 40 {
			if err := s.put(t, fmt.Sprint(k)); err != nil {
				t.Fatal(err)
			}
		}
		if err := s.put(t, "free"); err != nil {
			t.Fatal(err)
		}
		s.chain.Release("33")
		s.expect(t, "free/0", "33/7")
	})
}

func TestAlteredReply(t *testing.T) {
	onEachPlace(t, true, func(m intercept.Message) intercept.Action {
		return intercept.Action{Payload: m.Bytes()[:3]}
	}, func(t *testing.T, s *site) {
		data := make([]byte, 6)
		if n, err := s.client.Get(t.Context(), transport.Request{Target: s.server.ID(), Portal: portal, Data: data}); err != nil || string(data[:n]) != "sto" {
			t.Errorf("got %q: %v", data[:n], err)
		}
	})
}

type rxHandler struct {
	lnd.Handler
	arrived chan lnd.Rx
}

func (h rxHandler) Arrived(rx lnd.Rx) { h.arrived <- rx }

func (rxHandler) PathChanged(wire.ProcessID, lnd.PathState, lnd.Result) {}

// The backend may have reused its read buffer by the time that such a message goes on.
func TestHeldMessageOffersNoBufferedPayload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var chain intercept.Chain
		chain.AddHeaders(func(intercept.Message) intercept.Action { return intercept.Action{Hold: time.Second} }, func(*wire.Header) bool { return false })
		network, h := lndtest.NewNetwork(), rxHandler{arrived: make(chan lnd.Rx, 1)}
		id := wire.ProcessID{NID: wire.MustParseNID("10.0.0.2@tcp"), PID: wire.LustrePID}
		ni, err := chain.Wrap(network).Open(t.Context(), lnd.Config{NID: id.NID, PID: id.PID, Listen: true}, h)
		if err != nil {
			t.Fatal(err)
		}
		defer ni.Close()
		sender := lndrig.Open(t, network, "10.0.0.1@tcp")
		sender.Send(sender.Tx(id, wire.Put, 1, 8))
		rx := <-h.arrived
		if _, ok := rx.(lnd.BufferedRx); ok {
			t.Error("the message still offers the backend's buffer")
		}
		rx.Drop()
	})
}

func TestCopiesAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var chain intercept.Chain
		network := lndtest.NewNetwork()
		a, b := lndrig.Open(t, chain.Wrap(network), "10.0.0.1@tcp"), lndrig.Open(t, network, "10.0.0.2@tcp")
		chain.AddOutgoing(func(intercept.Message) intercept.Action { return intercept.Action{Delay: time.Hour} })
		first := a.Tx(b.ID, wire.Put, 0, wire.MTU)
		for id := range uint64(260) {
			tx := *first
			tx.ID = id + 1
			a.Send(&tx)
		}
		if copied := len(a.Take()); copied != 256 {
			t.Errorf("%d messages of 1 MiB were copied", copied)
		}
		a.Disconnect(b.ID)
		if failed := len(a.Take()); failed != 4 {
			t.Errorf("%d senders had waited", failed)
		}
	})
}
