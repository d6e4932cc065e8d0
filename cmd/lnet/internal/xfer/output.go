package xfer

import (
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"sync"
	"syscall"
)

// An Output is a Sink that its owner closes, committed or not.
type Output interface {
	Sink
	// Close discards what is not committed. It may overtake a Write or a Commit.
	Close() error
}

// Stream returns the Output that passes everything on to w as it comes. If w is a
// file, Commit flushes it to disk.
func Stream(w io.Writer) Output { return stream{w} }

type stream struct{ io.Writer }

func (s stream) Commit() error {
	file, ok := s.Writer.(*os.File)
	if !ok {
		return nil
	}
	if err := flush(file); err != nil {
		return err
	}
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
		flushName(followLinks(file.Name())) // the shell may have only just created it
	}
	return nil
}

func (stream) Close() error { return nil }

// Create returns the Output for path. A regular file appears there, or replaces
// the one there, only on Commit. What has no name to take is written in place: a
// device, a FIFO, or the descriptor of a deleted file. Commit tells warn of
// anything that a replaced file had and the new one lacks.
func Create(path string, warn func(string)) (Output, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return newDraft(path, nil, warn)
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
	return newDraft(path, info, warn)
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
