package rpcwire

import (
	"bytes"
	"encoding/binary"

	"github.com/lnetgo/lnetgo/internal/byteorder"
)

// Body opens every message (ptlrpc_body).
type Body struct {
	// Handle is the server's name for the connection. It is opaque, so its bytes
	// are the same in either byte order.
	Handle  uint64
	Type    uint32
	Version uint32
	Opcode  Opcode
	// Status is a negative Errno or the operation's result in a reply, and the id
	// of the calling process in a request.
	Status        int32
	LastXID       uint64 // every xid up to this one has had its reply
	Tag           uint16 // the slot of a modifying RPC
	ProjectID     uint32
	LastCommitted uint64
	Transno       uint64
	Flags         uint32
	OpFlags       uint32
	ConnectCount  uint32
	Timeout       uint32 // in seconds; an early reply has the new one
	ServiceTime   uint32
	LockLimit     uint32
	LockVolume    uint64
	PreVersions   [4]uint64
	MatchBits     uint64 // of the last bulk piece
	UID, GID      uint32
	JobID         [32]byte
}

// The values of Body.Type.
const (
	TypeRequest = 4711
	TypeError   = 4712
	TypeReply   = 4713
)

// The bits of Body.Flags.
const (
	FlagResent            = 0x2
	FlagReplay            = 0x4
	FlagRequestReplayDone = 0x40
	FlagLockReplayDone    = 0x80
)

// The bits of Body.OpFlags, in a connect request and its reply.
const (
	OpRecovering = 0x1  // the server has restarted, and waits for this client's replay
	OpReconnect  = 0x2  // the server still knew the client
	OpReplayable = 0x4  // the target remembers its clients across a restart
	OpInitial    = 0x20 // the client has not been connected before
)

const (
	bodySize = 184
	// A reply may leave out the job id.
	minBodySize = 152
)

// Job returns the job id as text.
func (b *Body) Job() string { return Text(b.JobID[:]) }

// Text returns the bytes before the first zero.
func Text(b []byte) string {
	b, _, _ = bytes.Cut(b, []byte{0})
	return string(b)
}

var le = binary.LittleEndian

// encode fills p, which is zeroed.
func (b *Body) encode(p *[bodySize]byte, o byteorder.Order) {
	le.PutUint64(p[0:], b.Handle)
	o.Put32(p[8:], b.Type)
	o.Put32(p[12:], b.Version)
	o.Put32(p[16:], uint32(b.Opcode))
	o.Put32(p[20:], uint32(b.Status))
	o.Put64(p[24:], b.LastXID)
	o.Put16(p[32:], b.Tag)
	o.Put32(p[36:], b.ProjectID)
	o.Put64(p[40:], b.LastCommitted)
	o.Put64(p[48:], b.Transno)
	o.Put32(p[56:], b.Flags)
	o.Put32(p[60:], b.OpFlags)
	o.Put32(p[64:], b.ConnectCount)
	o.Put32(p[68:], b.Timeout)
	o.Put32(p[72:], b.ServiceTime)
	o.Put32(p[76:], b.LockLimit)
	o.Put64(p[80:], b.LockVolume)
	for i, version := range b.PreVersions {
		o.Put64(p[88+8*i:], version)
	}
	o.Put64(p[120:], b.MatchBits)
	o.Put32(p[144:], b.UID)
	o.Put32(p[148:], b.GID)
	copy(p[minBodySize:], b.JobID[:])
}

// decode reads at least minBodySize bytes.
func (b *Body) decode(data []byte, o byteorder.Order) {
	p := (*[minBodySize]byte)(data)
	b.Handle = le.Uint64(p[0:])
	b.Type = o.Get32(p[8:])
	b.Version = o.Get32(p[12:])
	b.Opcode = Opcode(o.Get32(p[16:]))
	b.Status = int32(o.Get32(p[20:]))
	b.LastXID = o.Get64(p[24:])
	b.Tag = o.Get16(p[32:])
	b.ProjectID = o.Get32(p[36:])
	b.LastCommitted = o.Get64(p[40:])
	b.Transno = o.Get64(p[48:])
	b.Flags = o.Get32(p[56:])
	b.OpFlags = o.Get32(p[60:])
	b.ConnectCount = o.Get32(p[64:])
	b.Timeout = o.Get32(p[68:])
	b.ServiceTime = o.Get32(p[72:])
	b.LockLimit = o.Get32(p[76:])
	b.LockVolume = o.Get64(p[80:])
	for i := range b.PreVersions {
		b.PreVersions[i] = o.Get64(p[88+8*i:])
	}
	b.MatchBits = o.Get64(p[120:])
	b.UID = o.Get32(p[144:])
	b.GID = o.Get32(p[148:])
	b.JobID = [32]byte{}
	copy(b.JobID[:], data[minBodySize:])
}
