// Package lnetyaml writes documents as lnetctl 2.15 lays them out, or as JSON
// with the same keys in the same order.
//
// A YAML library will not do: scripts match lnetctl's uneven indentation, and
// its importer takes no spelling of true but "True".
package lnetyaml

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// Map is a mapping that keeps its order.
type Map []Field

// Field is one key of a Map. Its Value is a Map, a []Map, a bool, a number, a
// string, or anything that prints as one word and marshals as text.
type Field struct {
	Key   string
	Value any
}

// Add appends a field.
func (m *Map) Add(key string, value any) { *m = append(*m, Field{key, value}) }

// AddFilled appends a field, unless its value is an empty Map or []Map.
func (m *Map) AddFilled(key string, value any) {
	inner, isMap := value.(Map)
	items, isList := value.([]Map)
	if !isMap && !isList || len(inner)+len(items) > 0 {
		m.Add(key, value)
	}
}

// YAML returns m as a YAML document.
func (m Map) YAML() []byte { return m.appendYAML(nil, 0, false) }

// appendYAML writes each key at the given column, the first after a dash if m
// is an item of a list.
func (m Map) appendYAML(b []byte, column int, item bool) []byte {
	for i, f := range m {
		if item && i == 0 {
			b = fmt.Appendf(b, "%*s%s:", column, "- ", f.Key)
		} else {
			b = fmt.Appendf(b, "%*s%s:", column, "", f.Key)
		}
		switch v := f.Value.(type) {
		case Map:
			b = v.appendYAML(append(b, '\n'), column+4, false)
		case []Map:
			b = append(b, '\n')
			for _, inner := range v {
				b = inner.appendYAML(b, max(column, 2)+4, true)
			}
		default:
			b = fmt.Appendf(b, " %s\n", scalar(v))
		}
	}
	return b
}

var plainScalar = regexp.MustCompile(`^-?\w([\w.@:/*,\[\] -]*[\w*\]])?$`)

func scalar(v any) string {
	switch v {
	case true:
		return "True"
	case false:
		return "False"
	}
	s := fmt.Sprint(v)
	if !plainScalar.MatchString(s) || strings.Contains(s, ": ") {
		return strconv.QuoteToASCII(s)
	}
	return s
}

// MarshalJSON returns m as a JSON object.
func (m Map) MarshalJSON() ([]byte, error) {
	b := []byte{'{'}
	for i, f := range m {
		value, err := json.Marshal(f.Value)
		if err != nil {
			return nil, err
		}
		if i > 0 {
			b = append(b, ',')
		}
		b = fmt.Appendf(b, "%q:%s", f.Key, value)
	}
	return append(b, '}'), nil
}
