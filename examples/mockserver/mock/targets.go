package mock

import (
	"github.com/lnetgo/lnetgo/examples/ptlrpc"
	"github.com/lnetgo/lnetgo/wire"
)

// The OST keeps its objects in memory, so it bounds them.
const (
	maxBulk       = 16 * wire.MTU
	maxObjectSize = 64 << 20
	maxObjects    = 16
)

func (c *rpc) openLog() error {
	if len(c.Buffers) < 2 || text(c.Buffers[1]) != c.config.FileSystem+"-client" {
		return ptlrpc.ErrNoEntry
	}
	c.reply.Buffers = c.Buffers[:1]
	return nil
}

func (c *rpc) listTargets() error {
	var request ptlrpc.ConfigRequest
	if err := c.Unpack(0, &request); err != nil {
		return err
	}
	targets := c.config.Targets
	if text(request.Name[:]) != c.config.FileSystem+"-cliir" {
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
		entry := packTarget(target)
		if uint64(len(list)+len(entry)) > room {
			progress.LastSent = target.Version - 1
			break
		}
		list = append(list, entry...)
	}
	c.reply.Buffers = [][]byte{ptlrpc.Pack(&progress)}
	return c.bulk(c.node.StartPut, list, 0)
}

func packTarget(t ptlrpc.Target) []byte {
	const headerSize, nidSize = 24, 20
	entry := ptlrpc.Pack(&ptlrpc.TargetHeader{
		Version: t.Version, Instance: t.Instance, Index: t.Index, Length: uint32(headerSize + nidSize*len(t.NIDs)),
		Type: t.Type, LargeNIDs: 1, NIDSize: nidSize, NIDCount: uint8(len(t.NIDs)),
	})
	for _, nid := range t.NIDs {
		b := nid.Bytes()
		entry = append(entry, b[:]...)
	}
	return entry
}

func (c *rpc) transfer() error {
	var transfer ptlrpc.Transfer
	var extent ptlrpc.Extent
	if c.Unpack(1, &transfer) != nil || c.Unpack(2, &extent) != nil || transfer.Extents != 1 {
		return ptlrpc.ErrProtocol
	}
	if extent.Length > maxBulk || extent.Offset > maxObjectSize-uint64(extent.Length) {
		return ptlrpc.ErrInvalid
	}
	data, offset, mask := make([]byte, extent.Length), int(extent.Offset), uint64(transfer.PieceMask)
	if c.Body.Opcode == ptlrpc.OSTRead {
		n, err := c.read(transfer.FID, offset, data)
		if err != nil {
			return err
		}
		c.reply.Body.Status, c.reply.Buffers = int32(n), c.Buffers[:1]
		return c.bulk(c.node.StartPut, data[:n], mask)
	}
	if err := c.bulk(c.node.StartGet, data, mask); err != nil {
		return err
	}
	c.reply.Buffers = [][]byte{c.Buffers[0], ptlrpc.Pack(int32(0))}
	return c.write(transfer.FID, offset, data)
}

func (s *Server) read(id ptlrpc.FID, offset int, data []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	object, ok := s.objects[id]
	if !ok {
		return 0, ptlrpc.ErrNoEntry
	}
	return copy(data, object[min(offset, len(object)):]), nil
}

func (s *Server) write(id ptlrpc.FID, offset int, data []byte) error {
	const noSpace = ptlrpc.Errno(28)
	s.mu.Lock()
	defer s.mu.Unlock()
	object, ok := s.objects[id]
	if !ok && len(s.objects) >= maxObjects {
		return noSpace
	}
	object = append(object, make([]byte, max(offset+len(data)-len(object), 0))...)
	copy(object[offset:], data)
	s.objects[id] = object
	return nil
}
