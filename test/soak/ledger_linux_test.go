package soak

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/lnetgo/lnetgo/wire"
)

// pattern is the same in every process. Each payload is a piece of it.
var pattern = sync.OnceValue(func() []byte {
	b := make([]byte, 2*wire.MTU)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// A fate is what is known of one PUT.
type fate uint8

const (
	unknown fate = iota
	arrived
	undelivered
)

// A label travels in the header of a PUT. It says what the payload must be, and
// what the sender was told of the stream's previous PUT.
type label struct {
	stream, sequence uint32
	length           int
	previous         fate
	// life names the process that the sender saw at the target before that PUT.
	life uint32
}

func (l label) encode() (matchBits, hdrData uint64) {
	return uint64(l.life)<<32 | uint64(l.previous)<<24 | uint64(l.length), uint64(l.stream)<<32 | uint64(l.sequence)
}

func decodeLabel(matchBits, hdrData uint64) label {
	return label{
		stream: uint32(hdrData >> 32), sequence: uint32(hdrData),
		length: int(matchBits & (1<<24 - 1)), previous: fate(matchBits >> 24), life: uint32(matchBits >> 32),
	}
}

func (l label) payload() []byte {
	const prime = 7919
	return pattern()[(l.stream+l.sequence*prime)%wire.MTU:][:l.length]
}

// A ledger judges the PUTs that one process receives.
type ledger struct {
	life uint32

	mu      sync.Mutex
	streams map[uint32][]fate
}

// enter takes a PUT whose sequence starts at 1.
func (g *ledger) enter(l label, data []byte) error {
	if l.length > wire.MTU || l.sequence == 0 || !bytes.Equal(data, l.payload()) {
		return fmt.Errorf("corrupt: %d bytes came for %+v", len(data), l)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.streams == nil {
		g.streams = map[uint32][]fate{}
	}
	fates := g.streams[l.stream]
	fates = append(fates, make([]fate, max(0, int(l.sequence)+1-len(fates)))...)
	g.streams[l.stream] = fates
	this, previous := &fates[l.sequence], &fates[l.sequence-1]
	switch {
	case *this == arrived:
		return fmt.Errorf("duplicate: %+v", l)
	case *this == undelivered, l.previous == undelivered && *previous == arrived:
		return fmt.Errorf("a PUT arrived whose sender was told that it had not: %+v", l)
	case l.previous == arrived && l.life == g.life && *previous != arrived:
		return fmt.Errorf("lost: the PUT before %+v was acknowledged, and never arrived", l)
	case l.previous == undelivered:
		*previous = undelivered
	}
	*this = arrived
	return nil
}

// forget frees the ledger's memory, so that it is not taken for the node's.
func (g *ledger) forget() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.streams = nil
}

func TestLedgerCatchesEachOffence(t *testing.T) {
	const life = 7
	put := func(sequence uint32, previous fate, life uint32) label {
		return decodeLabel(label{stream: 1, sequence: sequence, length: 9, previous: previous, life: life}.encode())
	}
	for name, c := range map[string]struct {
		puts    []label
		offence bool // in the last
	}{
		"in order":                 {[]label{put(1, unknown, life), put(2, arrived, life)}, false},
		"overtaken":                {[]label{put(2, unknown, life), put(1, unknown, life)}, false},
		"taken by an earlier life": {[]label{put(2, arrived, life+1)}, false},
		"twice":                    {[]label{put(1, unknown, life), put(1, unknown, life)}, true},
		"lost":                     {[]label{put(2, arrived, life)}, true},
		"disowned after it came":   {[]label{put(1, unknown, life), put(2, undelivered, life)}, true},
		"disowned before it came":  {[]label{put(2, undelivered, life), put(1, unknown, life)}, true},
	} {
		g := ledger{life: life}
		for i, l := range c.puts {
			if err := g.enter(l, l.payload()); (err != nil) != (c.offence && i == len(c.puts)-1) {
				t.Errorf("%s, PUT %d: %v", name, i, err)
			}
		}
	}
	if err := new(ledger).enter(put(1, unknown, life), put(2, unknown, life).payload()); err == nil {
		t.Error("another PUT's payload passed")
	}
}
