package xfer

import (
	"fmt"
	"io/fs"
	"os"
	"strings"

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

// whyNotReplaceable says why a file in dir could not be renamed to path, or
// returns "".
func whyNotReplaceable(dir, path string) string {
	var stat unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, dir, 0, 0, &stat) == nil && stat.Attributes&unix.STATX_ATTR_APPEND != 0 {
		return "its directory is append-only"
	}
	if own := mountID(path); own != "" && own != mountID(dir) {
		return "it is a mount point"
	}
	// Linux checks the right to remove a name before it finds that the name is not a
	// directory's, so this removes nothing and knows every rule and capability.
	if unix.Rmdir(path) == unix.EPERM {
		return "it is another user's in a sticky directory, or is otherwise protected"
	}
	return ""
}

// mountID returns "" if it cannot tell. Statx has the same only from Linux 5.8 on.
func mountID(path string) string {
	file, err := os.OpenFile(path, unix.O_PATH, 0)
	if err != nil {
		return ""
	}
	defer file.Close()
	info, _ := os.ReadFile(fmt.Sprintf("/proc/self/fdinfo/%d", file.Fd()))
	_, rest, _ := strings.Cut(string(info), "mnt_id:")
	id, _, _ := strings.Cut(rest, "\n")
	return id
}
