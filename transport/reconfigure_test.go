package transport_test

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

func TestReconfigure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		network := transporttest.NewNetwork()
		defer network.Close()
		a, b := network.Start(transport.Config{Listen: true}, "10.0.0.1@tcp"), network.Start(transport.Config{Listen: true}, "10.0.0.2@tcp")
		c := a.Config()
		c.TransactionTimeout, c.DisableDiscovery, c.RetryCount = 7*time.Second, true, 256
		if err := a.Reconfigure(c); !errors.Is(err, transport.ErrInvalid) || a.Config().DisableDiscovery {
			t.Errorf("a bad count gives %v, and leaves %+v", err, a.Config())
		}
		c.RetryCount = transport.Off
		if err := a.Reconfigure(c); err != nil {
			t.Fatal(err)
		}
		if answer, err := b.Ping(t.Context(), a.ID().NID); err != nil || answer.Features&wire.FeatureDiscovery != 0 {
			t.Errorf("it announces %v, %v", answer.Features, err)
		}
		start := time.Now()
		_, err := a.Get(t.Context(), transport.Request{Target: b.ID(), Portal: 40, Data: make([]byte, 8)}) // nothing matches
		if took := time.Since(start); !errors.Is(err, transport.ErrTimeout) || took.Round(time.Second) != 7*time.Second {
			t.Errorf("an unanswered GET gives %v after %v", err, took)
		}
	})
}
