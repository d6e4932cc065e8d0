package xfer

import (
	"encoding/binary"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

type user struct{ uid, gid int }

var (
	root, owner, ownersMate = user{0, 0}, user{2001, 2001}, user{2002, 2001}
	inGroup, listed, other  = user{2003, 3000}, user{2004, 2004}, user{2005, 2005}
)

// onOwnThread runs do on a thread that ends with it.
func onOwnThread(do func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		do()
	}()
	<-done
}

func (u user) do(do func()) {
	onOwnThread(func() {
		_, _ = unix.SetfsgidRetGid(u.gid)
		_, _ = unix.SetfsuidRetUid(u.uid)
		do()
	})
}

// readers has a letter for each of owner, ownersMate, inGroup, listed and other who can read.
func readers(path string) (letters string) {
	for i, u := range []user{owner, ownersMate, inGroup, listed, other} {
		u.do(func() {
			if _, err := os.ReadFile(path); err == nil {
				letters += "umglo"[i : i+1]
			}
		})
	}
	return letters
}

// setACL lets the owner and the user listed read and write, and nobody else.
func setACL(t *testing.T, path, name string) {
	t.Helper()
	acl := binary.LittleEndian.AppendUint32(nil, 2)
	for _, e := range [][3]int{{0x01, 7, -1}, {0x02, 6, listed.uid}, {0x04, 0, -1}, {0x10, 6, -1}, {0x20, 0, -1}} {
		acl = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(acl, uint32(e[0]|e[1]<<16)), uint32(e[2]))
	}
	if err := unix.Setxattr(path, name, acl, 0); err != nil {
		testenv.Missing(t, "no ACLs here: %v", err)
	}
}

// oldFile returns a file of owner's, with inGroup's group, in a directory open to all.
func oldFile(t *testing.T, mode fs.FileMode) string {
	testenv.NeedRoot(t)
	dir, err := os.MkdirTemp("/tmp", "xfer")
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	must(t, os.Chmod(dir, 0o777))
	path := filepath.Join(dir, "file")
	must(t, os.WriteFile(path, []byte("old"), 0))
	must(t, os.Chown(path, owner.uid, inGroup.gid))
	must(t, os.Chmod(path, mode))
	return path
}

func TestReplacingGivesNobodyAccess(t *testing.T) {
	withACL := func(t *testing.T, path string) { setACL(t, path, posixACL) }
	for name, c := range map[string]struct {
		by               user
		mode             fs.FileMode
		before, during   func(*testing.T, string)
		readers, warning string
	}{
		"plain":            {by: root, mode: 0o640, readers: "ug"},
		"ACL":              {by: root, mode: 0o600, before: withACL, readers: "ul"},
		"default ACL":      {by: root, mode: 0o640, before: func(t *testing.T, path string) { setACL(t, filepath.Dir(path), "system.posix_acl_default") }, readers: "ug"},
		"foreign group":    {by: owner, mode: 0o640, readers: "u", warning: "its group 3000"},
		"denied group":     {by: owner, mode: 0o604, readers: "u", warning: "its group 3000"},
		"public":           {by: owner, mode: 0o664, readers: "umglo", warning: "its group 3000"},
		"ACL and group":    {by: owner, mode: 0o600, before: withACL, readers: "u", warning: "only its owner"},
		"foreign owner":    {by: inGroup, mode: 0o660, readers: "g", warning: "its owner 2001"},
		"setuid":           {by: root, mode: 0o750 | fs.ModeSetuid | fs.ModeSetgid, readers: "ug", warning: "set-user-ID"},
		"hard link":        {by: root, mode: 0o600, before: func(t *testing.T, path string) { must(t, os.Link(path, path+"2")) }, readers: "u", warning: "hard links"},
		"closed meanwhile": {by: root, mode: 0o644, during: func(t *testing.T, path string) { must(t, os.Chmod(path, 0o600)) }, readers: "u"},
	} {
		t.Run(name, func(t *testing.T) {
			path := oldFile(t, c.mode)
			if c.before != nil {
				c.before(t, path)
			}
			var output Output
			var warnings string
			var err error
			c.by.do(func() { output, err = Create(path, func(text string) { warnings += text }) })
			must(t, err)
			defer output.Close()
			_, err = io.WriteString(output, "new")
			must(t, err)
			if info, _ := output.(*draft).file.Stat(); info.Mode()&0o77 != 0 {
				t.Errorf("the draft has the mode %v", info.Mode())
			}
			if c.during != nil {
				c.during(t, path)
			}
			c.by.do(func() { err = output.Commit() })
			must(t, err)
			wantFile(t, path, "new")
			if got := readers(path); got != c.readers || !strings.Contains(warnings, c.warning) || c.warning == "" && warnings != "" {
				t.Errorf("%q can read it, want %q; the warnings are %q", got, c.readers, warnings)
			}
			if info, _ := os.Stat(path); info.Mode()&^fs.ModePerm != 0 {
				t.Errorf("the mode is %v", info.Mode())
			}
		})
	}
}

