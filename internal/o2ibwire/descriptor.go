package o2ibwire

import "github.com/lnetgo/lnetgo/internal/byteorder"

const (
	descriptorSize = 8
	fragmentSize   = 12
)

// Descriptor names the memory that a transfer is written to. Its fragments are
// filled in order, as one stream of bytes.
type Descriptor struct {
	Key   uint32
	Frags []Fragment // 1 to MaxFragments
}

// Fragment is one stretch of remote memory. Addr is opaque: it may be 0.
type Fragment struct {
	Addr   uint64
	Length uint32
}

// Size returns the sum of the fragments' lengths.
func (d *Descriptor) Size() (total uint64) {
	for _, f := range d.Frags {
		total += uint64(f.Length)
	}
	return total
}

func checkFragmentCount(n uint64) error {
	if n < 1 || n > MaxFragments {
		return malformed("a descriptor of %d fragments, not 1 to %d", n, MaxFragments)
	}
	return nil
}

func (d *Descriptor) encode(b []byte, o byteorder.Order) {
	o.Put32(b, d.Key)
	o.Put32(b[4:], uint32(len(d.Frags)))
	for i, f := range d.Frags {
		at := b[descriptorSize+i*fragmentSize:]
		o.Put32(at, f.Length)
		o.Put64(at[4:], f.Addr)
	}
}

// decode appends to d.Frags.
func (d *Descriptor) decode(b []byte, o byteorder.Order) error {
	count := o.Get32(b[4:])
	if err := checkFragmentCount(uint64(count)); err != nil {
		return err
	}
	if len(b) < descriptorSize+int(count)*fragmentSize {
		return malformed("a descriptor of %d fragments runs past the end", count)
	}
	d.Key = o.Get32(b)
	for i := range int(count) {
		at := b[descriptorSize+i*fragmentSize:]
		d.Frags = append(d.Frags, Fragment{Addr: o.Get64(at[4:]), Length: o.Get32(at)})
	}
	return nil
}
