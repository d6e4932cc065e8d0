package routerpool

import "testing"

func TestBounds(t *testing.T) {
	p := New([Classes]int{8, 8, 3}, 2)
	var shares [2]Share
	var large []byte
	for i, c := range []struct {
		sender, length int
		want           bool
	}{
		{0, 4097, true}, {0, Sizes[2], true}, {0, 5000, false}, // the sender's share
		{0, 4096, true}, {0, 0, true}, // other classes
		{1, 5000, true}, {1, 5000, false}, // the pool
	} {
		buffer, ok := p.Take(c.length, &shares[c.sender])
		if ok != c.want || ok && len(buffer) != c.length {
			t.Fatalf("step %d: got %d bytes, %v", i, len(buffer), ok)
		}
		if i == 0 {
			large = buffer
		}
	}
	p.Give(large, &shares[0])
	if taken, peak := p.Usage(2); taken != 2 || peak != 3 {
		t.Errorf("%d are taken, and %d were", taken, peak)
	}
	if again, ok := p.Take(Sizes[2], &shares[1]); !ok || &again[0] != &large[0] {
		t.Error("a buffer that was given back is not used again")
	}
}
