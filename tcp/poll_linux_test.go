package tcp_test

import (
	"errors"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/tcp"
	"github.com/lnetgo/lnetgo/wire"
)

// An echo answers each message from its callback, which makes its reader block or spin.
type echo struct{ *node }

func (e echo) Arrived(rx lnd.Rx) {
	peer := rx.From()
	rx.Drop()
	e.start(peer, 0)
}

// All else must work while a reader blocks or spins, out of the poller's reach.
func TestReaderOutsideThePoller(t *testing.T) {
	for name, during := range map[string]func(*node, *script){
		"goes idle and wakes": func(_ *node, s *script) {
			time.Sleep(150 * time.Millisecond)
			s.put(1)
			s.wantPut(0)
		},
		"waits for room": func(n *node, s *script) {
			const count = 16
			for range count {
				n.start(s.id(), wire.MTU)
			}
			for range count {
				s.wantPut(wire.MTU)
			}
			s.put(1)
			s.wantPut(0)
		},
		"reads a large message": func(_ *node, s *script) {
			s.put(wire.MTU)
			s.wantPut(0)
		},
		"disconnects":    func(n *node, s *script) { n.Disconnect(s.id()); s.wantClosed() },
		"closes":         func(n *node, s *script) { go n.Close(); s.wantEOF() },
		"loses its peer": func(n *node, s *script) { s.Close(); n.wantPath(lnd.Lost) },
	} {
		for mode, busyPoll := range map[string]bool{"blocking": false, "spinning": true} {
			t.Run(mode+" "+name, func(t *testing.T) {
				n := newNode(t, &tcp.Driver{Port: testenv.FreePort(t), BusyPoll: busyPoll}, server(loopbackNID()))
				var err error
				if n.NI, err = n.driver.Open(t.Context(), server(n.id.NID), echo{n}); err != nil {
					t.Fatal(err)
				}
				defer n.Close()
				s := dialIn(n, kernelHello(loopbackNID()))
				defer s.Close()
				for i := 0; i < 100 || !busyPoll && !tcp.ReaderBlocks(n.NI) && i < 5000; i++ {
					s.put(1)
					s.wantPut(0)
					n.wantSent()
				}
				t.Logf("the reader blocks: %v", tcp.ReaderBlocks(n.NI))
				during(n, s)
			})
		}
	}
}

func TestIdleWriterEndsAndIsStartedAgain(t *testing.T) {
	n := newNode(t, &tcp.Driver{Port: testenv.FreePort(t)}, server(loopbackNID()))
	var err error
	if n.NI, err = n.driver.Open(t.Context(), server(n.id.NID), n); err != nil {
		t.Fatal(err)
	}
	defer n.Close()
	s := dialIn(n, kernelHello(loopbackNID()))
	defer s.Close()
	for range 2 {
		n.start(s.id(), wire.MTU)
		s.wantPut(wire.MTU)
		n.wantSent()
		testproc.Eventually(t, func() error {
			if tcp.HasWriter(n.NI) {
				return errors.New("an idle connection keeps its writer")
			}
			return nil
		})
	}
}
