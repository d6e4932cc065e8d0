package outside_test

import (
	"context"
	"flag"
	"testing"

	"example.com/outside"
	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

var nids = []wire.NID{wire.MustParseNID("1@gni"), wire.MustParseNID("2@gni"), wire.MustParseNID("3@gni")}

func TestConformance(t *testing.T) {
	lndtest.Run(t, lndtest.Backend{
		NewDriver: func(*testing.T) lnd.Driver { return new(outside.Driver) },
		NIDs:      nids,
		Allocates: true,
	})
}

func TestUnderNodes(t *testing.T) {
	driver := new(outside.Driver)
	var node *transport.Node
	for _, nid := range nids[:2] {
		var err error
		if node, err = transport.New(t.Context(), transport.Config{Listen: true, Interfaces: []transport.Interface{{NID: nid, Driver: driver}}}); err != nil {
			t.Fatal(err)
		}
		defer node.Close()
	}
	if answer, err := node.Discover(t.Context(), nids[0]); err != nil || answer.NIs[0].NID != nids[0] {
		t.Errorf("got %v, %v", answer, err)
	}
}

var flaw = flag.String("flaw", "", "how TestFlawed breaks the contract")

// TestFlawed is meant to fail.
func TestFlawed(t *testing.T) {
	if *flaw != "" {
		lndtest.Run(t, lndtest.Backend{NIDs: nids, NewDriver: func(*testing.T) lnd.Driver { return flawedDriver{new(outside.Driver)} }})
	}
}

type (
	flawedDriver  struct{ lnd.Driver }
	flawedHandler struct{ lnd.Handler }
	flawedRx      struct{ lnd.Rx }
	flawedNI      struct {
		lnd.NI
		handler lnd.Handler
	}
)

func (d flawedDriver) Open(ctx context.Context, c lnd.Config, h lnd.Handler) (lnd.NI, error) {
	ni, err := d.Driver.Open(ctx, c, flawedHandler{h})
	return flawedNI{ni, h}, err
}

func (n flawedNI) Send(tx *lnd.Tx) {
	switch *flaw {
	case "inside":
		n.handler.LinkChanged(true)
	case "change":
		tx.Header.DstPID++
	}
	n.NI.Send(tx)
}

func (h flawedHandler) Sent(tx *lnd.Tx, r lnd.Result) {
	if h.Handler.Sent(tx, r); *flaw == "twice" {
		h.Handler.Sent(tx, r)
	}
}

func (h flawedHandler) Arrived(rx lnd.Rx) { h.Handler.Arrived(flawedRx{rx}) }

func (rx flawedRx) Accept(id uint64, dst lnd.Buffer) {
	if *flaw == "short" {
		dst = dst.Slice(0, dst.Len()/2)
	}
	rx.Rx.Accept(id, dst)
}
