package xfer

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/escape"
)

const (
	posixACL = "system.posix_acl_access"
	// maxXattrSize is Linux's limit on one value, and on the list of names.
	maxXattrSize = 64 << 10
)

// boundToContents lists the extended attributes that vouch for the old data or
// describe the old inode. New data must not get them.
var boundToContents = []string{"security.capability", "security.ima", "security.evm", "trusted.lma", "trusted.link", "trusted.som"}

// attributes are the owner, group, mode and extended attributes of a file. Its ACL
// is among the last.
type attributes struct {
	info   fs.FileInfo
	xattrs []xattr
	// unlisted reports that the file may have extended attributes that we cannot see.
	unlisted bool
}

type xattr struct {
	name  string
	value []byte
	err   error // of reading it
}

func (x xattr) isACL() bool {
	return strings.HasPrefix(x.name, "system.") && strings.Contains(x.name, "acl")
}

func (x xattr) copyTo(fd int) error {
	if x.err != nil {
		return x.err
	}
	// A security module may forbid even setting the label that the file has already.
	has := make([]byte, maxXattrSize)
	if n, err := unix.Fgetxattr(fd, x.name, has); err == nil && !x.isACL() && bytes.Equal(has[:n], x.value) {
		return nil
	}
	return unix.Fsetxattr(fd, x.name, x.value, 0)
}

func readAttributes(path string, info fs.FileInfo) *attributes {
	a, buffer := &attributes{info: info}, make([]byte, maxXattrSize)
	n, err := unix.Llistxattr(path, buffer)
	if err != nil {
		a.unlisted = err != unix.ENOTSUP
		return a
	}
	for name := range strings.SplitSeq(string(buffer[:n]), "\x00") {
		if name != "" && !slices.Contains(boundToContents, name) {
			size, err := unix.Lgetxattr(path, name, buffer)
			a.xattrs = append(a.xattrs, xattr{name, slices.Clone(buffer[:max(size, 0)]), err})
		}
	}
	return a
}

// apply gives the attributes to a file that only we can open, and says what it could
// not keep. At no step can anyone open it who could not open the old file.
func (a *attributes) apply(file *os.File) (losses []string) {
	lose := func(format string, args ...any) { losses = append(losses, fmt.Sprintf(format, args...)) }
	old, fd := a.info.Sys().(*syscall.Stat_t), int(file.Fd())
	_ = file.Chown(-1, int(old.Gid)) // the result is read back, since some file systems only pretend
	var now unix.Stat_t
	sameGroup := unix.Fstat(fd, &now) == nil && now.Gid == old.Gid
	if !sameGroup {
		lose("could not keep its group %d", old.Gid)
	}

	var acls []xattr
	private := a.unlisted
	for _, x := range a.xattrs {
		if x.isACL() {
			acls = append(acls, x)
		} else if err := x.copyTo(fd); err != nil {
			lose("could not keep its attribute %s: %v", escape.Quote(x.name), err)
			private = private || strings.HasPrefix(x.name, "security.")
		}
	}
	if private || !a.grant(file, acls, sameGroup) {
		_ = file.Chmod(a.info.Mode().Perm() & 0o700) // if this fails, it is still 0600
		lose("could not keep its access rules, so only its owner has access")
	}

	_ = file.Chown(int(old.Uid), -1)
	if unix.Fstat(fd, &now) != nil || now.Uid != old.Uid {
		lose("could not keep its owner %d", old.Uid)
	}
	if a.info.Mode()&(fs.ModeSetuid|fs.ModeSetgid) != 0 {
		lose("has lost its set-user-ID and set-group-ID bits, which new data never gets")
	}
	if old.Nlink > 1 {
		lose("had other hard links, which keep the old data")
	}
	return losses
}

// grant opens file to those who had access to the old one, and reports whether it could.
func (a *attributes) grant(file *os.File, acls []xattr, sameGroup bool) bool {
	fd := int(file.Fd())
	if len(acls) > 0 { // an ACL sets the mode too
		return sameGroup && !slices.ContainsFunc(acls, func(x xattr) bool { return x.copyTo(fd) != nil })
	}
	// Chmod would bring an ACL that the file has inherited from its directory into force.
	if _, err := unix.Fgetxattr(fd, posixACL, nil); err == nil && unix.Fremovexattr(fd, posixACL) != nil {
		return false
	}
	mode := a.info.Mode() & (fs.ModePerm | fs.ModeSticky)
	if !sameGroup { // users move between "group" and "other", so each gets only what both had
		both := mode & (mode >> 3) & 0o7
		mode = mode&^0o77 | both<<3 | both
	}
	return file.Chmod(mode) == nil
}
