package failover

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/testbed/cmdtest"
	"github.com/lnetgo/lnetgo/internal/testbed/testproc"
)

// period is prime, so a chunk in the wrong place cannot look right.
const period = 1048583

var pattern = sync.OnceValue(func() []byte {
	b := make([]byte, period)
	_, _ = rand.Read(b)
	return append(b, b...)
})

// contents returns a mebibyte of every stream, from an offset.
func contents(offset int64) []byte { return pattern()[offset%period:][:mebibyte] }

// A stream is an 'lnet send' to an 'lnet recv', with default settings. It goes on
// until finish, so that no fault can come too late however slow the machine is.
type stream struct {
	send, recv       *testproc.Process
	written, arrived atomic.Int64
	stopping         atomic.Bool
	checked          chan error
}

func startStream(t testing.TB, from, to cmdtest.User, nid string) *stream {
	t.Helper()
	s := &stream{checked: make(chan error, 1)}
	in, out := openPipe(t), openPipe(t)
	s.recv = to.Listen(t, "recv", "-o", out.Name())
	output, err := os.Open(out.Name())
	if err != nil {
		t.Fatal(err)
	}
	s.send = from.Start(t, "send", nid, in.Name())
	go s.feed(in)
	go func() {
		defer func() { _ = output.Close() }()
		s.checked <- s.check(output)
	}()
	s.advance(t, 1)
	_ = out.Close() // recv is now the only writer, so its end ends the data
	return s
}

// openPipe makes a FIFO from which a read takes as much as from a file.
func openPipe(t testing.TB) *os.File {
	t.Helper()
	path := filepath.Join(t.TempDir(), "fifo")
	if err := unix.Mkfifo(path, 0o600); err != nil {
		t.Fatal(err)
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, mebibyte)
	}
	if err != nil {
		t.Fatal(err)
	}
	f := os.NewFile(uintptr(fd), path)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func (s *stream) feed(in *os.File) {
	for err := error(nil); err == nil && !s.stopping.Load(); {
		var n int
		n, err = in.Write(contents(s.written.Load()))
		s.written.Add(int64(n))
	}
	_ = in.Close()
}

func (s *stream) check(output io.Reader) error {
	for buf := make([]byte, mebibyte); ; {
		n, err := output.Read(buf)
		if at := s.arrived.Load(); !bytes.Equal(buf[:n], contents(at)[:n]) {
			return fmt.Errorf("the %d bytes at %d are not those sent", n, at)
		}
		if s.arrived.Add(int64(n)); err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func (s *stream) await(t testing.TB, more int64, count func() int64) {
	t.Helper()
	awaitGrowth(t, more, count, s.send)
}

// awaitGrowth waits until count has grown by more, while p runs.
func awaitGrowth(t testing.TB, more int64, count func() int64, p *testproc.Process) {
	t.Helper()
	goal := count() + more
	testproc.Eventually(t, func() error {
		if !p.Running() {
			t.Fatalf("the program ended early: %s", p.Output())
		}
		if left := goal - count(); left > 0 {
			return fmt.Errorf("%d of %d bytes have yet to pass", left, more)
		}
		return nil
	})
}

// advance waits until recv has written that many more bytes.
func (s *stream) advance(t testing.TB, more int64) {
	t.Helper()
	s.await(t, more, s.arrived.Load)
}

// finish ends the input, and checks that all of it arrived.
func (s *stream) finish(t testing.TB) {
	t.Helper()
	s.stopping.Store(true)
	s.send.Succeed(t)
	s.recv.Succeed(t)
	if err := <-s.checked; err != nil {
		t.Error(err)
	} else if s.arrived.Load() != s.written.Load() {
		t.Errorf("%d of %d bytes arrived", s.arrived.Load(), s.written.Load())
	}
}
