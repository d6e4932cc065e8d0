package transport_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

func ExampleInbox() {
	network := transporttest.NewNetwork()
	defer network.Close()
	ctx, server, client := context.Background(), network.Node("tcp"), network.Client("tcp")
	inbox, err := server.OpenInbox(transport.InboxConfig{Portal: 10})
	if err != nil {
		log.Fatal(err)
	}
	defer inbox.Close()

	if _, err := client.Put(ctx, transport.Request{Target: server.ID(), Portal: 10, MatchBits: 7, Data: []byte("hello")}); err != nil {
		log.Fatal(err)
	}
	m, err := inbox.Receive(ctx)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s from %v with bits %d\n", m.Data, m.Source.NID, m.MatchBits)
	// Output: hello from 10.0.0.2@tcp with bits 7
}

func onNetwork(t *testing.T, test func(*testing.T, *transporttest.Network)) {
	synctest.Test(t, func(t *testing.T) { test(t, transporttest.New(t)) })
}

func openInbox(t *testing.T, n *transport.Node, c transport.InboxConfig) *transport.Inbox {
	in, err := n.OpenInbox(c)
	if err != nil {
		t.Fatal(err)
	}
	return in
}

// Far more comes than the buffers and the backlog hold, and all at offset 5.
func TestInboxKeepsEachMessageWhole(t *testing.T) {
	onNetwork(t, func(t *testing.T, network *transporttest.Network) {
		const clients, each = 3, 12
		server := network.Node("tcp")
		in := openInbox(t, server, transport.InboxConfig{Portal: 10, Backlog: 1})
		payload := func(k uint64) []byte { return bytes.Repeat([]byte{byte(k)}, []int{0, 9, 300_000, wire.MTU}[k%4]) }
		var senders sync.WaitGroup
		for c := range uint64(clients) {
			client := network.Client("tcp")
			senders.Go(func() {
				for k := c * each; k < (c+1)*each; k++ {
					r := transport.Request{Target: server.ID(), Portal: 10, MatchBits: k, Offset: 5, Data: payload(k), Ack: true}
					if _, err := client.Put(t.Context(), r); err != nil {
						t.Error(err)
					}
				}
			})
		}
		time.Sleep(time.Second)
		got := map[uint64]*transport.Event{}
		for range clients * each {
			m, err := in.Receive(t.Context())
			if err != nil {
				t.Fatal(err)
			}
			got[m.MatchBits] = m
		}
		senders.Wait()
		for k := range uint64(clients * each) {
			if m := got[k]; m == nil || !bytes.Equal(m.Data, payload(k)) || m.RemoteOffset != 5 {
				t.Errorf("message %d is missing or wrong", k)
			}
		}
	})
}