func TestReplacingKeepsExtendedAttributes(t *testing.T) {
	path := oldFile(t, 0o755)
	netBindService := append([]byte{0, 0, 0, 2, 0, 4}, make([]byte, 14)...)
	must(t, unix.Setxattr(path, "security.capability", netBindService, 0))
	must(t, unix.Setxattr(path, "user.origin", []byte("run 7"), 0))
	must(t, drafted(t, path, "new").Commit())
	value := make([]byte, 64)
	if n, err := unix.Getxattr(path, "user.origin", value); err != nil || string(value[:n]) != "run 7" {
		t.Errorf("user.origin is %q, %v", value, err)
	}
	if _, err := unix.Getxattr(path, "security.capability", value); err == nil {
		t.Error("the new data has the old file's capabilities")
	}
}

func TestWhatCannotBeReplacedIsRefusedAtOnce(t *testing.T) {
	path := oldFile(t, 0o666)
	var err error
	must(t, os.Chmod(filepath.Dir(path), 0o755))
	other.do(func() { _, err = Create(path, nil) })
	wantError(t, err, "create a file beside")

	must(t, os.Chmod(filepath.Dir(path), 0o777|fs.ModeSticky))
	other.do(func() { _, err = Create(path, nil) })
	wantError(t, err, "sticky directory")

	source := oldFile(t, 0o666)
	onOwnThread(func() {
		if err = unix.Unshare(unix.CLONE_NEWNS); err == nil && unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") == nil {
			if err = unix.Mount(source, path, "", unix.MS_BIND, ""); err == nil {
				_, err = Create(path, nil)
				_ = unix.Unmount(path, 0)
			}
		}
	})
	wantError(t, err, "mount point")
	wantFile(t, path, "old")
}

func TestStreamFlushesAFile(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), "file"))
	must(t, err)
	must(t, Stream(file).Commit())
	file.Close()
	wantError(t, Stream(file).Commit(), "sync")

	r, w, err := os.Pipe()
	must(t, err)
	defer r.Close()
	defer w.Close()
	must(t, Stream(w).Commit())
}

func TestSourceThatChanges(t *testing.T) {
	read := func(path string, change func()) error {
		file, err := os.Open(path)
		must(t, err)
		defer file.Close()
		source, err := FileSource(file)
		must(t, err)
		_, err = source.Read(make([]byte, 1))
		must(t, err)
		change()
		_, err = io.ReadAll(source)
		return err
	}
	path := filepath.Join(t.TempDir(), "file")
	for after, want := range map[string]string{"": "shrank", "12": "shrank", "abcd": "modified", "123456": ""} {
		must(t, os.WriteFile(path, []byte("1234"), 0o600))
		must(t, os.Chtimes(path, time.Time{}, time.Unix(1, 0)))
		if err := read(path, func() { must(t, os.WriteFile(path, []byte(after), 0)) }); want == "" {
			must(t, err)
		} else {
			wantError(t, err, want)
		}
	}
	must(t, read("/sys/devices/system/cpu/online", func() {}))
}
