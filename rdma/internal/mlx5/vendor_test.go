//go:build linux && (amd64 || arm64)

package mlx5_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
	"github.com/lnetgo/lnetgo/rdma/internal/mlx5/mlx5test"
	"github.com/lnetgo/lnetgo/rdma/internal/uverbs"
	"github.com/lnetgo/lnetgo/rdma/internal/verbs"
)

// plainDoorbells turns off the two features of libmlx5 that we do without:
// writing whole entries to the register, and receiving into completions.
var plainDoorbells = []string{"MLX5_SHUT_UP_BF=1", "MLX5_SCATTER_TO_CQE=0"}

// A vendorProgram is testdata/driver.c, compiled, and a sysfs tree with one ConnectX-5.
type vendorProgram struct{ path, sysfs string }

func buildVendor(t testing.TB) vendorProgram {
	testenv.NeedFile(t, "/usr/include/infiniband/mlx5dv.h", "Debian's libibverbs-dev")
	dir := t.TempDir()
	p := vendorProgram{filepath.Join(dir, "driver"), filepath.Join(dir, "sys")}
	cc := exec.Command(testenv.NeedTool(t, "gcc"), "-O2", "-Wall", "-U_FORTIFY_SOURCE", "-o", p.path, "testdata/driver.c", "-libverbs", "-lmlx5", "-lpthread")
	if out, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	for name, text := range map[string]string{
		"infiniband_verbs/abi_version":         "6",
		"infiniband_verbs/uverbs0/abi_version": "1",
		"infiniband_verbs/uverbs0/ibdev":       "mlx5_0",
		"infiniband_verbs/uverbs0/dev":         "1:3",
		"infiniband/mlx5_0/node_type":          "1: CA",
		"infiniband/mlx5_0/device/modalias":    "pci:v000015B3d00001017sv000015B3sd00000007bc02sc07i00",
	} {
		path := filepath.Join(p.sysfs, "class", name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text+"\n"), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return p
}

// theirs is libmlx5, in a process of its own.
type theirs struct {
	setup
	in        io.Writer
	out       *bufio.Reader
	arena     []byte
	arenaAddr uint64
	pipes     []*os.File // our ends; theirs follow the arena's descriptor
	pipesUsed int
}

// start runs the program, whose region is to be named by addresses from addr on.
func (p vendorProgram) start(t testing.TB, o mlx5test.Options, entries int, addr uint64, env ...string) *theirs {
	const arenaSize = 64 << 20
	s := &theirs{}
	s.open(t, o, s)
	arena, err := os.Create(filepath.Join(t.TempDir(), "arena"))
	s.ok(err)
	s.ok(arena.Truncate(arenaSize))
	s.arena, err = syscall.Mmap(int(arena.Fd()), 0, arenaSize, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	s.ok(err)
	var complaints strings.Builder
	cmd := exec.Command(p.path)
	cmd.Env, cmd.ExtraFiles, cmd.Stderr = append([]string{"SYSFS_PATH=" + p.sysfs}, env...), []*os.File{arena}, &complaints
	for range 2 {
		r, w, err := os.Pipe()
		s.ok(err)
		cmd.ExtraFiles, s.pipes = append(cmd.ExtraFiles, r), append(s.pipes, w)
	}
	in, err := cmd.StdinPipe()
	s.ok(err)
	out, err := cmd.StdoutPipe()
	s.ok(err)
	s.ok(cmd.Start())
	for _, f := range cmd.ExtraFiles {
		s.ok(f.Close())
	}
	t.Cleanup(func() {
		if err := errors.Join(in.Close(), s.adapter.Close(), cmd.Wait(), syscall.Munmap(s.arena)); err != nil {
			t.Errorf("%v\n%s", err, &complaints)
		}
	})
	s.in, s.out = in, bufio.NewReader(out)
	s.arenaAddr = s.answer()[0]
	started := s.call("start", dataSize, entries, vector, addr)
	s.data, s.addr, s.key = s.Memory(started[0], dataSize), addr, uint32(started[1])
	return s
}

func (s *theirs) Memory(addr uint64, n int) []byte { return s.arena[addr-s.arenaAddr:][:n] }

func (s *theirs) NewPipe() (uint32, *os.File, error) {
	s.pipesUsed++
	return uint32(3 + s.pipesUsed), s.pipes[s.pipesUsed-1], nil
}

func (s *theirs) call(words ...any) []uint64 {
	_, err := fmt.Fprintln(s.in, words...)
	s.ok(err)
	return s.answer()
}

// answer serves the library's system calls until the program's answer comes.
func (s *theirs) answer() []uint64 {
	for {
		line, err := s.out.ReadString('\n')
		s.ok(err)
		words := strings.Fields(line)
		var n []uint64
		for _, word := range words[1:] {
			value, err := strconv.ParseUint(word, 10, 64)
			s.ok(err)
			n = append(n, value)
		}
		switch words[0] {
		case "=":
			return n
		case "ioctl":
			err = s.adapter.Ioctl(s.arena[n[0]-s.arenaAddr:])
		case "write":
			err = s.adapter.Write(s.Memory(n[0], int(n[1])))
		case "mmap":
			err = s.adapter.MapAt(int64(n[1]), s.Memory(n[0], os.Getpagesize()))
		}
		errno, _ := err.(syscall.Errno)
		_, err = fmt.Fprintln(s.in, int(errno))
		s.ok(err)
	}
}

func (s *theirs) newQP(spec uverbs.QPSpec) uint32 {
	return uint32(s.call("qp", spec.Sends, spec.Recvs, spec.Inline)[0])
}

func (s *theirs) modify(qp int, state, mask, peer uint32) {
	s.call("modify", qp, state, mask, peer, ownLID)
}
func (s *theirs) destroy(qp int)       { s.call("destroy", qp) }
func (s *theirs) newWindow(int) uint32 { return uint32(s.call("window")[0]) }
func (s *theirs) arm()                 { s.call("arm") }
func (s *theirs) takeEvent()           { s.call("event") }

func bit(b bool) int {
	if b {
		return 1
	}
	return 0
}

func (s *theirs) send(qp int, batch []request) {
	words := []any{"send", qp, len(batch)}
	for _, r := range batch {
		words = append(words, r.id, r.op, bit(r.signal), bit(r.inline), r.offset, r.size, r.key, r.remote.Addr, r.remote.Key, r.window)
	}
	s.call(words...)
}

func (s *theirs) recv(qp int, batch []request) {
	words := []any{"recv", qp, len(batch)}
	for _, r := range batch {
		words = append(words, r.id, r.offset, r.size, r.key)
	}
	s.call(words...)
}

func (s *theirs) poll(n int) (batch []verbs.Completion) {
	for v := s.call("poll", n); len(v) > 0; v = v[5:] {
		batch = append(batch, verbs.Completion{ID: v[0], QP: uint32(v[1]), Bytes: uint32(v[2]), Status: verbs.Status(v[3]), Vendor: uint8(v[4])})
	}
	return batch
}
