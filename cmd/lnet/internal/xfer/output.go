package xfer

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"syscall"
)

// An Output is a Sink that its owner closes, committed or not.
type Output interface {
	Sink
	// Close discards what is not committed. It may overtake a Write or a Commit.
	Close() error
}

// Stream returns the Output that passes everything on to w as it comes.
func Stream(w io.Writer) Output { return stream{w} }

type stream struct{ io.Writer }

func (stream) Commit() error { return nil }
func (stream) Close() error  { return nil }

// Create returns the Output for path. A regular file appears there, or replaces
// the one there, only on Commit. What has no name to take is written in place: a
// device, a FIFO, or the descriptor of a deleted file.
func Create(path string) (Output, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return newDraft(path, nil)
	case err != nil:
		return nil, named("create", path, err)
	case info.Mode()&fs.ModeNamedPipe != 0:
		return &special{path: path}, nil // opening it waits for a reader
	}
	// This also refuses a directory, and a file that is not ours to overwrite.
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return &special{path: path, file: file}, nil
	}
	// A link in /dev/fd to a deleted file reads as a name that the file does not have.
	if atName, err := os.Stat(followLinks(path)); err != nil || !os.SameFile(info, atName) {
		if err := file.Truncate(0); err != nil {
			file.Close()
			return nil, err
		}
		return &special{path: path, file: file}, nil
	}
	file.Close()
	return newDraft(path, info)
}

// special is a file that is written in place.
type special struct {
	path string
	file *os.File // nil until a FIFO is first used
	mu   sync.Mutex
}

func (s *special) open() (file *os.File, err error) {
	if s.file == nil {
		if file, err = os.OpenFile(s.path, os.O_WRONLY, 0); err != nil {
			return nil, err
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.file = file
	}
	return s.file, nil
}

func (s *special) Write(b []byte) (int, error) {
	file, err := s.open()
	if err != nil {
		return 0, err
	}
	return file.Write(b)
}

func (s *special) Commit() error {
	file, err := s.open()
	if err != nil {
		return err
	}
	return cmp.Or(flush(file), file.Close())
}

func (s *special) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.file != nil {
		s.file.Close()
	}
	return nil
}

// flush is Sync, for a file that may be of a kind that has none.
func flush(file *os.File) error {
	err := file.Sync()
	for _, harmless := range []error{syscall.EINVAL, syscall.ENOTTY, syscall.ENODEV, errors.ErrUnsupported} {
		if errors.Is(err, harmless) {
			return nil
		}
	}
	return err
}

// A draft is a regular file that has yet to take its name.
type draft struct {
	file        *os.File
	given, path string // as the user wrote it, and with its links followed
	temporary   string
	nameless    bool // it gets the temporary name only on Commit

	mu     sync.Mutex
	closed bool
}

func newDraft(given string, replaced fs.FileInfo) (_ Output, err error) {
	d := &draft{given: given, path: followLinks(given)}
	dir, name := filepath.Split(d.path)
	if name == "" {
		return nil, named("create", given, syscall.EISDIR)
	}
	mode := fs.FileMode(0o666)
	if replaced != nil {
		mode = replaced.Mode().Perm()
	}
	d.temporary = fmt.Sprintf("%s.lnet-recv-%016x", dir, rand.Uint64())
	d.file = createNameless(cmp.Or(dir, "."), mode)
	if d.nameless = d.file != nil; !d.nameless {
		if d.file, err = os.OpenFile(d.temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode); err != nil {
			return nil, named("create", given, err)
		}
	}
	if replaced != nil { // as far as this user and this file system allow
		if owner, ok := replaced.Sys().(*syscall.Stat_t); ok {
			_ = d.file.Chown(int(owner.Uid), int(owner.Gid))
		}
		_ = d.file.Chmod(mode)
	}
	return d, nil
}

// followLinks returns the name that writing to path would create or change. It
// does not clean the name, since ".." after a link is not the link's directory.
func followLinks(path string) string {
	const maxLinks = 40
	for range maxLinks {
		target, err := os.Readlink(path)
		if err != nil {
			break
		}
		if dir, _ := filepath.Split(path); !filepath.IsAbs(target) {
			target = dir + target
		}
		path = target
	}
	return path
}

func (d *draft) Write(b []byte) (int, error) {
	n, err := d.file.Write(b)
	return n, named("write", d.given, err)
}

func (d *draft) Commit() error {
	err := flush(d.file)
	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil && d.closed {
		err = fs.ErrClosed
	}
	if err == nil && d.nameless {
		err = giveName(d.file, d.temporary)
	}
	if err = cmp.Or(err, d.file.Close()); err == nil {
		err = os.Rename(d.temporary, d.path)
	}
	if err == nil {
		flushName(d.path)
	}
	return named("write", d.given, err)
}

// flushName makes a new name outlast a crash, since the sender may now delete its
// copy. Not every directory that can be written can be opened, or flushed.
func flushName(path string) {
	name, _ := filepath.Split(path)
	if dir, err := os.Open(cmp.Or(name, ".")); err == nil {
		_ = dir.Sync()
		dir.Close()
	}
}

func (d *draft) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	d.file.Close()
	if err := os.Remove(d.temporary); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// named puts the user's name for a file in place of the temporary one.
func named(op, path string, err error) error {
	if err == nil {
		return nil
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	}
	return &fs.PathError{Op: op, Path: path, Err: err}
}
