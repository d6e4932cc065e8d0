package rpcwire

import (
	"bytes"
	"encoding/binary"
	"math/bits"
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

// swapped says whether integers are big-endian. Unlike the methods of a
// binary.ByteOrder, its own are inlined.
type swapped bool

func (s swapped) swap16(v uint16) uint16 {
	if s {
		return bits.ReverseBytes16(v)
	}
	return v
}

func (s swapped) swap32(v uint32) uint32 {
	if s {
		return bits.ReverseBytes32(v)
	}
	return v
}

func (s swapped) swap64(v uint64) uint64 {
	if s {
		return bits.ReverseBytes64(v)
	}
	return v
}

func (s swapped) get32(b []byte) uint32    { return s.swap32(le.Uint32(b)) }
func (s swapped) get64(b []byte) uint64    { return s.swap64(le.Uint64(b)) }
func (s swapped) put32(b []byte, v uint32) { le.PutUint32(b, s.swap32(v)) }
func (s swapped) put64(b []byte, v uint64) { le.PutUint64(b, s.swap64(v)) }

// encode fills p, which is zeroed.
func (b *Body) encode(p *[bodySize]byte, s swapped) {
	le.PutUint64(p[0:], b.Handle)
	s.put32(p[8:], b.Type)
	s.put32(p[12:], b.Version)
	s.put32(p[16:], uint32(b.Opcode))
	s.put32(p[20:], uint32(b.Status))
	s.put64(p[24:], b.LastXID)
	le.PutUint16(p[32:], s.swap16(b.Tag))
	s.put32(p[36:], b.ProjectID)
	s.put64(p[40:], b.LastCommitted)
	s.put64(p[48:], b.Transno)
	s.put32(p[56:], b.Flags)
	s.put32(p[60:], b.OpFlags)
	s.put32(p[64:], b.ConnectCount)
	s.put32(p[68:], b.Timeout)
	s.put32(p[72:], b.ServiceTime)
	s.put32(p[76:], b.LockLimit)
	s.put64(p[80:], b.LockVolume)
	for i, version := range b.PreVersions {
		s.put64(p[88+8*i:], version)
	}
	s.put64(p[120:], b.MatchBits)
	s.put32(p[144:], b.UID)
	s.put32(p[148:], b.GID)
	copy(p[minBodySize:], b.JobID[:])
}

// decode reads at least minBodySize bytes.
func (b *Body) decode(data []byte, s swapped) {
	p := (*[minBodySize]byte)(data)
	b.Handle = le.Uint64(p[0:])
	b.Type = s.get32(p[8:])
	b.Version = s.get32(p[12:])
	b.Opcode = Opcode(s.get32(p[16:]))
	b.Status = int32(s.get32(p[20:]))
	b.LastXID = s.get64(p[24:])
	b.Tag = s.swap16(le.Uint16(p[32:]))
	b.ProjectID = s.get32(p[36:])
	b.LastCommitted = s.get64(p[40:])
	b.Transno = s.get64(p[48:])
	b.Flags = s.get32(p[56:])
	b.OpFlags = s.get32(p[60:])
	b.ConnectCount = s.get32(p[64:])
	b.Timeout = s.get32(p[68:])
	b.ServiceTime = s.get32(p[72:])
	b.LockLimit = s.get32(p[76:])
	b.LockVolume = s.get64(p[80:])
	for i := range b.PreVersions {
		b.PreVersions[i] = s.get64(p[88+8*i:])
	}
	b.MatchBits = s.get64(p[120:])
	b.UID = s.get32(p[144:])
	b.GID = s.get32(p[148:])
	b.JobID = [32]byte{}
	copy(b.JobID[:], data[minBodySize:])
}
