package ptlrpc

import (
	"context"
	"encoding/binary"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// ConfiguredTarget is a target that a mount would connect to, running or not.
type ConfiguredTarget struct {
	Type  uint8
	Index uint32
	// Nodes are its failover nodes, each with its NIDs.
	Nodes [][]wire.NID
	// Inactive reports that "lctl conf_param" has deactivated it.
	Inactive bool
}

// Name returns the target's name without the file system's, such as OST0001.
func (t ConfiguredTarget) Name() string { return Target{Type: t.Type, Index: t.Index}.Name() }

// LogRequest is the buffer of the requests that read a log, and of their replies (llogd_body).
type LogRequest struct {
	ID             [20]byte
	Context, Flags uint32
	// Index is the record wanted. LastIndex and Offset say where the last block ended.
	Index, LastIndex uint32
	Length           uint32
	Offset           uint64
}

const (
	logBlockSize    = 8192
	logBitmapOffset = 88
	logTailSize     = 8
	logHeadSize     = 16
	logIsPlain      = 4

	logHeaderType = 0x10645539
	logConfigType = 0x10620000
)

// ConfiguredTargets reads the file system's client log from an MGS, as a mount does.
// Unlike Targets, it also lists those that have not started since the MGS did.
func (c *Client) ConfiguredTargets(ctx context.Context, fsname string) ([]ConfiguredTarget, error) {
	opened, err := c.openClientLog(ctx, fsname)
	if err != nil {
		return nil, err
	}
	return c.readClientLog(ctx, fsname, opened)
}

// readClientLog reads the log that openClientLog has answered with.
func (c *Client) readClientLog(ctx context.Context, fsname string, opened *Reply) ([]ConfiguredTarget, error) {
	var position LogRequest
	if err := opened.Unpack(0, &position); err != nil {
		return nil, err
	}
	config := clientConfig{nodes: map[string][]wire.NID{}, devices: map[string]int{}}
	if err := c.readLog(ctx, LogRequest{ID: position.ID, Flags: logIsPlain}, config.apply); err != nil {
		return nil, fmt.Errorf("the log %s-client: %w", fsname, err)
	}
	return config.targets, nil
}

// readLog calls visit for each configuration record that has not been cancelled. Records
// are in the byte order of the server that wrote them, whatever that of the reply.
func (c *Client) readLog(ctx context.Context, position LogRequest, visit func([]byte, binary.ByteOrder) error) error {
	const replySize = logBlockSize + 1024
	reply, err := c.Call(ctx, Request{Opcode: rpcwire.LogReadHeader, Buffers: [][]byte{c.Pack(&position)}, ReplySize: replySize})
	if err != nil {
		return err
	} else if len(reply.Buffers) == 0 || len(reply.Buffers[0]) < logBlockSize || recordOrder(reply.Buffers[0]).Uint32(reply.Buffers[0][8:]) != logHeaderType {
		return fmt.Errorf("%w: its header", rpcwire.ErrMalformed)
	}
	bitmap := slices.Clone(reply.Buffers[0][logBitmapOffset : logBlockSize-logTailSize])
	end := uint32(8 * len(bitmap))
	nextLive := func(index uint32) uint32 {
		for index++; index < end && bitmap[index/8]&(1<<(index%8)) == 0; index++ {
		}
		return index
	}

	position.Length, position.Offset = logBlockSize, logBlockSize
	for wanted := nextLive(0); wanted < end; {
		position.Index = wanted
		if reply, err = c.Call(ctx, Request{Opcode: rpcwire.LogNextBlock, Buffers: [][]byte{c.Pack(&position)}, ReplySize: replySize}); err != nil {
			return err
		}
		var reached LogRequest
		if reply.Unpack(0, &reached) != nil || len(reply.Buffers) < 2 {
			return fmt.Errorf("%w: the block of record %d", rpcwire.ErrMalformed, wanted)
		}
		for block := reply.Buffers[1]; len(block) >= logHeadSize+logTailSize; {
			order := recordOrder(block)
			length, index, kind := order.Uint32(block), order.Uint32(block[4:]), order.Uint32(block[8:])
			if length < logHeadSize+logTailSize || uint64(length) > uint64(len(block)) {
				break // The last block is filled up with zeros.
			}
			if index == wanted && wanted < end {
				if kind == logConfigType {
					err = visit(block[logHeadSize:length-logTailSize], order)
				}
				if err != nil {
					return fmt.Errorf("record %d: %w", index, err)
				}
				wanted = nextLive(index)
			}
			block = block[length:]
		}
		if wanted == position.Index {
			return fmt.Errorf("%w: record %d is missing", rpcwire.ErrMalformed, wanted)
		}
		position.LastIndex, position.Offset = reached.LastIndex, reached.Offset
	}
	return nil
}

// recordOrder goes by the record's type, since all types share their highest byte.
func recordOrder(record []byte) binary.ByteOrder {
	if record[11] != logConfigType>>24 {
		return binary.BigEndian
	}
	return binary.LittleEndian
}

// The commands of a configuration record that say where targets are.
const (
	commandSetup      = 0xcf003
	commandAddNID     = 0xcf005
	commandAddNode    = 0xcf00b
	commandMarker     = 0xcf010
	mostConfigBuffers = 8
)

// The flags of a marker. Markers enclose each group of records.
const (
	markerStart   = 0x01
	markerSkip    = 0x04
	markerExclude = 0x10
)

// clientConfig is what the records of a client log have said so far.
type clientConfig struct {
	targets []ConfiguredTarget
	nodes   map[string][]wire.NID // by the node's UUID
	devices map[string]int        // the index in targets, by the name of the MDC or OSC
	marker  uint32                // the flags of the latest marker
}

var deviceName = regexp.MustCompile(`-(MDT|OST)([[:xdigit:]]{4})-(mdc|osc)`)

func (c *clientConfig) apply(record []byte, order binary.ByteOrder) error {
	buffers, ok := configBuffers(record, order)
	if !ok {
		return rpcwire.ErrMalformed
	}
	text := func(i int) string { return rpcwire.Text(buffers[i]) }
	switch command := order.Uint32(record[4:]); {
	case command == commandMarker && len(buffers[1]) >= 8:
		c.marker = order.Uint32(buffers[1][4:])
	case c.marker&(markerStart|markerSkip) != markerStart: // A mount passes over these too.
	case command == commandAddNID:
		nid := wire.NIDFromUint64(order.Uint64(record[16:]))
		if order.Uint64(record[16:]) == 0 { // A large NID is written as text.
			nid, _ = wire.ParseNID(text(2))
		}
		if known := c.nodes[text(1)]; nid.IsValid() && len(known) < wire.MaxInterfaces && !slices.Contains(known, nid) {
			c.nodes[text(1)] = append(known, nid)
		}
	case command == commandSetup:
		if name := deviceName.FindStringSubmatch(text(0)); name != nil {
			index, _ := strconv.ParseUint(name[2], 16, 32)
			c.devices[text(0)] = len(c.targets)
			c.targets = append(c.targets, ConfiguredTarget{
				Type: map[string]uint8{"MDT": TypeMDT, "OST": TypeOST}[name[1]], Index: uint32(index),
				Nodes: [][]wire.NID{slices.Clip(c.nodes[text(2)])}, Inactive: c.marker&markerExclude != 0,
			})
		}
	case command == commandAddNode:
		// A target formatted with --servicenode names its first node again.
		i, known := c.devices[text(0)]
		if node := c.nodes[text(1)]; known && !slices.ContainsFunc(c.targets[i].Nodes, func(n []wire.NID) bool { return slices.Equal(n, node) }) {
			c.targets[i].Nodes = append(c.targets[i].Nodes, slices.Clip(node))
		}
	}
	return nil
}

// configBuffers splits a record (lustre_cfg). The buffers that it lacks are nil.
func configBuffers(record []byte, order binary.ByteOrder) (buffers [mostConfigBuffers][]byte, ok bool) {
	const fixedSize = 32
	if len(record) < fixedSize || order.Uint32(record[28:]) > mostConfigBuffers {
		return buffers, false
	}
	count := int(order.Uint32(record[28:]))
	start := uint64(fixedSize+4*count+7) &^ 7
	for i := range count {
		if start > uint64(len(record)) {
			return buffers, false
		}
		end := start + uint64(order.Uint32(record[fixedSize+4*i:]))
		if end > uint64(len(record)) {
			return buffers, false
		}
		buffers[i], start = record[start:end], (end+7)&^7
	}
	return buffers, true
}
