package main

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/lnetgo/lnetgo/internal/testbed/rpctest"
	"github.com/lnetgo/lnetgo/ptlrpc"
	"github.com/lnetgo/lnetgo/ptlrpc/ptlrpctest"
	"github.com/lnetgo/lnetgo/ptlrpc/rpcwire"
	"github.com/lnetgo/lnetgo/transport/transporttest"
	"github.com/lnetgo/lnetgo/wire"
)

var le = binary.LittleEndian

const kernelCapture, ownCapture = "tcp-lustre-mount-2.17.pcap", "rpc-fsread-2.17.pcap"

// capturedInodes returns what a real MDT said of files, by opcode.
func capturedInodes(t testing.TB, capture string) map[rpcwire.Opcode][]*inode {
	inodes := map[rpcwire.Opcode][]*inode{}
	for _, payload := range rpctest.Puts(t, capture)[rpcwire.PortalMDCReply] {
		m, err := rpcwire.Parse(payload)
		if err != nil {
			t.Fatal(err)
		}
		// In the reply to a lock request, the attributes follow the lock.
		if index, ok := map[rpcwire.Opcode]int{rpcwire.MDSGetRoot: 0, rpcwire.MDSGetattr: 0, rpcwire.MDSGetattrName: 0, rpcwire.LDLMEnqueue: 1}[m.Body.Opcode]; ok {
			if n, err := parseInode(m, index); err == nil {
				inodes[m.Body.Opcode] = append(inodes[m.Body.Opcode], n)
			}
		}
	}
	return inodes
}

func TestRepliesOfARealMDT(t *testing.T) {
	inodes := capturedInodes(t, kernelCapture)
	root := inodes[rpcwire.MDSGetattr][0]
	if got := fmt.Sprintf("%v %v %s %o", inodes[rpcwire.MDSGetRoot][0].FID, root.FID, root.kind(), root.Mode&0o777); got !=
		"[0x200000007:0x1:0x0] [0x200000007:0x1:0x0] directory 755" {
		t.Errorf("the root is %s", got)
	}
	layouts := 0
	for _, file := range inodes[rpcwire.LDLMEnqueue] {
		if file.layout != nil {
			// This is the object that the capture's OST_READ names.
			c, err := parseLayout(file.layout)
			if layouts++; err != nil || file.kind() != regular || len(c.stripes) != 1 || c.stripes[0].object.String() != "[0x240000400:0x2:0x0]" {
				t.Errorf("a %s has the layout %+v: %v", file.kind(), c, err)
			}
		}
	}
	if layouts == 0 {
		t.Error("no reply has a layout")
	}
}

func TestDirectoryAndLayoutsOfARealMDT(t *testing.T) {
	entries, next, err := parseDirectory(rpctest.Puts(t, ownCapture)[rpcwire.PortalMDSBulk][0])
	var names []string
	for _, e := range entries {
		names = append(names, e.name)
	}
	const want = ". .. a composite empty holes many no-layout none overstriped scratch striped"
	if slices.Sort(names); err != nil || next != endOfDirectory || strings.Join(names, " ") != want {
		t.Errorf("the root has %q, up to %#x: %v", names, next, err)
	}
	files := capturedInodes(t, ownCapture)[rpcwire.MDSGetattrName]
	if c, err := parseLayout(files[0].layout); err != nil || len(c.stripes) != 5 || c.stripeSize != 64<<10 || c.stripes[0].ost == c.stripes[1].ost {
		t.Errorf("five stripes on two OSTs are read as %+v: %v", c, err)
	}
	if _, err := parseLayout(files[1].layout); err == nil || !strings.Contains(err.Error(), "composite") {
		t.Errorf("a composite layout gave %v", err)
	}
}

func layoutOf(magic, pattern, stripeSize uint32, stripes int) []byte {
	b := make([]byte, 32+24*stripes)
	le.PutUint32(b, magic)
	le.PutUint32(b[4:], pattern)
	le.PutUint32(b[24:], stripeSize)
	le.PutUint16(b[28:], uint16(stripes))
	for i := range stripes {
		le.PutUint32(b[32+24*i+8:], uint32(i))
	}
	return b
}

const plainMagic = 0x0bd10bd0

