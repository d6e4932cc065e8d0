// Package lnetgo_test holds the rules that span the module's packages.
package lnetgo_test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

const module = "github.com/lnetgo/lnetgo/"

// mayImport lists, for a directory and all beneath it, which others of ours its
// packages may import. The longest match applies. Tests are exempt.
var mayImport = map[string][]string{
	"wire":                 {},
	"lnd":                  {"wire"},
	"lnd/fault":            {"wire", "lnd", "ptlrpc/rpcwire"},
	"lnd/intercept/record": {"wire", "lnd", "internal"},
	"selector":             {"wire"},
	"transport":            {"wire", "lnd", "selector", "internal"},
	"tcp":                  {"wire", "lnd", "internal"},
	"rdma":                 {"wire", "lnd", "internal"},
	"bench":                {"wire", "lnd", "selector", "transport", "internal"},
	"ptlrpc":               {"wire", "lnd", "selector", "transport", "internal"},
	"ptlrpc/rpcwire":       {},
	"capture":              {"wire", "ptlrpc/rpcwire", "internal"},
	"config":               {"wire", "lnd", "selector", "transport", "tcp", "rdma", "internal"},
	"internal":             {"wire", "lnd"},
	"internal/sockwire":    {"wire"},
	"internal/o2ibwire":    {"wire"},

	// It records traffic as a capture.
	"transport/transporttest": {"wire", "lnd", "selector", "transport", "capture", "ptlrpc/rpcwire", "internal"},
}

// anyMayImport lie beneath every other package.
var anyMayImport = []string{"internal/byteorder", "internal/escape"}

// mayUseUnsafe lists the directories whose packages may import unsafe.
var mayUseUnsafe = []string{"internal/mem", "rdma/internal", "tcp/internal"}

// within reports whether pkg is one of the directories, or beneath one.
func within(pkg string, dirs ...string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool { return strings.HasPrefix(pkg+"/", dir+"/") })
}

// graph maps each of our packages to its imports, on every system, with ours
// named from the top of the module.
type graph map[string][]string

func readGraph(t *testing.T) graph {
	g := graph{}
	err := filepath.WalkDir(".", func(name string, d fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case d.IsDir() && name != "." && (d.Name() == "testdata" || d.Name()[0] == '.'):
			return fs.SkipDir
		case !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go"):
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		pkg := filepath.Dir(name)
		imports := g[pkg]
		for _, spec := range file.Imports {
			imported, _ := strconv.Unquote(spec.Path.Value)
			if imported = strings.TrimPrefix(imported, module); !slices.Contains(imports, imported) {
				imports = append(imports, imported)
			}
		}
		g[pkg] = imports
		return nil
	})
	if err != nil || len(g) == 0 {
		t.Fatalf("read %d packages: %v", len(g), err)
	}
	return g
}

// reach returns our packages that pkg imports, directly or not.
func (g graph) reach(pkg string) []string {
	found := []string{pkg}
	for i := 0; i < len(found); i++ {
		for _, imported := range g[found[i]] {
			if _, ours := g[imported]; ours && !slices.Contains(found, imported) {
				found = append(found, imported)
			}
		}
	}
	return found[1:]
}

// Indirect imports count, so that no internal package becomes a way round.
func TestImportTable(t *testing.T) {
	g := readGraph(t)
	for pkg := range g {
		if within(pkg, "cmd", "examples", "test") {
			continue
		}
		dir := pkg
		for dir != "." && mayImport[dir] == nil {
			dir = path.Dir(dir)
		}
		if dir == "." {
			t.Errorf("%s has no row in the table", pkg)
			continue
		}
		for _, imported := range g.reach(pkg) {
			if !within(imported, dir) && !within(imported, mayImport[dir]...) && !within(imported, anyMayImport...) {
				t.Errorf("%s may not depend on %s", pkg, imported)
			}
		}
	}
}

func TestRestrictedImports(t *testing.T) {
	const testBed = "internal/testbed"
	for pkg, imports := range readGraph(t) {
		for _, imported := range imports {
			var why string
			switch {
			case imported == "C":
				why = "the module builds without cgo"
			case imported == "unsafe" && !within(pkg, mayUseUnsafe...):
				why = "that stays in " + strings.Join(mayUseUnsafe, ", ")
			case within(pkg, "examples") && within(imported, "internal"):
				why = "examples use the public API alone"
			case within(pkg, "transport/internal") && imported == "transport":
				why = "the node's parts do not know the node"
			case within(imported, testBed) && !within(pkg, testBed) && !strings.Contains("/"+pkg, "/internal/"):
				why = "that is for tests"
			default:
				continue
			}
			t.Errorf("%s imports %s: %s", pkg, imported, why)
		}
	}
}

func TestOnlyAProgramThatAsksForAFXDPLinksBPF(t *testing.T) {
	g := readGraph(t)
	for pkg := range g {
		const driver = "rdma/internal/roce/afxdp"
		if !within(pkg, "cmd/lnet", "rdma/xdp") && slices.Contains(g.reach(pkg), driver) ||
			pkg != driver && slices.Contains(g[pkg], "github.com/cilium/ebpf") {
			t.Errorf("%s links the BPF library", pkg)
		}
	}
}

// A program on transport and tcp carries no command line, YAML, metrics or
// capture library.
func TestSmallProgramsStaySmall(t *testing.T) {
	allowed := []string{
		strings.TrimSuffix(module, "/"), "golang.org/x/sys", "github.com/cespare/xxhash/v2",
		"github.com/vishvananda/netlink", "github.com/vishvananda/netns",
	}
	g := readGraph(t)
	args := []string{"list", "-deps", "-f", "{{with .Module}}{{.Path}}{{end}}"}
	for _, pkg := range []string{"wire", "transport", "tcp"} {
		if _, ok := g[pkg]; ok {
			args = append(args, "./"+pkg)
		}
	}
	out, err := exec.Command(testenv.NeedTool(t, "go"), args...).Output()
	if err != nil {
		t.Fatalf("go list: %v", err)
	}
	for _, linked := range slices.Compact(slices.Sorted(strings.FieldsSeq(string(out)))) {
		if !slices.Contains(allowed, linked) {
			t.Errorf("it links %s", linked)
		}
	}
}
