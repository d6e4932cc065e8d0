//go:build linux && (amd64 || arm64)

package kernel

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/hostnet"
	"github.com/lnetgo/lnetgo/rdma/internal/abi"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

const nodeDir = "/dev/infiniband"

// Linux is the running kernel.
type Linux struct{}

// Devices implements Kernel.
func (Linux) Devices() ([]Device, error) {
	devices, err := ReadSysfs(hostnet.Sysfs)
	if len(devices) > 0 {
		refine(devices)
	}
	return devices, err
}

// Open implements Kernel.
func (Linux) Open(d Device) (File, error) {
	if d.Uverbs == "" {
		return nil, &verbs.HostError{Kind: verbs.ErrNoDevice,
			Detail: d.Name + " has no node in " + nodeDir, Cure: "run 'modprobe ib_uverbs'"}
	}
	fd, err := openNode(d.Uverbs, 0, "ib_uverbs")
	if err != nil {
		return nil, err
	}
	return file(fd), nil
}

// OpenCM implements Kernel.
func (Linux) OpenCM() (CM, error) {
	fd, err := openNode("rdma_cm", unix.O_NONBLOCK, "rdma_ucm")
	if errors.Is(err, verbs.ErrNoDevice) {
		if devices, _ := ReadSysfs(hostnet.Sysfs); len(devices) == 0 {
			return nil, verbs.NoDevices()
		}
		loadCM()
		fd, err = openNode("rdma_cm", unix.O_NONBLOCK, "rdma_ucm")
	}
	if err != nil {
		return nil, err
	}
	f := os.NewFile(uintptr(fd), "rdma_cm")
	raw, err := f.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return &cmFile{f, raw}, nil
}

func openNode(name string, flags int, module string) (int, error) {
	path := filepath.Join(nodeDir, name)
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC|flags, 0)
	switch err {
	case nil:
		return fd, nil
	case unix.ENOENT, unix.ENODEV, unix.ENXIO:
		return -1, &verbs.HostError{Kind: verbs.ErrNoDevice, Detail: path + " is missing",
			Cure: fmt.Sprintf("run 'modprobe %s', and give a container the nodes in %s", module, nodeDir)}
	case unix.EACCES, unix.EPERM:
		return -1, &verbs.HostError{Kind: verbs.ErrPrivilege, Detail: "cannot open " + path,
			Cure: "make it readable and writable (it is normally mode 0666), and allow it in a container"}
	}
	return -1, &os.PathError{Op: "open", Path: path, Err: err}
}

// MemlockLimit implements Kernel.
func (Linux) MemlockLimit() uint64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || mayLockAnything() {
		return Unlimited
	}
	return limit.Cur
}

// PinnedBytes implements Kernel.
func (Linux) PinnedBytes() (uint64, bool) {
	var kib uint64
	_, rest, _ := strings.Cut(hostnet.Attribute("/proc/self/status"), "\nVmPin:")
	_, err := fmt.Sscan(rest, &kib)
	return kib << 10, err == nil
}

// mayLockAnything reports CAP_IPC_LOCK in the first user namespace, the only
// one in which it lifts the limit.
func mayLockAnything() bool {
	const firstUserNamespace = 0xEFFFFFFD // its fixed inode number
	var ns unix.Stat_t
	if unix.Stat("/proc/self/ns/user", &ns) == nil && ns.Ino != firstUserNamespace {
		return false
	}
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}

// A file stays out of Go's poller: nothing is ever read from it.
type file int

func (f file) Ioctl(call []byte) error {
	for {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(f), abi.Ioctl, uintptr(unsafe.Pointer(&call[0])))
		switch errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return errno
		}
	}
}

func (f file) BriefIoctl(call []byte) error {
	switch _, _, errno := unix.RawSyscall(unix.SYS_IOCTL, uintptr(f), abi.Ioctl, uintptr(unsafe.Pointer(&call[0]))); errno {
	case 0:
		return nil
	case unix.EINTR:
		return f.Ioctl(call)
	default:
		return errno
	}
}

func (f file) Write(command []byte) error {
	for {
		if _, err := unix.Write(int(f), command); err != unix.EINTR {
			return err
		}
	}
}

func (f file) Map(offset int64, size int, writeOnly bool) (Mapping, error) {
	prot := unix.PROT_WRITE
	if !writeOnly {
		prot |= unix.PROT_READ
	}
	b, err := unix.Mmap(int(f), offset, size, prot, unix.MAP_SHARED)
	return Mapping{Bytes: b, Unmap: func() error { return unix.Munmap(b) }}, err
}

func (f file) Close() error { return unix.Close(int(f)) }

// A cmFile signals readability, yet an event is fetched by writing, so
// os.File's own Write, which would wait for writability, is of no use.
type cmFile struct {
	*os.File
	raw syscall.RawConn
}

func (c *cmFile) Write(command []byte) (err error) {
	if c.raw.Control(func(fd uintptr) { err = file(fd).Write(command) }) != nil {
		return verbs.ErrClosed
	}
	return err
}

func (c *cmFile) Await(command []byte) (err error) {
	if c.raw.Read(func(fd uintptr) bool {
		err = file(fd).Write(command)
		return err != unix.EAGAIN
	}) != nil {
		return verbs.ErrClosed
	}
	return err
}
