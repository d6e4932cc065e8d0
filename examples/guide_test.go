package examples_test

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// Every piece of Go in the guide comes from a file that is compiled.
func TestGuideQuotesRealCode(t *testing.T) {
	read := func(name string) string {
		text, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	sources := words(read("ping/main.go") + read("../transport/transporttest/example_test.go") + read("../lnd/lndtest/testdata/outside/backend_test.go") +
		read("../ptlrpc/server_test.go") + read("../transport/receiving_test.go") + read("../lnd/intercept/example_test.go"))
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(read("../docs/library.md")+read("../docs/ptlrpc.md")+read("../docs/faults.md"), -1)
	for _, block := range blocks {
		if !strings.Contains(sources, words(block[1])) {
			t.Errorf("no source has:\n%s", block[1])
		}
	}
	if len(blocks) == 0 || strings.Count(blocks[0][1], "\n") > 15 {
		t.Error("the guide does not begin with a ping of at most 15 lines")
	}
}
