package ptlrpctest

import (
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

func (s *Server) openLog(c *ptlrpc.Call) error {
	if len(c.Request.Buffers) < 2 || rpcwire.Text(c.Request.Buffers[1]) != s.config.FileSystem+"-client" {
		return rpcwire.ENOENT
	}
	c.Reply.Buffers = c.Request.Buffers[:1]
	return nil
}

func (s *Server) listTargets(c *ptlrpc.Call) error {
	var request ptlrpc.ConfigRequest
	if err := c.Request.Unpack(0, &request); err != nil {
		return err
	}
	targets := s.config.Targets
	if rpcwire.Text(request.Name[:]) != s.config.FileSystem+"-cliir" {
		targets = nil
	}
	// An empty list has version 1, and each target adds one.
	progress := ptlrpc.ConfigReply{LastSent: uint64(len(targets)) + 1, Newest: uint64(len(targets)) + 1}
	room := min(uint64(request.Units)<<min(request.UnitBits, 20), wire.MTU)
	var list []byte
	for i, target := range targets {
		if target.Version = uint64(i) + 2; target.Version < request.From {
			continue
		}
		entry := packTarget(&c.Reply, target)
		if uint64(len(list)+len(entry)) > room {
			progress.LastSent = target.Version - 1
			break
		}
		list = append(list, entry...)
	}
	c.Reply.Buffers = [][]byte{c.Reply.Pack(&progress)}
	return c.SendBulk(list)
}

func packTarget(reply *rpcwire.Message, t ptlrpc.Target) []byte {
	const headerSize, nidSize = 24, 20
	entry := reply.Pack(&ptlrpc.TargetHeader{
		Version: t.Version, Instance: t.Instance, Index: t.Index, Length: uint32(headerSize + nidSize*len(t.NIDs)),
		Type: t.Type, LargeNIDs: 1, NIDSize: nidSize, NIDCount: uint8(len(t.NIDs)),
	})
	for _, nid := range t.NIDs {
		b := nid.Bytes()
		entry = append(entry, b[:]...)
	}
	return entry
}
