package ptlrpctest

import (
	"encoding/binary"
	"fmt"

	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

const logBlockSize = 8192

// A clientLog is the log that a mount reads, with the records that say where targets are.
type clientLog struct {
	blocks  [][]byte
	blockOf []int // by the record's index, less one
}

var le = binary.LittleEndian

func newClientLog(c *Config) *clientLog {
	l := &clientLog{blocks: [][]byte{nil}}
	for _, t := range c.Targets {
		l.addTarget(c.FileSystem, ptlrpc.ConfiguredTarget{Type: t.Type, Index: t.Index, Nodes: [][]wire.NID{t.NIDs}})
	}
	for _, t := range c.Unregistered {
		l.addTarget(c.FileSystem, t)
	}
	return l
}

func (l *clientLog) addTarget(fsname string, t ptlrpc.ConfiguredTarget) {
	const setup, addNID, addNode, marker = 0xcf003, 0xcf005, 0xcf00b, 0xcf010
	const start, end, exclude = 0x01, 0x02, 0x10
	mark := func(flags uint32) {
		if t.Inactive {
			flags |= exclude
		}
		l.add(marker, "", string(le.AppendUint32(make([]byte, 4), flags)))
	}
	name := fsname + "-" + t.Name()
	device := name + map[uint8]string{ptlrpc.TypeMDT: "-mdc", ptlrpc.TypeOST: "-osc"}[t.Type]
	mark(start)
	for i, nids := range t.Nodes {
		node := fmt.Sprint(name, "-node", i)
		for _, nid := range nids {
			l.add(addNID, "", node, nid.String())
		}
		if i == 0 {
			l.add(setup, device, name+"_UUID", node)
		} else {
			l.add(addNode, device, node)
		}
	}
	mark(end)
}

// add appends a configuration record (lustre_cfg).
func (l *clientLog) add(command uint32, buffers ...string) {
	const configType, version, headSize, tailSize = 0x10620000, 0x1cf60001, 16, 8
	pad := func(b []byte) []byte { return append(b, make([]byte, -len(b)&7)...) }
	body, _ := binary.Append(nil, le, [8]uint32{0: version, 1: command, 7: uint32(len(buffers))})
	for _, text := range buffers {
		body = le.AppendUint32(body, uint32(len(text)+1))
	}
	for _, text := range buffers {
		body = append(append(pad(body), text...), 0)
	}
	body = pad(body)
	length, index := uint32(headSize+len(body)+tailSize), uint32(len(l.blockOf)+1)
	if len(l.blocks[len(l.blocks)-1])+int(length) > logBlockSize {
		l.blocks = append(l.blocks, nil)
	}
	last := len(l.blocks) - 1
	b, _ := binary.Append(l.blocks[last], le, [4]uint32{length, index, configType})
	l.blocks[last], _ = binary.Append(append(b, body...), le, [2]uint32{length, index})
	l.blockOf = append(l.blockOf, last)
}

func (s *Server) readLogHeader(c *ptlrpc.Call) error {
	const headerType, bitmapOffset, tailSize = 0x10645539, 88, 8
	header := make([]byte, logBlockSize)
	le.PutUint32(header, logBlockSize)
	le.PutUint32(header[8:], headerType)
	bitmap := header[bitmapOffset : logBlockSize-tailSize]
	for index := range min(len(s.log.blockOf)+1, 8*len(bitmap)) {
		bitmap[index/8] |= 1 << (index % 8)
	}
	c.Reply.Buffers = [][]byte{header}
	return nil
}

func (s *Server) readLogBlock(c *ptlrpc.Call) error {
	var position ptlrpc.LogRequest
	if err := c.Request.Unpack(0, &position); err != nil {
		return err
	} else if position.Index == 0 || int(position.Index) > len(s.log.blockOf) {
		return rpcwire.ENOENT
	}
	block := make([]byte, logBlockSize)
	copy(block, s.log.blocks[s.log.blockOf[position.Index-1]])
	c.Reply.Buffers = [][]byte{c.Reply.Pack(&position), block}
	return nil
}
