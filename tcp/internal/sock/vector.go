package sock

// MaxPieces is the most pieces that one system call takes.
const MaxPieces = 1024

// Reset empties v and lets go of the memory that it listed.
func (v *Vector) Reset() {
	clear(v.pieces)
	v.pieces, v.bytes = v.pieces[:0], 0
}

// Bytes returns the total size.
func (v *Vector) Bytes() int { return v.bytes }

// Room returns how many more pieces fit.
func (v *Vector) Room() int { return MaxPieces - len(v.pieces) }
