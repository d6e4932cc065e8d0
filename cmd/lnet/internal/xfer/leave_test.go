package xfer

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// A kernel router logs an error for each message to a sender that has exited.
func TestNothingFollowsTheSender(t *testing.T) {
	// wantSilence runs the rest of a transfer whose sender has returned.
	wantSilence := func(r *rig, rest func()) {
		arrived := func() uint64 {
			synctest.Wait()
			stats := r.from.Stats()
			return stats.Received.Messages() + stats.Dropped.Messages()
		}
		before := arrived()
		rest()
		time.Sleep(time.Minute)
		if late := arrived() - before; late > 0 {
			r.Errorf("%d messages came after the sender had returned", late)
		}
	}
	scenario(t, "a slow path", func(r *rig) {
		r.from = r.net.Client("tcp")
		r.net.SetDelay(r.from.NIDs()[0], partingTime)
		r.listen()
		if _, err := Send(r.Context(), r.from, r.to.ID(), Source{Reader: strings.NewReader("data")}, Options{}); err != nil {
			r.Fatal(err)
		}
		wantSilence(r, r.wg.Wait)
	})
	scenario(t, "a receiver that lags behind its mail", func(r *rig) {
		receiver, err := Listen(r.to, Options{})
		if err != nil {
			r.Fatal(err)
		}
		defer receiver.Close()
		ctx, cancel := context.WithTimeout(r.Context(), 5*tick/2)
		defer cancel()
		_, err = Send(ctx, r.from, r.to.ID(), Source{Reader: strings.NewReader("data")}, Options{})
		wantError(r.T, err, "interrupted")
		wantSilence(r, func() {
			_, err = receiver.Receive(r.Context(), &r.sink)
			wantError(r.T, err, "the sender gave up: interrupted")
		})
	})
}
