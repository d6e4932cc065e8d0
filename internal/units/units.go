// Package units reads sizes, and writes sizes, rates and durations with their
// units. Sizes are binary: K is 1024.
package units

import (
	"fmt"
	"math"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const prefixes = "KMGTPE"

var sizeSyntax = regexp.MustCompile(`^(\d{1,20}(?:\.\d{1,20})?) *(?:([KMGTPEkmgtpe])[iI]?)?[bB]?$`)

// ParseSize reads a number of bytes, such as 64, 4K, 4KiB, 4kB or 1.5M.
func ParseSize(text string) (int64, error) {
	parts := sizeSyntax.FindStringSubmatch(strings.TrimSpace(text))
	if parts == nil {
		return 0, fmt.Errorf("%q is not a size; write one like 64, 4K or 1M", text)
	}
	size, _ := new(big.Rat).SetString(parts[1])
	if parts[2] != "" {
		power := 1 + strings.Index(prefixes, strings.ToUpper(parts[2]))
		size.Mul(size, big.NewRat(1<<(10*power), 1))
	}
	switch {
	case !size.IsInt():
		return 0, fmt.Errorf("%q is not a whole number of bytes", text)
	case !size.Num().IsInt64():
		return 0, fmt.Errorf("the size %q is too large", text)
	}
	return size.Num().Int64(), nil
}

// Size writes n exactly, in the largest unit that divides it: "64 B", "4 KiB".
func Size(n int64) string {
	power := 0
	for ; n != 0 && n%1024 == 0; n /= 1024 {
		power++
	}
	return strconv.FormatInt(n, 10) + " " + byteUnit(power)
}

// Bytes writes n to about three digits: "999 B", "1.50 GiB".
func Bytes(n int64) string {
	if n < 1024 {
		return Size(n)
	}
	value, power := scale(float64(n), 1024)
	return digits(value) + " " + byteUnit(power)
}

// Rate writes bytes a second: "1.50 GiB/s".
func Rate(bytesPerSecond float64) string {
	value, power := scale(bytesPerSecond, 1024)
	return digits(value) + " " + byteUnit(power) + "/s"
}

// BitRate writes bytes a second as link speeds are written, in decimal bits:
// "9.41 Gbit/s".
func BitRate(bytesPerSecond float64) string { return Count(8*bytesPerSecond, "bit/s") }

// Count writes a figure with a decimal prefix before its unit: "1.25 Mmsg/s".
func Count(n float64, unit string) string {
	value, power := scale(n, 1000)
	return digits(value) + " " + []string{"", "k", "M", "G", "T", "P", "E"}[power] + unit
}

// Plural writes a number of things: "1 rail", "2 rails".
func Plural(n int, thing string) string {
	if n != 1 {
		thing += "s"
	}
	return fmt.Sprint(n, " ", thing)
}

// Duration writes d to about three digits, in ASCII: "41.5 us", "1.20 ms", "3.00 s".
func Duration(d time.Duration) string {
	value, power := float64(d), 0
	for ; math.Abs(value) >= 999.5 && power < 3; value /= 1000 {
		power++
	}
	return digits(value) + " " + []string{"ns", "us", "ms", "s"}[power]
}

// Microseconds returns d as JSON results give it.
func Microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

func byteUnit(power int) string {
	if power == 0 {
		return "B"
	}
	return prefixes[power-1:power] + "iB"
}

// scale divides value by base until it would print as less than base.
func scale(value, base float64) (scaled float64, power int) {
	for ; math.Abs(value) >= base-0.5 && power < len(prefixes); value /= base {
		power++
	}
	return value, power
}

func digits(value float64) string {
	decimals := 0
	switch size := math.Abs(value); {
	case size == 0:
	case size < 9.995:
		decimals = 2
	case size < 99.95:
		decimals = 1
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}
