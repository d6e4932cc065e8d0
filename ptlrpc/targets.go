package ptlrpc

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"regexp"

	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/wire"
)

// ErrNoFileSystem means that the MGS has no file system of that name.
var ErrNoFileSystem = errors.New("no such file system")

// The values of Target.Type.
const (
	TypeMDT = 1
	TypeOST = 2
)

// Target is a metadata or object target that has registered with the MGS.
type Target struct {
	Type            uint8
	Index, Instance uint32
	// Version is that of the list when the target last changed.
	Version uint64
	NIDs    []wire.NID
}

// Name returns the target's name without the file system's, such as OST0001.
func (t Target) Name() string {
	if t.Type == TypeMDT {
		return fmt.Sprintf("MDT%04x", t.Index)
	}
	return fmt.Sprintf("OST%04x", t.Index)
}

// ConfigTargets is the ConfigRequest.Type that asks for the list of targets.
const ConfigTargets = 2

// ConfigRequest is the buffer of MGS_CONFIG_READ (mgs_config_body).
type ConfigRequest struct {
	Name     [64]byte
	From     uint64 // the first version wanted
	Type     uint16
	NIDSize  uint8
	UnitBits uint8
	Units    uint32
}

// ConfigReply is the buffer of its reply (mgs_config_res).
type ConfigReply struct{ LastSent, Newest uint64 }

// TargetHeader opens each entry of the list (mgs_nidtbl_entry).
type TargetHeader struct {
	Version                 uint64
	Instance, Index, Length uint32
	Type, LargeNIDs         uint8
	NIDSize, NIDCount       uint8
}

const (
	targetHeaderSize = 24
	smallNIDSize     = 8
	largeNIDSize     = 20
	longestName      = 8
	mgsTarget        = "MGS"
	// mostTargets is what indices of 16 bits allow, for MDTs and OSTs together.
	mostTargets = 2 << 16
)

var fileSystemName = regexp.MustCompile(`^[A-Za-z0-9_-]{1,8}$`)

// CheckFileSystemName refuses a name that Lustre does not allow. That matters: an
// MGS copies the name into a small buffer without looking at its length.
func CheckFileSystemName(name string) error {
	if !fileSystemName.MatchString(name) {
		return invalid("%q is not a file system name: use 1 to %d letters, digits, - or _", name, longestName)
	}
	return nil
}

// Targets asks an MGS for the targets of a file system. The list comes by bulk.
func (c *Client) Targets(ctx context.Context, fsname string) ([]Target, error) {
	if _, err := c.openClientLog(ctx, fsname); err != nil {
		return nil, err
	}
	return c.readTargets(ctx, fsname)
}

// readTargets must follow a successful openClientLog.
func (c *Client) readTargets(ctx context.Context, fsname string) ([]Target, error) {
	const unitBits, units = 12, 16
	request := ConfigRequest{From: 1, Type: ConfigTargets, NIDSize: largeNIDSize, UnitBits: unitBits, Units: units}
	copy(request.Name[:], fsname+"-cliir")
	bulk := make([]byte, units<<unitBits)
	var targets []Target
	for {
		reply, err := c.Call(ctx, Request{Opcode: rpcwire.MGSConfigRead, Buffers: [][]byte{c.Pack(&request)}, Bulk: bulk})
		if err != nil {
			return nil, err
		}
		var progress ConfigReply
		more, err := ParseTargets(bulk[:reply.BulkLength], reply.Order())
		if err := errors.Join(err, reply.Unpack(0, &progress)); err != nil {
			return nil, err
		}
		targets = append(targets, more...)
		// A list that is not whole ends with the version that its reply names. A whole
		// one may not, since a target that leaves raises the version too.
		switch {
		case progress.LastSent >= progress.Newest:
			return latest(targets), nil
		case len(more) == 0 || more[len(more)-1].Version != progress.LastSent || progress.LastSent < request.From || len(targets) > 2*mostTargets:
			return nil, fmt.Errorf("%w: the target list does not reach version %d, as its reply says", ErrBulk, progress.LastSent)
		}
		request.From = progress.LastSent + 1
	}
}

// latest keeps the last entry of each target, which registers again if it restarts
// while the list is read.
func latest(targets []Target) []Target {
	seen := map[string]int{}
	var kept []Target
	for _, t := range targets {
		if i, ok := seen[t.Name()]; ok {
			kept[i] = t
		} else {
			seen[t.Name()], kept = len(kept), append(kept, t)
		}
	}
	return kept
}

// openClientLog looks for the file system's client log, as a mount does. It
// comes first because an MGS that is asked for the targets of an unknown name
// creates a record and an empty log for it.
func (c *Client) openClientLog(ctx context.Context, fsname string) (*Reply, error) {
	if err := CheckFileSystemName(fsname); err != nil {
		return nil, err
	}
	const logBodySize, metadataBodySize = 48, 216 // all zero: by name, among the configuration logs
	reply, err := c.Call(ctx, Request{Opcode: rpcwire.LogOpen, Buffers: [][]byte{
		make([]byte, logBodySize), []byte(fsname + "-client\x00"), make([]byte, metadataBodySize),
	}})
	if errors.Is(err, rpcwire.ENOENT) {
		return nil, fmt.Errorf("%q at %v: %w", fsname, c.NID(), ErrNoFileSystem)
	}
	return reply, err
}

// ParseTargets reads the bulk data of MGS_CONFIG_READ, in the byte order of its reply.
func ParseTargets(b []byte, order binary.ByteOrder) ([]Target, error) {
	var targets []Target
	for len(b) > 0 {
		var h TargetHeader
		_, err := binary.Decode(b, order, &h)
		size := smallNIDSize
		if h.LargeNIDs != 0 {
			size = largeNIDSize
		}
		if err != nil || int(h.NIDSize) != size || uint64(h.Length) > uint64(len(b)) || int(h.Length) < targetHeaderSize+size*int(h.NIDCount) {
			return nil, fmt.Errorf("%w: entry %d of the target list", rpcwire.ErrMalformed, len(targets))
		}
		t := Target{Type: h.Type, Index: h.Index, Instance: h.Instance, Version: h.Version}
		for i := range int(h.NIDCount) {
			if nid := b[targetHeaderSize+i*size:]; size == largeNIDSize {
				t.NIDs = append(t.NIDs, wire.NIDFromBytes([largeNIDSize]byte(nid)))
			} else {
				t.NIDs = append(t.NIDs, wire.NIDFromUint64(order.Uint64(nid)))
			}
		}
		targets, b = append(targets, t), b[h.Length:]
	}
	return targets, nil
}
