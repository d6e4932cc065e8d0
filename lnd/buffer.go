package lnd

// Buffer is a window on one or more byte slices, taken in order. It is a small
// value, and no method allocates. The zero value is empty.
type Buffer struct {
	first  []byte // not empty unless the Buffer is, and within length
	rest   [][]byte
	length int
}

// Bytes returns the Buffer that is all of b.
func Bytes(b []byte) Buffer { return Buffer{first: b, length: len(b)} }

// Gather returns the Buffer that is all of the segments, which it does not copy.
func Gather(segments [][]byte) Buffer {
	b := Buffer{rest: segments}
	for _, s := range segments {
		b.length += len(s)
	}
	return b.Slice(0, b.length)
}

// Len returns the length in bytes.
func (b Buffer) Len() int { return b.length }

// First returns the first contiguous piece, which is empty only if b is.
func (b Buffer) First() []byte { return b.first }

// Skip returns b without its first n bytes. To visit every piece:
//
//	for ; b.Len() > 0; b = b.Skip(len(b.First())) { use(b.First()) }
func (b Buffer) Skip(n int) Buffer { return b.Slice(n, b.length-n) }

// Slice returns the n bytes at offset. It panics if they are not all in b.
func (b Buffer) Slice(offset, n int) Buffer {
	if offset < 0 || n < 0 || offset > b.length-n {
		panic("lnd: Buffer.Slice out of range")
	}
	if n == 0 {
		return Buffer{}
	}
	first, rest := b.first, b.rest
	for offset >= len(first) {
		offset -= len(first)
		first, rest = rest[0], rest[1:]
	}
	first = first[offset:]
	if len(first) >= n {
		first, rest = first[:n], nil
	}
	return Buffer{first: first, rest: rest, length: n}
}

// CopyTo copies the start of b to dst and returns the number of bytes copied.
func (b Buffer) CopyTo(dst []byte) int {
	dst = dst[:min(len(dst), b.length)]
	n := copy(dst, b.first)
	for i := 0; n < len(dst); i++ {
		n += copy(dst[n:], b.rest[i])
	}
	return n
}

// CopyFrom copies src to the start of b and returns the number of bytes copied.
func (b Buffer) CopyFrom(src []byte) int {
	src = src[:min(len(src), b.length)]
	n := copy(b.first, src)
	for i := 0; n < len(src); i++ {
		n += copy(b.rest[i], src[n:])
	}
	return n
}

// Copy copies the start of src to the start of dst and returns the number of
// bytes copied.
func Copy(dst, src Buffer) int {
	total := min(dst.length, src.length)
	for src = src.Slice(0, total); src.length > 0; {
		n := dst.CopyFrom(src.first)
		dst, src = dst.Skip(n), src.Skip(n)
	}
	return total
}
