package xfer

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"syscall"
)

// A draft is a regular file that has yet to take its name.
type draft struct {
	file        *os.File
	given, path string // as the user wrote it, and with its links followed
	temporary   string
	nameless    bool        // it gets the temporary name only on Commit
	replaced    *attributes // nil if the name is new
	warn        func(string)

	mu     sync.Mutex
	closed bool
}

func newDraft(given string, replaced fs.FileInfo, warn func(string)) (_ Output, err error) {
	d := &draft{given: given, path: followLinks(given), warn: warn}
	dir, name := filepath.Split(d.path)
	if name == "" {
		return nil, named("create", given, syscall.EISDIR)
	}
	if why := whyNotReplaceable(cmp.Or(dir, "."), d.path); why != "" {
		return nil, fmt.Errorf("%s cannot be replaced, since %s; name another file, or redirect standard output to write it in place", given, why)
	}
	mode := fs.FileMode(0o666)
	if replaced != nil {
		// This mode also masks the directory's default ACL, so the draft is private until Commit.
		mode, d.replaced = 0o600, readAttributes(d.path, replaced)
	}
	d.temporary = fmt.Sprintf("%s.lnet-recv-%016x", dir, rand.Uint64())
	d.file = createNameless(cmp.Or(dir, "."), mode)
	if d.nameless = d.file != nil; !d.nameless {
		if d.file, err = os.OpenFile(d.temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode); err != nil && replaced != nil {
			return nil, named("create a file beside", given, err)
		} else if err != nil {
			return nil, named("create", given, err)
		}
	}
	return d, nil
}

// inherit gives the draft the attributes of the file that it replaces.
func (d *draft) inherit() (losses []string) {
	if d.replaced == nil {
		return nil
	}
	// They may have changed during the wait. Those of a file that someone else has
	// put there meanwhile count for nothing.
	if now, err := os.Lstat(d.path); err == nil && os.SameFile(now, d.replaced.info) {
		d.replaced = readAttributes(d.path, now)
	}
	return d.replaced.apply(d.file)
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
	losses := d.inherit()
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
		for _, loss := range losses {
			d.warn(d.given + " " + loss)
		}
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
