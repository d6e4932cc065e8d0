package tcp

// This file turns a connection's queue of messages into one vectored write.

import (
	"syscall"

	"github.com/lnetgo/lnetgo/internal/sockwire"
	"github.com/lnetgo/lnetgo/lnd"
)

// encode writes the headers of tx to b and returns their size.
func (c *conn) encode(b []byte, tx *lnd.Tx) int {
	n, _ := c.outFormat.EncodeMessage(b, &tx.Header) // enqueue has checked the NIDs.
	if c.outFormat.Version == sockwire.V2 && c.session.ni.driver.Checksum {
		sum := c.outFormat.StartChecksum(b[:n])
		addToChecksum(&sum, tx.Payload)
		_, _ = c.outFormat.Encode(b, &sockwire.Frame{Type: sockwire.FrameLNet, Checksum: sum.Sum(), Header: tx.Header})
	}
	return n
}

func addToChecksum(sum *sockwire.Checksum, b lnd.Buffer) {
	for ; b.Len() > 0; b = b.Skip(len(b.First())) {
		sum.Add(b.First())
	}
}

// sendOnce offers the socket one batch, and reports false if it had no room.
func (c *conn) sendOnce() bool {
	sc := scratchPool.Get().(*scratch)
	c.gather(sc)
	n, err := c.socket.Send(&sc.vector)
	c.full = n < sc.vector.Bytes()
	sc.vector.Reset()
	scratchPool.Put(sc)
	if err == syscall.EAGAIN {
		return false
	}
	c.sendErr = err
	c.advance(n)
	return true
}

// gather lists what is to be written. Headers and small payloads are joined in
// sc.bytes; large payloads stay where they are.
func (c *conn) gather(sc *scratch) {
	v, b := &sc.vector, sc.bytes
	v.Add(c.prefix)
	if v.Bytes() >= maxWrite {
		return
	}
	headerSize := c.outFormat.HeaderSize()
	listed, used := 0, 0 // b[listed:used] is not in v yet.
	for tx, skip := c.out.Front(), c.offset; tx != nil && len(b)-used >= headerSize+maxCopiedPayload; tx, skip = c.out.After(tx), 0 {
		if c.noopWaits && skip == 0 {
			break // A write that fills the socket seldom ends between two frames.
		}
		if skip < headerSize {
			listed += skip
			used += c.encode(b[used:], tx)
			size := int(tx.Header.PayloadLength)
			if size == 0 {
				continue
			}
			if first := tx.Payload.First(); size == len(first) && size <= maxCopiedPayload {
				used += copy(b[used:], first)
				continue
			}
		}
		payload := tx.Payload.Skip(max(skip-headerSize, 0))
		if payload.Len() <= maxCopiedPayload {
			used += payload.CopyTo(b[used:])
			continue
		}
		v.Add(b[listed:used])
		listed = used
		for ; payload.Len() > 0 && v.Room() > 0; payload = payload.Skip(len(payload.First())) {
			v.Add(payload.First())
		}
		if v.Room() < 2 || v.Bytes() >= maxWrite {
			break
		}
	}
	v.Add(b[listed:used])
}

// advance accounts for n bytes written.
func (c *conn) advance(n int) {
	if len(c.prefix) > 0 {
		if n < len(c.prefix) {
			c.prefix = c.prefix[n:]
			return
		}
		n -= len(c.prefix)
		if c.prefix = c.prefix[:0]; cap(c.prefix) > maxCopiedPayload {
			c.prefix = nil
		}
	}
	n += c.offset
	left, count, headerSize := n, 0, c.outFormat.HeaderSize()
	for tx := c.out.Front(); left > 0 && left >= headerSize+int(tx.Header.PayloadLength); tx = c.out.After(tx) {
		left -= headerSize + int(tx.Header.PayloadLength)
		count++
	}
	if count == c.out.Len() {
		c.done.Take(&c.out)
	} else {
		for range count {
			c.done.Push(c.out.Pop())
		}
	}
	c.bytesDone += n - left
	c.offset = left
}
