package lnetgo_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// Each rule of selector/rules.go, and each failure scenario, has a test with its number in the name.
func TestEverySelectionRuleIsNamedByATestAndDocumented(t *testing.T) {
	named := map[string]bool{}
	testName := regexp.MustCompile(`(?m)^func Test(\w+)\(`)
	for _, dir := range []string{"selector", "transport"} {
		files, _ := filepath.Glob(filepath.Join(dir, "*_test.go"))
		for _, file := range files {
			source, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			for _, match := range testName.FindAllStringSubmatch(string(source), -1) {
				for word := range strings.SplitSeq(match[1], "_") {
					named[word] = true
				}
			}
		}
	}
	rules, err := os.ReadFile("selector/rules.go")
	if err != nil {
		t.Fatal(err)
	}
	for series, last := range map[string]int{"S": 51, "H": 9, "F": 28} {
		for i := 1; i <= last; i++ {
			id := fmt.Sprint(series, i)
			if !named[id] {
				t.Errorf("no test names %s", id)
			}
			if series != "F" && !regexp.MustCompile(`(?m)^//\t(\w+, )*`+id+`\b`).Match(rules) {
				t.Errorf("selector/rules.go does not list %s", id)
			}
		}
	}
}
