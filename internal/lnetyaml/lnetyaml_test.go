package lnetyaml

import (
	"encoding/json"
	"testing"
)

func TestLayout(t *testing.T) {
	doc := Map{
		{"net", []Map{{{"net type", "tcp"}, {"local NI(s)", []Map{{{"interfaces", Map{{"0", "eth0"}}}, {"CPT", "[0]"}}}}}}},
		{"global", Map{{"hop", -1}, {"Multi-Rail", true}, {"nid", "::1@tcp"}, {"text", "a: \x1b"}}},
	}
	doc.AddFilled("route", []Map{})
	const wantYAML = `net:
    - net type: tcp
      local NI(s):
        - interfaces:
              0: eth0
          CPT: "[0]"
global:
    hop: -1
    Multi-Rail: True
    nid: "::1@tcp"
    text: "a: \x1b"
`
	if got := string(doc.YAML()); got != wantYAML {
		t.Errorf("got\n%s", got)
	}
	const wantJSON = `{"global":{"hop":-1,"Multi-Rail":true,"nid":"::1@tcp","text":"a: \u001b"}}`
	if got, err := json.Marshal(doc[1:]); err != nil || string(got) != wantJSON {
		t.Errorf("got %s, %v", got, err)
	}
}
