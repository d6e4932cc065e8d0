package ptlrpc_test

import (
	"fmt"
	"reflect"
	"slices"
	"testing"

	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

func TestConfiguredTargets(t *testing.T) {
	var all []ptlrpc.ConfiguredTarget
	for i := range uint32(100) { // They fill several blocks.
		first, second := wire.MustParseNID(fmt.Sprint("192.0.2.", i, "@o2ib")), wire.MustParseNID(fmt.Sprint("2001:db8::", i+1, "@tcp"))
		all = append(all, ptlrpc.ConfiguredTarget{Type: ptlrpc.TypeOST, Index: i, Nodes: [][]wire.NID{{first, second}, {second}}, Inactive: i == 7})
	}
	const firstRecord = 16 + 32 + 8 + 8 // Its head, its fixed part, two lengths and an empty buffer precede its marker.
	for name, c := range map[string]struct {
		opcode rpcwire.Opcode
		edit   func(buffers [][]byte)
		want   []ptlrpc.ConfiguredTarget
	}{
		"whole":            {want: all},
		"cancelled":        {rpcwire.LogReadHeader, func(b [][]byte) { b[0][88] = 1 }, all[1:]},
		"skipped":          {rpcwire.LogNextBlock, func(b [][]byte) { b[1][firstRecord+4] |= map[byte]byte{1: 4}[b[1][4]] }, all[1:]},
		"no header":        {rpcwire.LogReadHeader, func(b [][]byte) { b[0] = b[0][:100] }, nil},
		"empty block":      {rpcwire.LogNextBlock, func(b [][]byte) { clear(b[1]) }, nil},
		"overlong record":  {rpcwire.LogNextBlock, func(b [][]byte) { b[1][3] = 0xff }, nil},
		"overlong buffer":  {rpcwire.LogNextBlock, func(b [][]byte) { b[1][16+32+3] = 0xff }, nil},
		"too many buffers": {rpcwire.LogNextBlock, func(b [][]byte) { b[1][16+28] = 9 }, nil},
	} {
		config := ptlrpctest.Config{Targets: []ptlrpc.Target{}, Unregistered: all, Wrap: func(next ptlrpc.Handler) ptlrpc.Handler {
			return ptlrpc.HandlerFunc(func(call *ptlrpc.Call) error {
				err := next.ServeRPC(call)
				if c.edit != nil && call.Request.Body.Opcode == c.opcode {
					c.edit(call.Reply.Buffers)
				}
				return err
			})
		}}
		t.Run(name, func(t *testing.T) {
			atSite(t, config, func(t *testing.T, s *site) {
				source := ptlrpc.MountSource{Nodes: [][]wire.NID{slices.Clone(s.node.NIDs())}, FileSystem: "mock"}
				r := ptlrpc.QueryMGS(t.Context(), s.Client("tcp"), source)[0]
				expect(t, "QueryMGS", r.Err, map[bool]error{true: rpcwire.ErrMalformed}[c.want == nil])
				if !reflect.DeepEqual(r.Configured, c.want) {
					t.Errorf("got %d targets: %.200s", len(r.Configured), fmt.Sprint(r.Configured))
				}
			})
		})
	}
}
