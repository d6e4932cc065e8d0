package tcp

import (
	"testing"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/wire"
)

func TestKernelOwns(t *testing.T) {
	peerIsOurs, other := wire.MustParseNID("192.0.2.1@tcp"), wire.MustParseNID("192.0.2.11@tcp")
	for _, c := range []struct {
		kernel       hostnet.KernelLNet
		owned, known bool
	}{
		{hostnet.KernelLNet{Port: 988, Accept: "secure"}, false, false},
		{hostnet.KernelLNet{Port: 988, Accept: "none"}, true, true},
		{hostnet.KernelLNet{Port: 988, Accept: "none", NIDs: []wire.NID{peerIsOurs}, NIDsKnown: true}, true, true},
		{hostnet.KernelLNet{Port: 988, Accept: "none", NIDs: []wire.NID{other}, NIDsKnown: true}, false, true},
		{hostnet.KernelLNet{Port: 6988, Accept: "none"}, false, false},
	} {
		if owned, known := kernelOwns(c.kernel, peerIsOurs, DefaultPort); owned != c.owned || known != c.known {
			t.Errorf("%+v gave owned %v, known %v", c, owned, known)
		}
	}
}
