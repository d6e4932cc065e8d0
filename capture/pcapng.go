package capture

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"time"
)

const (
	ngSectionBlock   = 0x0a0d0d0a
	ngInterfaceBlock = 1
	ngOldPacketBlock = 2
	ngSimpleBlock    = 3
	ngPacketBlock    = 6
	ngByteOrderMagic = 0x1a2b3c4d
	ngMaxInterfaces  = 1 << 16
)

var errBadBlock = errors.New("a pcapng block is too short for its contents")

// ngSource reads pcapng. The reader in pcapgo cannot serve: it sizes buffers
// by unchecked lengths in the file, and cuts link types to 8 bits.
type ngSource struct {
	r          *bufio.Reader
	order      binary.ByteOrder
	interfaces []ngInterface
	unread     int // what is left of the current block
}

type ngInterface struct {
	link           linkType
	ticksPerSecond uint64
	offset         int64 // seconds
}

func (s *ngSource) next(p *packet) error {
	for {
		kind, body, err := s.nextBlock()
		switch {
		case err != nil:
			return err
		case kind == ngInterfaceBlock:
			if err := s.addInterface(body); err != nil {
				return err
			}
		case kind == ngPacketBlock || kind == ngOldPacketBlock || kind == ngSimpleBlock:
			return s.readPacket(p, kind, body)
		}
	}
}

// nextBlock returns the body only of the kinds of block that matter.
func (s *ngSource) nextBlock() (kind uint32, body []byte, err error) {
	const framing = 12
	if _, err := s.r.Discard(s.unread); err != nil {
		return 0, nil, withinRecord(err)
	}
	start, err := s.r.Peek(framing)
	if len(start) == 0 {
		return 0, nil, err
	} else if err != nil {
		return 0, nil, withinRecord(err)
	}
	if startsWith(start, ngSectionBlock) {
		if !startsWith(start[8:], ngByteOrderMagic) {
			return 0, nil, errors.New("a pcapng section has no byte order mark")
		}
		s.order, s.interfaces = binary.LittleEndian, nil
		if start[8] == ngByteOrderMagic>>24 {
			s.order = binary.BigEndian
		}
	}
	kind, size := s.order.Uint32(start), s.order.Uint32(start[4:])
	matters := kind == ngInterfaceBlock || kind == ngPacketBlock || kind == ngOldPacketBlock || kind == ngSimpleBlock
	if size < framing || size%4 != 0 || size > 1<<30 || matters && size > readBufferSize {
		return 0, nil, fmt.Errorf("a pcapng block claims a size of %d bytes", size)
	}
	if s.unread = int(size); !matters {
		return kind, nil, nil
	}
	block, err := s.r.Peek(s.unread)
	if err != nil {
		return 0, nil, withinRecord(err)
	}
	return kind, block[8 : size-4], nil
}

func (s *ngSource) addInterface(body []byte) error {
	const resolutionOption, offsetOption = 9, 14
	if len(body) < 8 {
		return errBadBlock
	} else if len(s.interfaces) == ngMaxInterfaces {
		return fmt.Errorf("a pcapng section has over %d interfaces", ngMaxInterfaces)
	}
	i := ngInterface{link: linkType(s.order.Uint16(body)), ticksPerSecond: 1e6}
	for options := body[8:]; len(options) >= 4; {
		code, size := s.order.Uint16(options), int(s.order.Uint16(options[2:]))
		if 4+size > len(options) {
			return errBadBlock
		}
		if value := options[4:]; code == offsetOption && size == 8 {
			i.offset = int64(s.order.Uint64(value))
		} else if code == resolutionOption && size == 1 {
			i.ticksPerSecond = ticksPerSecond(value[0])
		}
		options = options[4+(size+3)&^3:]
	}
	s.interfaces = append(s.interfaces, i)
	return nil
}

// ticksPerSecond reads a power of 10 or, with the top bit set, of 2.
func ticksPerSecond(resolution byte) uint64 {
	if resolution&0x80 != 0 {
		return 1 << min(resolution&0x7f, 63)
	}
	ticks := uint64(1)
	for range min(resolution, 19) {
		ticks *= 10
	}
	return ticks
}

func (s *ngSource) readPacket(p *packet, kind uint32, body []byte) error {
	var index, captured, original uint32
	var ticks uint64
	switch {
	case kind == ngSimpleBlock && len(body) >= 4:
		original, body = s.order.Uint32(body), body[4:]
		captured = min(original, uint32(len(body)))
	case kind != ngSimpleBlock && len(body) >= 20:
		if index = s.order.Uint32(body); kind == ngOldPacketBlock {
			index = uint32(s.order.Uint16(body))
		}
		ticks = uint64(s.order.Uint32(body[4:]))<<32 | uint64(s.order.Uint32(body[8:]))
		captured, original, body = s.order.Uint32(body[12:]), s.order.Uint32(body[16:]), body[20:]
	default:
		return errBadBlock
	}
	if captured > uint32(len(body)) {
		return errBadBlock
	} else if index >= uint32(len(s.interfaces)) {
		return fmt.Errorf("a packet names interface %d, which the file does not describe", index)
	}
	i := s.interfaces[index]
	high, low := bits.Mul64(ticks%i.ticksPerSecond, 1e9)
	nanos, _ := bits.Div64(high, low, i.ticksPerSecond)
	when := time.Unix(int64(ticks/i.ticksPerSecond)+i.offset, int64(nanos)).UTC()
	*p = packet{when, i.link, body[:captured], int(max(original, captured) - captured)}
	return nil
}
