package tcp_test

import (
	"fmt"
	"math/rand/v2"
	"net"
	"testing"

	"github.com/lnetgo/lnetgo/wire"
)

// loopbackNID returns a NID that no other test is likely to have.
func loopbackNID() wire.NID {
	return wire.MustParseNID(fmt.Sprintf("127.%d.%d.%d@tcp", 1+rand.N(250), rand.N(256), 1+rand.N(250)))
}

// freePort returns a port with no listener, below those that dialers are given.
func freePort(t testing.TB) int {
	for range 100 {
		port := 10000 + rand.N(20000)
		if l, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port)); err == nil {
			l.Close()
			return port
		}
	}
	t.Fatal("no free port")
	return 0
}
