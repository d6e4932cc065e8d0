// Package textfile reads text as editors save it.
package textfile

import (
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// editorHabits undoes what editors, and pasting from a web page, do to a text.
var editorHabits = strings.NewReplacer(
	"\r\r\n", "\n", "\r\n", "\n", "\r", "\n",
	"\ufeff", "", "\u200b", "", "\x1a", "", "\f", "",
	"\u00a0", " ", "\u202f", " ",
)

// Decode reads UTF-8, or UTF-16 after its byte order mark, and ends every line with a
// line feed alone. In our files, other encodings can differ from UTF-8 only in comments.
func Decode(data []byte) string {
	text, _, _ := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data) // it replaces what is invalid
	return editorHabits.Replace(string(text))
}
