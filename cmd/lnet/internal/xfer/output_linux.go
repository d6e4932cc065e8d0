package xfer

import (
	"fmt"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// createNameless returns a file in dir that not even SIGKILL leaves behind, or nil
// if the file system has no such thing.
func createNameless(dir string, mode fs.FileMode) *os.File {
	file, err := os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, mode)
	if err != nil {
		return nil
	}
	if _, err := os.Stat(procName(file)); err != nil {
		file.Close()
		return nil
	}
	return file
}

func giveName(file *os.File, name string) error {
	return unix.Linkat(unix.AT_FDCWD, procName(file), unix.AT_FDCWD, name, unix.AT_SYMLINK_FOLLOW)
}

func procName(file *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", file.Fd()) }
