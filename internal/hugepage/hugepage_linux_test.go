package hugepage

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// A page past the end of a file faults as a refused huge page does.
func TestTouchOutlivesARefusedPage(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), "pages"))
	if err == nil {
		defer file.Close()
		err = file.Truncate(Size)
	}
	if err != nil {
		t.Fatal(err)
	}
	mem, err := unix.Mmap(int(file.Fd()), 0, 2*Size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(mem) }()
	if sound, refused := Touch(mem[:Size]), Touch(mem); !sound || refused {
		t.Errorf("Touch gave %v for a sound page and %v with a refused one", sound, refused)
	}
}
