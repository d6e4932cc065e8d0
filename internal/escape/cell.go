package escape

import "strings"

// Cell is Line for a CSV file. It also keeps a spreadsheet from taking text for a formula.
func Cell(text string) string {
	text = Line(text)
	if strings.IndexAny(strings.TrimSpace(text), "=+-@") == 0 {
		return "'" + text
	}
	return text
}
