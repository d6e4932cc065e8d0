package escape

import (
	"io"
	"strings"
	"testing"
)

func TestEscaping(t *testing.T) {
	const text = "größe\t\x1b[2J\xff\u202e\u009b\r\n"
	var written strings.Builder
	if n, err := io.WriteString(Writer(&written), text); n != len(text) || err != nil {
		t.Errorf("wrote %d, %v", n, err)
	}
	for _, c := range [][2]string{
		{Line("plain é"), "plain é"},
		{Line(text), `größe\x09\x1b[2J\xff\xe2\x80\xae\xc2\x9b\x0d\x0a`},
		{Line(Line(text)), Line(text)},
		{written.String(), "größe\t" + `\x1b[2J\xff\xe2\x80\xae\xc2\x9b\x0d` + "\n"},
		{Quote("a\x1b"), `"a\x1b"`},
		{Quote(strings.Repeat("a", 81)), `"` + strings.Repeat("a", 80) + `"...`},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}
