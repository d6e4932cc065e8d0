package tcp

import (
	"testing"
	"testing/fstest"

	"github.com/lnetgo/lnetgo/wire"
)

func TestKernelOwns(t *testing.T) {
	for _, c := range []struct {
		port, accept, list string
		owned, known       bool
	}{
		{"988", "secure", "", false, false},
		{"988", "none", "", true, true},
		{"988", "none", "0@lo up\n192.0.2.1@tcp up\n", true, true},
		{"988", "none", "0@lo up\n192.0.2.11@tcp up\n", false, true},
		{"6988", "none", "", false, false},
	} {
		sys := fstest.MapFS{
			"module/lnet/parameters/accept_port": {Data: []byte(c.port + "\n")},
			"module/lnet/parameters/accept":      {Data: []byte(c.accept + "\n")},
		}
		if c.list != "" {
			sys["kernel/debug/lnet/nis"] = &fstest.MapFile{Data: []byte(c.list)}
		}
		if owned, known := kernelOwns(sys, wire.MustParseNID("192.0.2.1@tcp"), DefaultPort); owned != c.owned || known != c.known {
			t.Errorf("%+v gave owned %v, known %v", c, owned, known)
		}
	}
}
