package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lnetgo/lnetgo/internal/testbed/vmtest/internal/protocol"
)

// boot does the work that the snapshot saves, and opens the port to the host.
func boot() (*os.File, error) {
	if err := mountAll(mount{"devtmpfs", "/dev", "devtmpfs", ""}); err != nil {
		return nil, err
	}
	modules, err := filepath.Glob(protocol.ModuleDir + "/*")
	if err != nil {
		return nil, err
	}
	for _, path := range modules {
		image, err := os.ReadFile(path)
		if err == nil {
			err = errors.Join(unix.InitModule(image, ""), os.Remove(path))
		}
		if err != nil {
			return nil, fmt.Errorf("load %s: %w", path, err)
		}
	}
	// The port appears some time after its driver.
	for ; ; time.Sleep(20 * time.Millisecond) {
		if ports, _ := filepath.Glob("/dev/vport*"); len(ports) > 0 {
			return os.OpenFile(ports[0], os.O_RDWR, 0)
		}
	}
}

func resume(r *protocol.Resume) error {
	now := unix.NsecToTimeval(r.Now.UnixNano())
	return errors.Join(
		unix.Settimeofday(&now),
		unix.Sethostname([]byte(r.Name)),
		reseed(r.Entropy),
		enterHostFiles(),
	)
}

// reseed keeps the copies of one snapshot from drawing the same numbers.
func reseed(entropy []byte) error {
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = random.Write(entropy)
	return errors.Join(err, unix.IoctlSetInt(int(random.Fd()), unix.RNDRESEEDCRNG, 0), random.Close())
}

// enterHostFiles makes the host's files the root, under a layer of memory that
// takes the changes. QEMU cannot save a guest that has the share mounted.
func enterHostFiles() error {
	err := mountAll(
		mount{protocol.RootTag, "/host", "9p", "trans=virtio,version=9p2000.L,cache=loose,msize=512000,access=any"},
		mount{"tmpfs", "/memory", "tmpfs", "size=75%"},
	)
	if err != nil {
		return err
	}
	if err := errors.Join(os.Mkdir("/memory/upper", 0o755), os.Mkdir("/memory/work", 0o755)); err != nil {
		return err
	}
	err = mountAll(
		mount{"overlay", "/root", "overlay", "lowerdir=/host,upperdir=/memory/upper,workdir=/memory/work"},
		mount{"proc", "/root/proc", "proc", ""},
		mount{"sysfs", "/root/sys", "sysfs", ""},
		mount{"debugfs", "/root/sys/kernel/debug", "debugfs", ""},
		mount{"devtmpfs", "/root/dev", "devtmpfs", ""},
		mount{"tmpfs", "/root/dev/shm", "tmpfs", ""},
		mount{"tmpfs", "/root/run", "tmpfs", "mode=755"},
	)
	if err != nil {
		return err
	}
	if err := os.Chdir("/root"); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return fmt.Errorf("move the root: %w", err)
	}
	return errors.Join(unix.Chroot("."), os.Symlink("/proc/self/fd", "/dev/fd"))
}

type mount struct{ source, target, kind, options string }

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.kind, 0, m.options); err != nil {
			return fmt.Errorf("mount %s: %w", m.target, err)
		}
	}
	return nil
}