func TestInboxEnds(t *testing.T) {
	onNetwork(t, func(t *testing.T, network *transporttest.Network) {
		server, config := network.Node("tcp"), transport.InboxConfig{Portal: 10}
		in := openInbox(t, server, config)
		if _, err := server.OpenInbox(config); !errors.Is(err, transport.ErrInvalid) {
			t.Errorf("a second inbox on the portal: %v", err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := in.Receive(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("with no message: %v", err)
		}
		if _, err := network.Client("tcp").Put(t.Context(), transport.Request{Target: server.ID(), Portal: 10, Ack: true}); err != nil {
			t.Fatal(err)
		}
		in.Close()
		if _, err := in.Receive(t.Context()); err != nil {
			t.Errorf("an acknowledged message was lost: %v", err)
		}
		var receivers sync.WaitGroup
		for _, in := range slices.Repeat([]*transport.Inbox{in, openInbox(t, server, config)}, 2) {
			receivers.Go(func() {
				if _, err := in.Receive(t.Context()); !errors.Is(err, transport.ErrClosed) {
					t.Errorf("after the end: %v", err)
				}
			})
		}
		synctest.Wait()
		server.Close()
		receivers.Wait()
	})
}

func TestDropsAreReported(t *testing.T) {
	onNetwork(t, func(t *testing.T, network *transporttest.Network) {
		var text strings.Builder
		drops := make(chan transport.Drop, 8)
		config := transport.Config{Listen: true, Forward: true, OnDrop: func(d transport.Drop) { drops <- d }}
		network.Start(config, "tcp", "tcp1")
		config.Forward, config.Logger = false, slog.New(slog.NewTextHandler(&text, nil))
		server, client := network.Start(config, "tcp1"), network.Client("tcp")
		openInbox(t, server, transport.InboxConfig{Portal: 11, MaxSize: 4})
		for portal, want := range map[uint32]transport.DropKind{10: transport.DropNoMatch, 11: transport.DropTooLong} {
			if _, err := client.Put(t.Context(), transport.Request{Target: server.ID(), Portal: portal, MatchBits: 77, Data: []byte("hello")}); err != nil {
				t.Fatal(err)
			}
			d := <-drops
			if h := d.Header; d.Kind != want || h.Src != client.ID().NID || h.Portal != portal || h.MatchBits != 77 || h.PayloadLength != 5 {
				t.Errorf("portal %d: %+v", portal, d)
			}
		}
		server.Close()
		if !strings.Contains(text.String(), "no buffer matches") {
			t.Errorf("the log has %q", text.String())
		}
		time.Sleep(time.Second)
		if _, err := client.Put(t.Context(), transport.Request{Target: server.ID(), Portal: 10}); err != nil {
			t.Fatal(err)
		}
		if d := <-drops; d.Kind != transport.DropNotForwarded {
			t.Errorf("with the server gone: %+v", d)
		}
	})
}

func TestTraceTellsWayAndTimes(t *testing.T) {
	onNetwork(t, func(t *testing.T, network *transporttest.Network) {
		router, server, client := network.Router("tcp", "tcp1"), network.Node("tcp1"), network.Client("tcp")
		network.SetDelay(router.ID().NID, time.Millisecond)
		local := client.ID().NID
		for node, want := range map[*transport.Node]transport.Way{
			router: {Local: local, Remote: router.ID().NID},
			server: {Local: local, Remote: server.ID().NID, Router: router.ID().NID},
		} {
			openInbox(t, node, transport.InboxConfig{Portal: 10})
			var trace transport.Trace
			r := transport.Request{Target: node.ID(), Portal: 10, Ack: true, Trace: &trace}
			if _, err := client.Put(t.Context(), r); err != nil || trace.Out != want || trace.Back != want || trace.Answered.Sub(trace.Sent) != 2*time.Millisecond {
				t.Errorf("%+v, want the way %+v: %v", trace, want, err)
			}
			r.Portal, r.Timeout = 11, time.Second
			if _, err := client.Put(t.Context(), r); err == nil || trace.Out != want || trace.Sent.IsZero() || !trace.Answered.IsZero() {
				t.Errorf("with no answer: %+v: %v", trace, err)
			}
		}
	})
}

func TestConnectionsComeAndGo(t *testing.T) {
	onNetwork(t, func(t *testing.T, network *transporttest.Network) {
		changes := make(chan transport.Change, 64)
		server := network.Start(transport.Config{Listen: true, OnChange: func(c transport.Change) { changes <- c }}, "tcp")
		client := network.Client("tcp")
		expect := func(want ...transport.ChangeKind) {
			t.Helper()
			time.Sleep(time.Second)
			var got []transport.ChangeKind
			for len(changes) > 0 {
				if c := <-changes; c.PID == client.ID().PID && c.NID == client.ID().NID && c.Local == server.ID().NID {
					got = append(got, c.Kind)
				}
			}
			if !slices.Equal(got, want) {
				t.Errorf("the server saw %q, want %q", got, want)
			}
		}
		if err := client.Disconnect(server.ID()); !errors.Is(err, transport.ErrNotFound) {
			t.Errorf("disconnecting from a stranger: %v", err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		kept := make(chan error)
		go func() { kept <- client.KeepConnected(ctx, server.ID().NID) }()
		expect(transport.PeerConnected)

		if err := server.Disconnect(client.ID()); err != nil {
			t.Fatal(err)
		}
		expect(transport.PeerDisconnected, transport.PeerConnected)
		openInbox(t, client, transport.InboxConfig{Portal: 10})
		if _, err := server.Put(ctx, transport.Request{Target: client.ID(), Portal: 10, Ack: true}); err != nil {
			t.Errorf("calling back: %v", err)
		}

		if cancel(); !errors.Is(<-kept, context.Canceled) {
			t.Error("KeepConnected did not end with its context")
		}
		if err := client.Disconnect(server.ID()); err != nil {
			t.Fatal(err)
		}
		expect(transport.PeerDisconnected)
	})
}
