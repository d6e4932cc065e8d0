// Package ptlrpc is a small client of Lustre's RPC protocol, built on package
// transport alone. It shows how a test client posts a reply buffer, follows
// early replies and offers bulk memory. It is an example, not a file system
// client: it has no locks, recovery or security flavour.
package ptlrpc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/bits"
)

// Opcode names an operation.
type Opcode uint32

// The operations that this package uses.
const (
	OSTRead       Opcode = 3
	OSTWrite      Opcode = 4
	OSTConnect    Opcode = 8
	OSTDisconnect Opcode = 9
	MGSConnect    Opcode = 250
	MGSDisconnect Opcode = 251
	MGSConfigRead Opcode = 256
	OBDPing       Opcode = 400
	LogOpen       Opcode = 501
)

// version returns the pb_version of a request: its family, and format 3.
func (o Opcode) version() uint32 {
	switch {
	case o == OSTConnect || o == OSTDisconnect || o == MGSConnect || o == MGSDisconnect || o == OBDPing:
		return 0x10003
	case o < 30:
		return 0x30003
	case o >= 250 && o < 300:
		return 0x60003
	case o >= 500 && o < 600:
		return 0x50003
	}
	return 0x20003 // a metadata server's
}

// The values of Body.Type.
const (
	TypeRequest = 4711
	TypeError   = 4712
	TypeReply   = 4713
)

const (
	// FlagEarlyReplies, in Message.Flags, lets the server send early replies. They
	// come at offset 0 of the reply buffer, and the real one at EarlyReplySize.
	FlagEarlyReplies = 0x1
	// EarlyReplySize is the size of a message that has only its Body.
	EarlyReplySize = 224

	magic       = 0x0bd00bd3
	headerSize  = 32
	bodySize    = 184
	minBodySize = 152
	maxBuffers  = 32
)

// ErrMalformed is wrapped by the error for bytes that are not what they should be.
var ErrMalformed = errors.New("malformed Lustre message")

var le = binary.LittleEndian

// Message is a request or a reply (lustre_msg_v2), in little-endian order.
type Message struct {
	Flavor    uint32
	ReplySize uint32 // of the buffer that waits for the reply
	Checksum  uint32 // of an early reply's Body
	Flags     uint32
	Body      Body
	// Buffers are those after the Body, which depend on the operation.
	Buffers [][]byte

	bodyChecksum uint32 // as parsed
}

// Body opens every message (ptlrpc_body). It has the wire's layout.
type Body struct {
	Handle        uint64 // the server's name for the connection
	Type          uint32
	Version       uint32
	Opcode        Opcode
	Status        int32 // in a reply, a negative errno or the operation's result
	LastXID       uint64
	_             uint64
	LastCommitted uint64
	Transno       uint64
	Flags         uint32
	OpFlags       uint32
	ConnectCount  uint32
	Timeout       uint32 // seconds; in an early reply, the new one
	ServiceTime   uint32
	_             [44]byte
	MatchBits     uint64 // of the last bulk piece
	_             [24]byte
	JobID         [32]byte
}

func pad(n int) int { return (n + 7) &^ 7 }

// Pack returns the bytes of a struct that has the wire's layout.
func Pack(fixed any) []byte {
	b, err := binary.Append(nil, le, fixed)
	if err != nil {
		panic(err) // the type has no fixed size
	}
	return b
}

// Unpack reads m.Buffers[index] into a struct that has the wire's layout.
func (m *Message) Unpack(index int, fixed any) error {
	if index >= len(m.Buffers) {
		return fmt.Errorf("%w: operation %d has no buffer %d", ErrMalformed, m.Body.Opcode, index+1)
	}
	if _, err := binary.Decode(m.Buffers[index], le, fixed); err != nil {
		return fmt.Errorf("%w: buffer %d of operation %d: %w", ErrMalformed, index+1, m.Body.Opcode, err)
	}
	return nil
}

// Bytes returns the message's wire form.
func (m *Message) Bytes() []byte {
	buffers := append([][]byte{Pack(&m.Body)}, m.Buffers...)
	b := Pack([]uint32{uint32(len(buffers)), m.Flavor, magic, m.ReplySize, m.Checksum, m.Flags, 0, 0})
	for _, buffer := range buffers {
		b = le.AppendUint32(b, uint32(len(buffer)))
	}
	align := func() { b = append(b, make([]byte, pad(len(b))-len(b))...) }
	align()
	for _, buffer := range buffers {
		b = append(b, buffer...)
		align()
	}
	return b
}

// Checksum returns what an early reply with this body has in Message.Checksum.
func (b *Body) Checksum() uint32 { return checksum(Pack(b)) }

func checksum(body []byte) uint32 { return ^crc32.ChecksumIEEE(body) }

// Parse reads a message. Its Buffers point into b.
func Parse(b []byte) (*Message, error) {
	if len(b) < headerSize {
		return nil, fmt.Errorf("%w: only %d bytes", ErrMalformed, len(b))
	}
	if got := le.Uint32(b[8:]); got == bits.ReverseBytes32(magic) {
		return nil, fmt.Errorf("a big-endian Lustre message: %w", errors.ErrUnsupported)
	} else if got != magic {
		return nil, fmt.Errorf("%w: magic %#x", ErrMalformed, got)
	}
	count := le.Uint32(b)
	if count == 0 || count > maxBuffers || len(b) < headerSize+4*int(count) {
		return nil, fmt.Errorf("%w: %d buffers in %d bytes", ErrMalformed, count, len(b))
	}
	var buffers [][]byte
	offset := pad(headerSize + 4*int(count))
	for i := range int(count) {
		length := le.Uint32(b[headerSize+4*i:])
		if uint64(offset)+uint64(length) > uint64(len(b)) {
			return nil, fmt.Errorf("%w: buffer %d runs past the end", ErrMalformed, i)
		}
		buffers = append(buffers, b[offset:][:length:length])
		offset += pad(int(length))
	}
	if len(buffers[0]) < minBodySize {
		return nil, fmt.Errorf("%w: a body of %d bytes", ErrMalformed, len(buffers[0]))
	}
	m := &Message{
		Flavor: le.Uint32(b[4:]), ReplySize: le.Uint32(b[12:]), Checksum: le.Uint32(b[16:]), Flags: le.Uint32(b[20:]),
		Buffers: buffers[1:], bodyChecksum: checksum(buffers[0]),
	}
	var body [bodySize]byte // replies may leave out the job id
	copy(body[:], buffers[0])
	_, err := binary.Decode(body[:], le, &m.Body)
	return m, err
}

// Errno is a server's refusal. The numbers are Linux's, on every system.
type Errno int32

// The refusals that a client of this package meets.
const (
	ErrNoEntry      Errno = 2
	ErrNotReady     Errno = 11
	ErrDenied       Errno = 13
	ErrNoTarget     Errno = 19
	ErrInvalid      Errno = 22
	ErrProtocol     Errno = 71
	ErrNotConnected Errno = 107
	ErrAlready      Errno = 114
	ErrNotSupported Errno = 524
)

var errnoTexts = map[Errno]string{
	ErrNoEntry: "no such entry", ErrNotReady: "not ready", ErrDenied: "permission denied",
	ErrNoTarget: "no such target", ErrInvalid: "invalid argument", ErrProtocol: "protocol error",
	ErrNotConnected: "not connected", ErrAlready: "already connected", ErrNotSupported: "not supported",
}

func (e Errno) Error() string {
	if text, ok := errnoTexts[e]; ok {
		return fmt.Sprintf("the server says: %s (-%d)", text, int32(e))
	}
	return fmt.Sprintf("the server says: error -%d", int32(e))
}