func TestOtherLayoutsAreRefusedByName(t *testing.T) {
	for words, layout := range map[string][]byte{
		"composite":         layoutOf(0x0bd60bd0, 1, 4096, 1),
		"foreign":           layoutOf(0x0bd70bd0, 1, 4096, 1),
		"magic 0xbd90bd0":   layoutOf(0x0bd90bd0, 1, 4096, 1),
		"HSM":               layoutOf(plainMagic, 0x80000001, 4096, 0),
		"Data-on-MDT":       layoutOf(plainMagic, 0x100, 4096, 0),
		"compression":       layoutOf(plainMagic, 0x801, 4096, 1),
		"pattern 0x1001":    layoutOf(plainMagic, 0x1001, 4096, 1),
		"of 0 bytes":        layoutOf(plainMagic, 1, 0, 1),
		"lacks its stripes": layoutOf(plainMagic, 1, 4096, 2)[:70],
	} {
		if _, err := parseLayout(layout); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want %q", err, words)
		}
	}
}

// mockFileSystem has the mock's OST, and an MDT with the given operations.
func mockFileSystem(t *testing.T, mdt ptlrpc.Mux) *fileSystem {
	network := transporttest.NewNetwork()
	t.Cleanup(network.Close)
	node := network.Node("tcp")
	mdt[rpcwire.MDSDisconnect] = func(*ptlrpc.Call) error { return nil }
	mdt[rpcwire.MDSConnect] = func(c *ptlrpc.Call) error {
		c.Reply.Buffers = c.Request.Buffers[3:]
		return nil
	}
	ost, err := ptlrpctest.Start(node, ptlrpctest.Config{})
	metadata, err2 := ptlrpc.Serve(node, ptlrpc.ServerConfig{Service: ptlrpc.MDT, Handler: mdt})
	if err := errors.Join(err, err2); err != nil {
		t.Fatal(err)
	}
	// The OST has not registered, as after a restart of the MGS, and runs on its second node.
	targets := locate(&ptlrpc.MGSReport{
		Targets:    []ptlrpc.Target{{Type: ptlrpc.TypeMDT, NIDs: node.NIDs()}},
		Configured: []ptlrpc.ConfiguredTarget{{Type: ptlrpc.TypeOST, Nodes: [][]wire.NID{{wire.MustParseNID("10.9.0.1@tcp9")}, node.NIDs()}}},
	})
	fs := &fileSystem{network.Client("tcp"), "mock", time.Minute, targets, map[string]*ptlrpc.Client{}}
	t.Cleanup(func() {
		if err := fs.close(t.Context()); err != nil || ost.Stats().Clients != 0 {
			t.Errorf("%+v are left: %v", ost.Stats(), err)
		}
		ost.Close()
		metadata.Close()
	})
	return fs
}

func TestStripesAndHoles(t *testing.T) {
	const run, stripes = 8192, 3
	fs := mockFileSystem(t, ptlrpc.Mux{})
	ost, err := fs.client(t.Context(), ptlrpc.TypeOST, 0)
	want := make([]byte, 10*run+77)
	for at, length := range map[int]int{0: run, 1: 100, 2: 1, 3: run, 10: 77} { // by the number of the run
		data := want[at*run:][:length]
		rand.Read(data)
		_, failure := ost.WriteObject(t.Context(), ptlrpc.FID{ID: uint32(at % stripes)}, uint64(at/stripes*run), data)
		err = errors.Join(err, failure)
	}
	var got bytes.Buffer
	file := &inode{attributes: attributes{Mode: 8 << 12}, layout: layoutOf(plainMagic, 1, run, stripes)}
	if err := errors.Join(err, cat(t.Context(), fs, file, &got)); err != nil || !bytes.Equal(got.Bytes(), want) {
		t.Errorf("read %d of %d bytes, or other ones: %v", got.Len(), len(want), err)
	}
	file.layout = layoutOf(plainMagic, 1, run, stripes+1)
	if got.Reset(); !errors.Is(cat(t.Context(), fs, file, &got), rpcwire.ENOENT) || got.Len() > 0 {
		t.Error("a missing object was taken for a hole")
	}
}

