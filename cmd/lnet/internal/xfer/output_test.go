package xfer

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func drafted(t *testing.T, path, text string) Output {
	t.Helper()
	output, err := Create(path, func(string) {})
	must(t, err)
	t.Cleanup(func() { output.Close() })
	_, err = output.Write([]byte(text))
	must(t, err)
	return output
}

func wantFile(t *testing.T, path, text string) {
	t.Helper()
	if got, err := os.ReadFile(path); string(got) != text || err != nil {
		t.Errorf("%s has %q, %v; want %q", path, got, err, text)
	}
}

func TestOutputAppearsOnCommit(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "file")
	must(t, os.WriteFile(path, []byte("old"), 0o600))

	discarded := drafted(t, path, "discarded")
	must(t, discarded.Close())
	if discarded.Commit() == nil {
		t.Error("a closed output was committed")
	}
	kept := drafted(t, path, "new")
	wantFile(t, path, "old")
	must(t, kept.Commit())
	must(t, kept.Close())
	wantFile(t, path, "new")
	if info, _ := os.Stat(path); info.Mode() != 0o600 {
		t.Errorf("the mode became %v", info.Mode())
	}
	if entries, _ := os.ReadDir(dir); len(entries) != 1 {
		t.Errorf("the directory holds %v", entries)
	}
}

func TestOutputFollowsLinks(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, os.Mkdir("dir", 0o777))
	must(t, os.Symlink("../file", "dir/link"))
	for _, text := range []string{"through a dangling link", "through a sound one"} {
		must(t, drafted(t, "dir/link", text).Commit())
		wantFile(t, "file", text)
	}
}

func TestOutputInPlace(t *testing.T) {
	must(t, drafted(t, os.DevNull, "data").Commit())

	fifo := filepath.Join(t.TempDir(), "fifo")
	must(t, syscall.Mkfifo(fifo, 0o600))
	output, err := Create(fifo, nil) // with no reader yet
	must(t, err)
	read := make(chan struct{})
	go func() {
		wantFile(t, fifo, "data")
		close(read)
	}()
	_, err = output.Write([]byte("data"))
	must(t, err)
	must(t, output.Commit())
	<-read
	if info, _ := os.Stat(fifo); info.Mode().Type() != fs.ModeNamedPipe {
		t.Errorf("the FIFO became %v", info.Mode())
	}
}

func TestOutputToADescriptorOfADeletedFile(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has such links")
	}
	dir := t.TempDir()
	file, err := os.Create(filepath.Join(dir, "file"))
	must(t, err)
	defer file.Close()
	_, err = file.WriteString("longer than the data")
	must(t, err)
	must(t, os.Remove(file.Name()))

	path := fmt.Sprint("/dev/fd/", file.Fd())
	must(t, drafted(t, path, "data").Commit())
	wantFile(t, path, "data")
	if entries, _ := os.ReadDir(dir); len(entries) != 0 {
		t.Errorf("the directory holds %v", entries)
	}
}

func TestOutputRefused(t *testing.T) {
	dir := t.TempDir()
	for path, text := range map[string]string{
		dir: "is a directory", dir + "/new/": "is a directory", dir + "/no/file": dir + "/no/file: no such file", "": "is a directory",
	} {
		_, err := Create(path, func(string) {})
		wantError(t, err, text)
	}
}
