// Package xfer moves one stream of bytes between two nodes, as "lnet send" and
// "lnet recv" do.
//
//	sender                          receiver
//	offer(size)                ->                      repeated until answered
//	                           <-   grant(window)      or refuse(why)
//	chunk 0, 1, ... < window   ->                      acknowledged PUTs
//	poll                       ->                      ten a second
//	                           <-   grant(window)      as chunks are written out
//	end(chunks, bytes, digest) ->                      in place of poll
//	                           <-   done(bytes, digest)
//	leave(why)                 ->
//
// Any message may be lost, repeated or late. Control messages state totals, so
// the next one makes up for a loss, and chunks are numbered. The receiver has a
// buffer posted for every chunk that it has granted, so a slow disk slows the
// sender and never a connection. It speaks only in answer, by the way that the
// sender last came, since nobody can dial a sender.
package xfer

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/lnetgo/lnetgo/internal/escape"
)

const (
	version = 1

	// Lustre and its selftest use neither portal.
	chunkPortal   = 60 // the match bits are the session, and the header data the chunk's number
	controlPortal = 61
	controlBits   = 0x6c6e_6574_7866_6572 // "lnetxfer"

	chunkSize = 512 << 10 // a chunk may be shorter

	// Every version keeps the prefix, and the number of kindOffer, so that two
	// versions can tell each other apart.
	prefixSize     = 10 // version, kind, session
	fixedSize      = prefixSize + 24
	maxMessageSize = 512
)

type kind uint8

const (
	kindOffer kind = iota + 1
	kindPoll
	kindEnd
	kindLeave
	kindGrant
	kindDone
	kindRefuse
)

func (k kind) fromSender() bool { return k <= kindLeave }

// message is a control message. On the wire its fields are in this order and
// little-endian, and the text takes what is left.
type message struct {
	version uint8
	kind    kind
	session uint64
	chunks  uint64 // grant: the first that may not be sent yet; end: their number
	bytes   int64  // offer: the size, or -1 if it is unknown; end, done: the total
	digest  uint64 // end, done: the xxhash of the stream
	text    string // leave, refuse: why
}

func (m message) encode() []byte {
	b := append(make([]byte, 0, fixedSize+len(m.text)), version, byte(m.kind))
	for _, field := range [...]uint64{m.session, m.chunks, uint64(m.bytes), m.digest} {
		b = binary.LittleEndian.AppendUint64(b, field)
	}
	return append(b, m.text[:min(len(m.text), maxMessageSize-fixedSize)]...)
}

var errShort = errors.New("the message is cut off")

// decode reads only the prefix of another version's message.
func decode(b []byte) (message, error) {
	if len(b) < prefixSize {
		return message{}, errShort
	}
	field := func(i int) uint64 { return binary.LittleEndian.Uint64(b[2+8*i:]) }
	m := message{version: b[0], kind: kind(b[1]), session: field(0)}
	switch {
	case m.version != version:
		return m, nil
	case len(b) < fixedSize:
		return message{}, errShort
	case m.kind < kindOffer || m.kind > kindRefuse:
		return message{}, fmt.Errorf("unknown kind %d", m.kind)
	}
	m.chunks, m.bytes, m.digest = field(1), int64(field(2)), field(3)
	m.text = escape.Line(string(b[fixedSize:min(len(b), maxMessageSize)]))
	return m, nil
}