func pageOf(next uint64, entries ...entry) []byte {
	b := le.AppendUint64(make([]byte, 8, 4096), next)[:24]
	for i, e := range entries {
		size := uint16(32 + len(e.name))
		if i == len(entries)-1 {
			size = 0
		}
		b = le.AppendUint64(append(b, make([]byte, 16)...), e.hash)
		b = append(le.AppendUint32(le.AppendUint16(le.AppendUint16(b, size), uint16(len(e.name))), 0), e.name...)
	}
	return b[:4096]
}

func TestListAcrossAHashCollision(t *testing.T) {
	reads := map[uint64][]byte{
		0: slices.Concat(pageOf(3, entry{1, "."}, entry{2, "z"}), pageOf(5, entry{3, "two\nlines"}, entry{5, "a"})),
		5: pageOf(endOfDirectory, entry{5, "a"}, entry{5, "b"}),
	}
	fs := mockFileSystem(t, ptlrpc.Mux{rpcwire.MDSReadpage: func(c *ptlrpc.Call) error {
		var body attributes
		return errors.Join(c.Request.Unpack(0, &body), c.SendBulk(reads[body.Size]))
	}})
	var got strings.Builder
	dir := &inode{attributes: attributes{Mode: 4 << 12}}
	if err := ls(t.Context(), fs, dir, &got); err != nil || got.String() != "a\nb\n\"two\\nlines\"\nz\n" {
		t.Errorf("got %q: %v", &got, err)
	}
	reads[5] = pageOf(5, entry{5, "a"})
	if err := ls(t.Context(), fs, dir, &got); !errors.Is(err, rpcwire.ErrMalformed) {
		t.Errorf("a directory with no end gave %v", err)
	}
}

func TestPathsThatAreRefused(t *testing.T) {
	const dir, link = 4 << 12, 10 << 12
	answer := func(c *ptlrpc.Call) error {
		name := rpcwire.Text(c.Request.Buffers[len(c.Request.Buffers)-1])
		c.Reply.Buffers = [][]byte{c.Reply.Pack(map[string]attributes{
			"": {Mode: dir}, "link": {Mode: link}, "remote": {Valid: validRemote},
			"striped": {Mode: dir, Valid: validStriped}, "secret": {Mode: dir, Flags: 0x800000},
		}[name])}
		return nil
	}
	fs := mockFileSystem(t, ptlrpc.Mux{rpcwire.MDSGetRoot: answer, rpcwire.MDSGetattr: answer, rpcwire.MDSGetattrName: answer})
	for name, words := range map[string]string{"link": "symbolic link", "remote": "another MDT", "striped": "striped", "secret": "encryption"} {
		if _, err := fs.lookup(t.Context(), name, "../x"); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("under %s: %v", name, err)
		}
	}
}

func TestUsage(t *testing.T) {
	for args, words := range map[string]string{
		"127.0.0.1@tcp:/lab rm x": "usage", "localhost@tcp ls /": "names no file system",
		"127.0.0.1@tcp:/muchtoolong ls /": "not a file system name", "127.0.0@tcp:/lab ls /": "127.0.0",
	} {
		var out strings.Builder
		if status := run(t.Context(), strings.Fields(args), &out, &out); status != 2 || !strings.Contains(out.String(), words) {
			t.Errorf("%s: status %d: %s", args, status, &out)
		}
	}
}

func FuzzDecoders(f *testing.F) {
	f.Add(rpctest.Puts(f, ownCapture)[rpcwire.PortalMDSBulk][0])
	for _, file := range capturedInodes(f, kernelCapture)[rpcwire.LDLMEnqueue] {
		m := rpcwire.Message{}
		m.Buffers = [][]byte{m.Pack(file.attributes), file.layout}
		f.Add(m.Bytes())
		f.Add(file.layout)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if m, err := rpcwire.Parse(b); err == nil {
			if n, err := parseInode(m, 0); err == nil && len(n.layout) > len(b) {
				t.Errorf("a layout of %d bytes in %d", len(n.layout), len(b))
			}
		}
		if c, err := parseLayout(b); err == nil && (c.stripeSize == 0 || len(c.stripes) == 0 || 24*len(c.stripes) > len(b)) {
			t.Errorf("%d stripes of %d bytes", len(c.stripes), c.stripeSize)
		}
		if entries, _, _ := parseDirectory(b); len(entries) > len(b)/32 {
			t.Errorf("%d entries in %d bytes", len(entries), len(b))
		}
	})
}
