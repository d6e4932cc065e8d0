package rivals

import (
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/nstest"
	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

// BenchmarkSend moves a file of 2 GiB from the page cache to /dev/null in another
// namespace. The time runs from the sender's start until both programs have ended.
func BenchmarkSend(b *testing.B) {
	const size = 2 << 30
	lnet := testenv.Build(b, "./cmd/lnet")
	testenv.NeedTool(b, "socat")
	client, server := nstest.Pair(b)
	setCongestion(b, client, server)
	file, err := os.Create(filepath.Join(b.TempDir(), "data"))
	if err != nil {
		b.Fatal(err)
	}
	defer file.Close()
	if _, err := io.CopyBuffer(struct{ io.Writer }{file}, io.LimitReader(rand.NewChaCha8([32]byte{}), size), make([]byte, 1<<20)); err != nil {
		b.Fatal(err)
	}
	if err := file.Sync(); err != nil { // Otherwise it would be written back during a turn.
		b.Fatal(err)
	}

	transfer := func(receive, send string) func(*testing.B) float64 {
		return func(b *testing.B) float64 {
			receiver := server.Start(b, strings.Fields(receive)...)
			receiver.WaitFor(b, "listening")
			start := time.Now()
			client.Run(b, strings.Fields(send)...)
			receiver.Succeed(b)
			return size / time.Since(start).Seconds()
		}
	}
	contest{
		name: "2G", rival: "socat", measure: bandwidth, goal: 1,
		ours:   transfer(lnet+" recv --nid 10.0.0.2@tcp -o /dev/null", lnet+" send 10.0.0.2@tcp "+file.Name()),
		theirs: transfer("socat -d -d -u -b 1048576 TCP-LISTEN:5000,reuseaddr OPEN:/dev/null", "socat -u -b 1048576 OPEN:"+file.Name()+" TCP:10.0.0.2:5000"),
	}.run(b)
}
