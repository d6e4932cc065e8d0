// Package rpcwire is the envelope of Lustre's RPCs, and the names of their
// opcodes, portals and statuses. It does no I/O.
package rpcwire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/lnetgo/lnetgo/internal/byteorder"
)

const (
	// HeaderEarlyReplies, in Message.Flags, lets the server send early replies. They
	// are PUT at offset 0, and the real reply at EarlyReplySize.
	HeaderEarlyReplies = 0x1
	// EarlyReplySize is the size of a message that has only its Body.
	EarlyReplySize = 224
	// MaxBuffers is the most buffers that follow a Body.
	MaxBuffers = 31
	// HeadSize is the most bytes that DecodeHead reads.
	HeadSize = headerSize + 4*(MaxBuffers+1) + bodySize

	magic      = 0x0bd00bd3
	headerSize = 32
	policyMask = 0xf // of the flavor; zero is null security
)

// ErrMalformed is wrapped by the error for bytes that are not what they should be.
var ErrMalformed = errors.New("malformed Lustre message")

// Message is a request or a reply (lustre_msg_v2) with null security.
type Message struct {
	// BigEndian is the sender's byte order, which also holds for its Buffers.
	BigEndian bool
	Flavor    uint32
	ReplySize uint32 // of the buffer that waits for the reply
	Checksum  uint32 // of an early reply's Body, and otherwise zero
	Flags     uint32
	Body      Body
	// Buffers are those after the Body, which depend on the operation.
	Buffers [][]byte
}

func pad(n int) int { return (n + 7) &^ 7 }

// Order returns the byte order of the message.
func (m *Message) Order() binary.ByteOrder {
	if m.BigEndian {
		return binary.BigEndian
	}
	return binary.LittleEndian
}

// Pack returns the bytes, in the message's order, of a value that has the wire's
// layout. It panics if the value's type has no fixed size.
func (m *Message) Pack(fixed any) []byte {
	b, err := binary.Append(nil, m.Order(), fixed)
	if err != nil {
		panic(err)
	}
	return b
}

// Unpack reads m.Buffers[index] into a value that has the wire's layout.
func (m *Message) Unpack(index int, fixed any) error {
	if index < 0 || index >= len(m.Buffers) {
		return fmt.Errorf("%w: %v has no buffer %d", ErrMalformed, m.Body.Opcode, index+1)
	}
	if _, err := binary.Decode(m.Buffers[index], m.Order(), fixed); err != nil {
		return fmt.Errorf("%w: buffer %d of %v: %w", ErrMalformed, index+1, m.Body.Opcode, err)
	}
	return nil
}

// Bytes returns the message's wire form.
func (m *Message) Bytes() []byte { return m.Append(nil) }

// Append appends the message's wire form to b.
func (m *Message) Append(b []byte) []byte {
	o, count := byteorder.Order(m.BigEndian), 1+len(m.Buffers)
	offset := pad(headerSize + 4*count)
	size := offset + bodySize
	for _, buffer := range m.Buffers {
		size += pad(len(buffer))
	}
	b = slices.Grow(b, size)[:len(b)+size]
	p := b[len(b)-size:]
	clear(p)
	for i, word := range [...]uint32{uint32(count), m.Flavor, magic, m.ReplySize, m.Checksum, m.Flags, 0, 0, bodySize} {
		o.Put32(p[4*i:], word)
	}
	m.Body.encode((*[bodySize]byte)(p[offset:]), o)
	offset += bodySize
	for i, buffer := range m.Buffers {
		o.Put32(p[headerSize+4*(i+1):], uint32(len(buffer)))
		offset += pad(copy(p[offset:], buffer))
	}
	return b
}

// Parse reads a message. Its Buffers point into b.
func Parse(b []byte) (*Message, error) {
	m := new(Message)
	if err := m.Decode(b); err != nil {
		return nil, err
	}
	return m, nil
}

// Decode is Parse into m, whose list of Buffers it reuses.
func (m *Message) Decode(b []byte) error {
	if err := m.DecodeHead(b); err != nil {
		return err
	}
	o := byteorder.Order(m.BigEndian)
	count := int(o.Get32(b))
	offset := pad(headerSize + 4*count)
	for i := range count {
		length := o.Get32(b[headerSize+4*i:])
		if uint64(offset)+uint64(length) > uint64(len(b)) {
			return fmt.Errorf("%w: buffer %d runs past the end", ErrMalformed, i)
		}
		if i > 0 {
			m.Buffers = append(m.Buffers, b[offset:][:length:length])
		}
		offset += pad(int(length))
	}
	return nil
}

// DecodeHead reads all but the Buffers, so b may be only the start of a message,
// as in a capture.
func (m *Message) DecodeHead(b []byte) error {
	if len(b) < headerSize {
		return fmt.Errorf("%w: only %d bytes", ErrMalformed, len(b))
	}
	o, ok := byteorder.Of(b[8:], magic)
	if m.BigEndian = ok && bool(o); !ok {
		return fmt.Errorf("%w: magic %#x", ErrMalformed, le.Uint32(b[8:]))
	}
	m.Flavor, m.ReplySize, m.Checksum, m.Flags = o.Get32(b[4:]), o.Get32(b[12:]), o.Get32(b[16:]), o.Get32(b[20:])
	if m.Flavor&policyMask != 0 {
		return fmt.Errorf("the security flavor %#x: %w", m.Flavor, errors.ErrUnsupported)
	}
	count := o.Get32(b)
	if count == 0 || count > MaxBuffers+1 || len(b) < pad(headerSize+4*int(count)) {
		return fmt.Errorf("%w: %d buffers in %d bytes", ErrMalformed, count, len(b))
	}
	body := rawBody(b, o)
	if len(body) < minBodySize {
		return fmt.Errorf("%w: a body of %d bytes", ErrMalformed, len(body))
	}
	m.Body.decode(body, o)
	m.Buffers = m.Buffers[:0]
	return nil
}

// rawBody returns as much of the Body as b has. Its header has been checked.
func rawBody(b []byte, o byteorder.Order) []byte {
	rest := b[pad(headerSize+4*int(o.Get32(b))):]
	return rest[:min(uint64(len(rest)), uint64(o.Get32(b[headerSize:])))]
}

// Checksum returns what the message in b has in Message.Checksum if it is an
// early reply. It returns zero for bytes that are no message.
func Checksum(b []byte) uint32 {
	var m Message
	if m.DecodeHead(b) != nil {
		return 0
	}
	return ^crc32.ChecksumIEEE(rawBody(b, byteorder.Order(m.BigEndian)))
}
