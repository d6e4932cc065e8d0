package control

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/transport"
	"github.com/lnetgo/lnetgo/wire"
)

// socketDir is shorter than t.TempDir, which may not fit in a socket's address.
func socketDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "lnet")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { os.RemoveAll(dir) })
	t.Setenv(DirVariable, dir)
	return dir
}

func mustListen(t *testing.T, path string) net.Listener {
	t.Helper()
	listener, err := Listen(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	return listener
}

// abandon leaves a socket behind, as a process that is killed does.
func abandon(listener net.Listener) {
	listener.(*net.UnixListener).SetUnlinkOnClose(false)
	listener.Close()
}

func TestCallsOverTheSocket(t *testing.T) {
	socketDir(t)
	path, err := NewSocketPath()
	if err != nil {
		t.Fatal(err)
	}
	r, listener, served := newRig(t), mustListen(t, path), make(chan struct{})
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	go func() {
		r.Serve(ctx, listener)
		close(served)
	}()
	dial := func() net.Conn {
		conn, err := net.Dial("unix", path)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { conn.Close() })
		return conn
	}
	dial() // a client that says nothing holds up neither others nor the end

	if found, err := Find(ctx, "10.0.0.1@tcp"); found != path {
		t.Errorf("found %q, %v", found, err)
	}
	if _, err := Call(ctx, path, Request{Command: "peer del", NID: wire.MustParseNID("10.0.0.9@tcp")}); !errors.Is(err, transport.ErrNotFound) || errors.Is(err, transport.ErrInvalid) {
		t.Errorf("the cause did not cross the socket: %v", err)
	}
	endless := dial()
	_, _ = endless.Write(make([]byte, maxRequestSize))
	if answer, _ := io.ReadAll(endless); !strings.Contains(string(answer), "at most 33554432 bytes") {
		t.Errorf("a request without end got %q", answer)
	}
	stop()
	<-served
	if _, err := Call(t.Context(), path, Request{Command: "net show"}); !errors.Is(err, ErrNoNode) {
		t.Errorf("after the end: %v", err)
	}
}

func TestCallNoticesAnAnswerThatIsCutOffOrLate(t *testing.T) {
	path := filepath.Join(socketDir(t), "a.sock")
	listener := mustListen(t, path)
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = conn.Read(make([]byte, maxRequestSize))
			_, _ = io.WriteString(conn, `{"Length": 100}`+"\nnet:\n")
			conn.Close()
		}
	}()
	if _, err := Call(t.Context(), path, Request{}); !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("cut off: %v", err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := Call(ctx, path, Request{}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("late: %v", err)
	}
}

func TestListenReplacesOnlyADeadSocket(t *testing.T) {
	dir := socketDir(t)
	socket, file := filepath.Join(dir, "a.sock"), filepath.Join(dir, "notes")
	if err := os.WriteFile(file, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	live := mustListen(t, socket)
	for _, path := range []string{socket, file} {
		if _, err := Listen(path); err == nil {
			t.Errorf("it took the place of %s", path)
		}
	}
	abandon(live)
	abandon(mustListen(t, socket))

	old := time.Now().Add(-2 * staleAge)
	if err := errors.Join(os.Chtimes(socket, old, old), os.Chtimes(file, old, old)); err != nil {
		t.Fatal(err)
	}
	_, err := NewSocketPath()
	if left, _ := os.ReadDir(dir); err != nil || len(left) != 1 || left[0].Name() != "notes" {
		t.Errorf("the sweep left %v, %v", left, err)
	}
}

func TestADirectoryThatOthersCanWriteIsNotUsed(t *testing.T) {
	dir := socketDir(t)
	mustListen(t, filepath.Join(dir, "planted.sock"))
	if err := os.Chmod(dir, 0o777); err != nil {
		t.Fatal(err)
	}
	if path, err := NewSocketPath(); err == nil {
		t.Errorf("it chose %s", path)
	}
	if _, err := Find(t.Context(), ""); !errors.Is(err, ErrNoNode) || strings.Contains(err.Error(), "planted") {
		t.Errorf("Find: %v", err)
	}
}
