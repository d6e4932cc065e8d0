package mem

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// A page past the end of a file faults as a refused huge page does.
func TestTouchOutlivesARefusedPage(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), "pages"))
	if err == nil {
		defer file.Close()
		err = file.Truncate(hugePage)
	}
	if err != nil {
		t.Fatal(err)
	}
	mem, err := unix.Mmap(int(file.Fd()), 0, 2*hugePage, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(mem) }()
	if sound, refused := touchHugePages(mem[:hugePage]), touchHugePages(mem); !sound || refused {
		t.Errorf("got %v for a sound page and %v with a refused one", sound, refused)
	}
}

func TestAllocPrefersTheNode(t *testing.T) {
	p, err := AllocResident(1, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	maps, err := os.ReadFile("/proc/self/numa_maps")
	if _, _, errno := unix.Syscall6(unix.SYS_MBIND, 0, 0, 0, 0, 0, 0); err != nil || errno != 0 {
		return // Without NUMA policies, it is enough that the allocation succeeded.
	}
	if want := fmt.Sprintf("%x prefer:0 ", address(p.Bytes())); !strings.Contains(string(maps), want) {
		t.Errorf("numa_maps lacks %q", want)
	}
}
