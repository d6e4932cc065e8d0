package ptlrpctest

import (
	"slices"

	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// The OST keeps its objects in memory, so it bounds them.
const (
	maxBulk       = 16 * wire.MTU
	maxObjectSize = 64 << 20
	maxObjects    = 16
)

// An object is sent from where it lies. A write replaces one that is being read.
type object struct {
	data    []byte
	readers int
}

func objectOf(request *rpcwire.Message) (ptlrpc.FID, error) {
	var o ptlrpc.Object
	err := request.Unpack(0, &o)
	return o.FID, err
}

// extentOf reads a request for one extent of one object.
func extentOf(request *rpcwire.Message) (id ptlrpc.FID, offset, length int, err error) {
	var transfer ptlrpc.Transfer
	var extent ptlrpc.Extent
	id, err = objectOf(request)
	if err != nil || request.Unpack(1, &transfer) != nil || request.Unpack(2, &extent) != nil || transfer.Extents != 1 {
		return id, 0, 0, rpcwire.EPROTO
	}
	if extent.Length > maxBulk || extent.Offset > maxObjectSize-uint64(extent.Length) {
		return id, 0, 0, rpcwire.EINVAL
	}
	return id, int(extent.Offset), int(extent.Length), nil
}

func (s *Server) stat(c *ptlrpc.Call) error {
	id, err := objectOf(&c.Request)
	if err != nil {
		return err
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	o := s.objects[id]
	if o == nil {
		return rpcwire.ENOENT
	}
	c.Reply.Buffers = [][]byte{c.Reply.Pack(&ptlrpc.Object{Valid: ptlrpc.ValidID | ptlrpc.ValidSize, FID: id, Size: uint64(len(o.data))})}
	return nil
}

func (s *Server) read(c *ptlrpc.Call) error {
	id, offset, length, err := extentOf(&c.Request)
	if err != nil {
		return err
	}
	s.mu.Lock()
	o := s.objects[id]
	if o == nil {
		s.mu.Unlock()
		return rpcwire.ENOENT
	}
	o.readers++
	data := o.data[min(offset, len(o.data)):min(offset+length, len(o.data))]
	s.mu.Unlock()
	err = c.SendBulk(data)
	s.mu.Lock()
	o.readers--
	s.mu.Unlock()
	if err != nil {
		return ptlrpc.ErrNoReply // as in Lustre, the client is left to resend
	}
	c.Reply.Body.Status, c.Reply.Buffers = int32(len(data)), [][]byte{c.Reply.Pack(&ptlrpc.Object{FID: id})}
	return nil
}

func (s *Server) write(c *ptlrpc.Call) error {
	id, offset, length, err := extentOf(&c.Request)
	if err != nil {
		return err
	}
	data := make([]byte, length)
	if c.ReceiveBulk(data) != nil {
		return ptlrpc.ErrNoReply
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	o := s.objects[id]
	switch {
	case o == nil && len(s.objects) >= maxObjects:
		return rpcwire.ENOSPC
	case o == nil:
		o = new(object)
	case o.readers > 0:
		o = &object{data: slices.Clone(o.data)}
	}
	o.data = append(o.data, make([]byte, max(offset+length-len(o.data), 0))...)
	copy(o.data[offset:], data)
	s.objects[id] = o
	c.Reply.Buffers = [][]byte{c.Reply.Pack(&ptlrpc.Object{FID: id}), c.Reply.Pack(int32(0))}
	return nil
}
