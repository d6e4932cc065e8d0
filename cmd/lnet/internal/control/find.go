package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/lnetgo/lnetgo/wire"
)

const (
	// DirVariable names a directory for sockets, in place of the usual two.
	DirVariable = "LNET_RUNTIME_DIR"
	systemDir   = "/run/lnetgo"

	// staleAge keeps a socket that is bound, and about to listen, from being swept away.
	staleAge = time.Minute
)

// ErrNoNode means that no running node was found.
var ErrNoNode = errors.New("no node to control")

func socketDirs() []string {
	if dir := os.Getenv(DirVariable); dir != "" {
		return []string{dir}
	}
	return []string{systemDir, "/tmp/lnetgo-" + strconv.Itoa(os.Geteuid())}
}

// checkDir refuses a directory in which another user could have put a socket.
func checkDir(dir string) error {
	info, err := os.Lstat(dir)
	if err != nil {
		return err
	}
	if !info.IsDir() || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() || info.Mode()&0o022 != 0 {
		return fmt.Errorf("%s is not a directory that only this user can write", dir)
	}
	return nil
}

// namespace tells network namespaces apart. It is 0 where there are none.
func namespace() uint64 {
	if info, err := os.Stat("/proc/self/ns/net"); err == nil {
		return info.Sys().(*syscall.Stat_t).Ino
	}
	return 0
}

// NewSocketPath returns an unused path at which Find will see a node.
func NewSocketPath() (path string, err error) {
	for _, dir := range socketDirs() {
		if err = os.Mkdir(dir, 0o700); err == nil || errors.Is(err, fs.ErrExist) {
			err = checkDir(dir)
		}
		if err == nil {
			sweep(dir)
			// Containers that share the directory may share a process id too.
			return filepath.Join(dir, fmt.Sprintf("%x-%d-%04x.sock", namespace(), os.Getpid(), rand.N(1<<16))), nil
		}
	}
	return "", err
}

func socketsIn(dir string) (paths []string) {
	entries, _ := os.ReadDir(dir) // a directory that we cannot read has none for us
	for _, entry := range entries {
		if entry.Type() == fs.ModeSocket && strings.HasSuffix(entry.Name(), ".sock") {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}

// sweep removes the sockets of nodes that were killed.
func sweep(dir string) {
	for _, path := range socketsIn(dir) {
		if info, err := os.Lstat(path); err == nil && time.Since(info.ModTime()) > staleAge && isStale(path) {
			_ = os.Remove(path) // another node may be sweeping too
		}
	}
}

// identity is what a node says of itself. It is zero if the node did not answer.
type identity struct {
	PID    int
	NIDs   []wire.NID
	socket string
}

func (id identity) String() string {
	if id.PID == 0 {
		return id.socket + " (not answering)"
	}
	return fmt.Sprintf("%d %v", id.PID, id.NIDs)
}

// Find returns the socket of the node that name stands for: a path, a process id
// or one of the node's NIDs. An empty name is the only node in this network
// namespace, which also has the first claim on a NID.
func Find(ctx context.Context, name string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	pid, pidErr := strconv.Atoi(name)
	nid, nidErr := wire.ParseNID(name)
	if name != "" && pidErr != nil && nidErr != nil {
		return "", invalid("%q is not a NID, a process id or a path with a slash", name)
	}
	all := identifyAll(ctx)
	named := slices.DeleteFunc(slices.Clone(all), func(id identity) bool {
		return name != "" && (pidErr != nil || id.PID != pid) && (nidErr != nil || !slices.Contains(id.NIDs, nid))
	})
	near := slices.DeleteFunc(slices.Clone(named), func(id identity) bool {
		return !strings.HasPrefix(filepath.Base(id.socket), fmt.Sprintf("%x-", namespace()))
	})
	if len(near) > 0 || name == "" {
		named = near
	}
	switch {
	case len(named) == 1:
		return named[0].socket, nil
	case len(named) > 1:
		return "", invalid("several nodes are running; choose one with --node PID or --node NID:%s", listed(named))
	case len(all) > 0 && name == "":
		return "", fmt.Errorf("%w in this network namespace; choose another with --node PID:%s", ErrNoNode, listed(all))
	case len(all) > 0:
		return "", fmt.Errorf("%w: none is %s; these are running:%s", ErrNoNode, name, listed(all))
	}
	return "", fmt.Errorf("%w: this user runs no 'lnet serve' here (a kernel's LNet takes lnetctl)", ErrNoNode)
}

func listed(ids []identity) (text string) {
	for _, id := range ids {
		text += "\n  " + id.String()
	}
	return text
}

// identifyAll asks every node that this user can reach. One that is stopped holds
// it up for a few seconds.
func identifyAll(ctx context.Context) []identity {
	const patience = 5 * time.Second
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var ids []identity
	for _, dir := range socketDirs() {
		if dir == systemDir || checkDir(dir) == nil { // only root can make the former
			for _, path := range socketsIn(dir) {
				ids = append(ids, identity{socket: path})
			}
		}
	}
	var wg sync.WaitGroup
	for i := range ids {
		wg.Go(func() {
			if doc, err := Call(ctx, ids[i].socket, Request{Command: "identify", JSON: true}); errors.Is(err, ErrNoNode) {
				ids[i].socket = ""
			} else if err == nil {
				_ = json.Unmarshal(doc, &ids[i]) // else it counts as not answering
			}
		})
	}
	wg.Wait()
	return slices.DeleteFunc(ids, func(id identity) bool { return id.socket == "" })
}
