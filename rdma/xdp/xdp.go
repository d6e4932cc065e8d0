// Package xdp makes rdma.XDP available, which is RoCE v2 in software on AF_XDP.
// It is a package of its own so that other programs do not link the BPF library:
//
//	import _ "github.com/lnetgo/lnetgo/rdma/xdp"
//
//	driver := &rdma.Driver{Verbs: rdma.XDP}
package xdp

import (
	"github.com/lnetgo/lnetgo/rdma/internal/roce/afxdp"
	"github.com/lnetgo/lnetgo/rdma/internal/roce/packet"
)

func init() { packet.XDP = afxdp.Open }
