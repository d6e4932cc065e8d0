package lndtest_test

import (
	"testing"

	"github.com/lnetgo/lnetgo/lnd"
	"github.com/lnetgo/lnetgo/lnd/lndtest"
	"github.com/lnetgo/lnetgo/wire"
)

func TestConformance(t *testing.T) {
	for _, net := range []string{"tcp", "o2ib"} {
		t.Run(net, func(t *testing.T) {
			nids, err := wire.MustParseNIDList("10.0.0.[1-4]@" + net).Expand(4)
			if err != nil {
				t.Fatal(err)
			}
			var network *lndtest.Network
			lndtest.Run(t, lndtest.Backend{
				SurvivesGoexit: true, ReportsOpened: true,
				NewDriver: func(*testing.T) lnd.Driver {
					network = lndtest.NewNetwork()
					return network
				},
				NIDs:       nids,
				SharesNIDs: true,
				SetLink:    func(_ *testing.T, nid wire.NID, up bool) { network.SetLink(nid, up) },
				SetCut: func(_ *testing.T, nid wire.NID, cut bool) {
					if cut {
						network.Cut(nid)
					} else {
						network.Heal(nid)
					}
				},
			})
		})
	}
}
