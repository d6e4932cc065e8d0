// Package rpctest gives tests the RPCs in the captures. It is apart from capturetest,
// which the tests of sockwire import.
package rpctest

import (
	"bytes"
	"errors"
	"testing"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/internal/testbed/capturetest"
	"github.com/lnetgo/lnetgo/wire"
)

// Puts returns the payloads of a TCP capture's PUTs, by portal. The capture holds
// its connections from their start.
func Puts(t testing.TB, name string) map[uint32][][]byte {
	puts := map[uint32][][]byte{}
	for _, stream := range capturetest.Streams(t, name) {
		r := bytes.NewBuffer(stream.Data)
		var err error
		if stream.Dialer {
			_, err = sockwire.ReadRequest(r)
		}
		hello, helloErr := sockwire.ReadHello(r)
		if err := errors.Join(err, helloErr); err != nil {
			t.Fatal(err)
		}
		for r.Len() > 0 {
			var frame sockwire.Frame
			n, err := hello.Format().Decode(r.Bytes(), &frame)
			if err != nil {
				t.Fatal(err)
			}
			h := frame.Header
			if payload := r.Next(n + int(h.PayloadLength))[n:]; frame.Type == sockwire.FrameLNet && h.Type == wire.Put {
				puts[h.Portal] = append(puts[h.Portal], payload)
			}
		}
	}
	return puts
}
