package units

import (
	"fmt"
	"strings"
	"time"
)

// ParseDuration reads a duration such as 200ms. It takes a bare number, as seconds, like ping and lnetctl.
func ParseDuration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(text)
	if err != nil && strings.Trim(text, "0123456789.") == "" {
		d, err = time.ParseDuration(text + "s")
	}
	if err != nil || d < 0 {
		return 0, fmt.Errorf("%q is not a duration; write one like 200ms, 5s or 2m", text)
	}
	return d, nil
}
