package vmtest

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/internal/testbed/vmtest/internal/protocol"
)

// kernelVariable picks a release, as uname -r prints it, among several.
const kernelVariable = "LNETGO_KERNEL"

// bootModules are in every guest. Soft-RoCE asks for crc32 by name, so its
// dependencies do not list it.
var bootModules = []string{
	"virtio_pci", "virtio_console", "virtio_net", "9pnet_virtio", "9p", "overlay",
	"crc32_generic", "rdma_rxe", "rdma_ucm",
}

// A kernel is an installed release.
type kernel string

func (k kernel) image() string     { return "/boot/vmlinuz-" + string(k) }
func (k kernel) moduleDir() string { return "/lib/modules/" + string(k) }

// findKernel returns the most recently built kernel that has Soft-RoCE.
func findKernel(t testing.TB) kernel {
	t.Helper()
	release := os.Getenv(kernelVariable)
	if release == "" {
		release = "*"
	}
	images, _ := filepath.Glob(kernel(release).image())
	var newest kernel
	var newestTime int64
	for _, image := range images {
		k := kernel(strings.TrimPrefix(image, kernel("").image()))
		rxe, _ := filepath.Glob(k.moduleDir() + "/kernel/drivers/infiniband/sw/rxe/rdma_rxe.ko*")
		if info, err := os.Stat(image); err == nil && rxe != nil && info.ModTime().Unix() >= newestTime {
			newest, newestTime = k, info.ModTime().Unix()
		}
	}
	if newest == "" {
		testenv.Missing(t, "a kernel %s with rdma_rxe, from Debian's linux-image-amd64", kernel(release).image())
	}
	return newest
}

// bootImage returns the kernel unpacked, which an emulated processor would
// take several seconds to do, or as it is if xz did not pack it.
func (k kernel) bootImage(t testing.TB) []byte {
	t.Helper()
	image := readFile(t, k.image())
	if start := bytes.Index(image, []byte("\xfd7zXZ\x00\x00")); start >= 0 {
		return unxz(t, image[start:])
	}
	return image
}

// initramfs returns an archive of the agent and the boot modules.
func (k kernel) initramfs(t testing.TB, agent []byte) []byte {
	t.Helper()
	var paths []string
	modprobe := exec.Command(testenv.NeedTool(t, "modprobe"),
		append([]string{"--set-version", string(k), "--show-depends", "--all"}, bootModules...)...)
	out, err := modprobe.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", modprobe, err, out)
	}
	for line := range strings.Lines(string(out)) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == "insmod" && !slices.Contains(paths, words[1]) {
			paths = append(paths, words[1])
		}
	}

	const directory, program = 0o040755, 0o100755
	var archive cpio
	archive.add("/init", program, agent)
	archive.add(protocol.ModuleDir, directory, nil)
	for i, path := range paths {
		module := readFile(t, path)
		if strings.HasSuffix(path, ".xz") {
			module = unxz(t, module)
		}
		archive.add(fmt.Sprintf("%s/%02d-%s", protocol.ModuleDir, i, filepath.Base(path)), program, module)
	}
	archive.add("TRAILER!!!", 0, nil)
	return archive.Bytes()
}

// cpio is an archive in the "newc" format.
type cpio struct{ bytes.Buffer }

func (c *cpio) add(name string, mode int, data []byte) {
	name = strings.TrimPrefix(name, "/") + "\x00"
	c.WriteString("070701")
	// inode, mode, uid, gid, links, time, size, four device numbers, name size, sum
	for _, field := range []int{0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name), 0} {
		fmt.Fprintf(c, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name), data} {
		c.Write(part)
		c.Write(make([]byte, -c.Len()&3))
	}
}

func unxz(t testing.TB, packed []byte) []byte {
	t.Helper()
	xz := exec.Command(testenv.NeedTool(t, "xz"), "--decompress", "--single-stream")
	xz.Stdin = bytes.NewReader(packed)
	out, err := xz.Output()
	if err != nil {
		t.Fatalf("xz: %v", err)
	}
	return out
}

func readFile(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return data
}
