package control

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/config"
)

const (
	maxRequestSize = 2 * config.MaxFileSize // for an import
	maxClients     = 16
	// clientPatience bounds the wait for a request, and for the answer to be read.
	clientPatience = 10 * time.Second
	acceptPause    = 100 * time.Millisecond
)

// reply is the first line of an answer.
type reply struct {
	Error  string   `json:",omitzero"`
	Causes []string `json:",omitzero"`
	Length int      // of the document that follows
}

// Listen makes a socket at path that only this user can open. It takes the place
// of one that a dead process left, and of nothing else.
func Listen(path string) (net.Listener, error) {
	if isStale(path) {
		_ = os.Remove(path) // if this fails, so does the rest
	}
	// On Linux the mode of the descriptor becomes that of the file, with no gap.
	lc := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) error {
		return c.Control(func(fd uintptr) { _ = syscall.Fchmod(int(fd), 0o600) })
	}}
	listener, err := lc.Listen(context.Background(), "unix", fileName(path))
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil {
		listener.Close()
		return nil, err
	}
	return listener, nil
}

// fileName keeps a path out of the abstract namespace, which has no permissions.
func fileName(path string) string {
	if path == "" || path[0] == '@' {
		return "./" + path
	}
	return path
}

func isStale(path string) bool {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return false
	}
	conn, err := net.Dial("unix", fileName(path))
	if err == nil {
		conn.Close()
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}

// Serve answers requests until ctx ends, and then closes the listener.
func (c *Controller) Serve(ctx context.Context, listener net.Listener) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() {
		<-ctx.Done()
		listener.Close()
	})
	for slots := make(chan struct{}, maxClients); ctx.Err() == nil; {
		conn, err := listener.Accept()
		if err != nil { // as when descriptors have run out
			select {
			case <-ctx.Done():
			case <-time.After(acceptPause):
			}
			continue
		}
		slots <- struct{}{}
		wg.Go(func() {
			c.serveConn(ctx, conn)
			<-slots
		})
	}
}

func (c *Controller) serveConn(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	_ = conn.SetReadDeadline(time.Now().Add(clientPatience))
	doc, err := c.answer(ctx, conn)
	head := reply{Length: len(doc)}
	if err != nil {
		head.Error = err.Error()
		for name, cause := range causes {
			if errors.Is(err, cause) {
				head.Causes = append(head.Causes, name)
			}
		}
	}
	_ = conn.SetWriteDeadline(time.Now().Add(clientPatience))
	if json.NewEncoder(conn).Encode(head) == nil {
		_, _ = conn.Write(doc) // the client notices if it is cut off
	}
}

func (c *Controller) answer(ctx context.Context, from io.Reader) ([]byte, error) {
	line, err := bufio.NewReader(io.LimitReader(from, maxRequestSize)).ReadBytes('\n')
	if err != nil {
		return nil, invalid("a request is one line of at most %d bytes", maxRequestSize)
	}
	var r Request
	decoder := json.NewDecoder(bytes.NewReader(line))
	decoder.DisallowUnknownFields() // a newer program's flag must not be ignored
	if err := decoder.Decode(&r); err != nil {
		return nil, invalid("the node cannot read the request, and may be of an older release: %v", err)
	} else if r.Version != version {
		return nil, invalid("the node speaks version %d of the control protocol, not %d", version, r.Version)
	}
	return c.Do(ctx, &r)
}

// Call has the node at the socket carry out r, and returns the document.
func Call(ctx context.Context, socket string, r Request) ([]byte, error) {
	r.Version = version
	line, err := json.Marshal(r)
	if err != nil {
		return nil, err
	} else if len(line) >= maxRequestSize {
		return nil, invalid("the request is longer than %d bytes", maxRequestSize)
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", fileName(socket))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNoNode, err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	head, doc, err := exchange(conn, append(line, '\n'))
	if err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return nil, fmt.Errorf("no answer from the node at %s: %w", socket, err)
	} else if head.Error == "" {
		return doc, nil
	}
	var matches []error
	for _, name := range head.Causes {
		matches = append(matches, causes[name])
	}
	return nil, &failure{head.Error, errors.Join(matches...)}
}

func exchange(conn net.Conn, request []byte) (head reply, doc []byte, err error) {
	if _, err = conn.Write(request); err != nil {
		return head, nil, err
	}
	answer, err := io.ReadAll(conn)
	line, doc, _ := bytes.Cut(answer, []byte{'\n'})
	if err == nil && (json.Unmarshal(line, &head) != nil || len(doc) != head.Length) {
		err = io.ErrUnexpectedEOF
	}
	return head, doc, err
}
