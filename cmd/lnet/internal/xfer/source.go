package xfer

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"
)

// Source is what Send sends.
type Source struct {
	io.Reader
	// Size is for the receiver's progress bar, and -1 if it is unknown.
	Size int64
	// ConnectTimeout bounds the first ping, and then the wait for an answer to
	// the offer. Zero means Options.Timeout.
	ConnectTimeout time.Duration
}

// FileSource returns the rest of file. A regular file may grow while it is read; if
// it shrinks or is rewritten, reading ends in an error.
func FileSource(file *os.File) (Source, error) {
	info, err := file.Stat()
	if err != nil {
		return Source{}, err
	} else if info.IsDir() {
		return Source{}, fmt.Errorf("%s is a directory; pipe it through tar", file.Name())
	}
	if at, _ := file.Seek(0, io.SeekCurrent); info.Mode().IsRegular() && info.Size() > at {
		return Source{Reader: &checkedFile{file, info, at}, Size: info.Size() - at}, nil
	}
	return Source{Reader: file, Size: -1}, nil
}

type checkedFile struct {
	file   *os.File
	before fs.FileInfo
	offset int64
}

func (f *checkedFile) Read(b []byte) (int, error) {
	n, err := f.file.Read(b)
	if f.offset += int64(n); err != io.EOF {
		return n, err
	}
	now, err := f.file.Stat()
	if err != nil {
		return n, err
	}
	// An early end alone proves nothing: the files of sysfs overstate their size.
	size, modified := f.before.Size(), !now.ModTime().Equal(f.before.ModTime())
	switch {
	case now.Size() < max(size, f.offset) && now.Size() != size, modified && f.offset < size:
		return n, fmt.Errorf("%s shrank while it was sent; it had %d bytes", f.file.Name(), max(size, f.offset))
	case modified && now.Size() == size:
		return n, fmt.Errorf("%s was modified while it was sent", f.file.Name())
	}
	return n, io.EOF
}
