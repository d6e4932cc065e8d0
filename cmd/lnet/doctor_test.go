package main

import (
	"fmt"
	"testing"
)

func TestNetNumbers(t *testing.T) {
	for text, want := range map[string]string{"3": "[3]", "0-2,65535": "[0 1 2 65535]", "none": "[]", "": "", "7-1": "", "65536": "", "tcp1": ""} {
		got, err := parseNetNumbers(text)
		if (err != nil) != (want == "") || err == nil && fmt.Sprint(got) != want {
			t.Errorf("%q: got %.40s, %v; want %q", text, fmt.Sprint(got), err, want)
		}
	}
}
