package abi

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/lnetgo/lnetgo/internal/testbed/testenv"
)

// The kernel's headers and the libraries' cannot share a file.
const (
	kernelHeaders = `
#include <stddef.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_verbs.h>
#include <rdma/rdma_netlink.h>
#include <rdma/rdma_user_cm.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <rdma/rdma_user_rxe.h>
`
	libraryHeaders = "#include <rdma/rdma_cma.h>\n"
)

func TestAgainstHeaders(t *testing.T) {
	testenv.NeedLinux(t)
	pkg, files := load(t)
	kernelConstants, libraryConstants := constants(t, pkg, files)
	for arch, compiler := range map[string]string{"amd64": "x86_64-linux-gnu-gcc", "arm64": "aarch64-linux-gnu-gcc"} {
		t.Run(arch, func(t *testing.T) {
			compile(t, compiler, kernelHeaders+kernelConstants+layouts(t, pkg, types.SizesFor("gc", arch)))
		})
	}
	t.Run("libraries", func(t *testing.T) {
		testenv.NeedFile(t, "/usr/include/rdma/rdma_cma.h", "Debian's librdmacm-dev")
		compile(t, "gcc", libraryHeaders+libraryConstants)
	})
}

func compile(t *testing.T, compiler, source string) {
	testenv.NeedFile(t, "/usr/include/rdma/rdma_user_rxe.h", "Debian's linux-libc-dev")
	cmd := exec.Command(testenv.NeedTool(t, compiler), "-fsyntax-only", "-ffreestanding", "-xc", "-")
	cmd.Stdin = strings.NewReader(source)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	t.Logf("%d assertions hold", strings.Count(source, "_Static_assert"))
}

func load(t *testing.T) (*types.Package, []*ast.File) {
	fset := token.NewFileSet()
	names, _ := filepath.Glob("*.go")
	var files []*ast.File
	for _, name := range names {
		if strings.HasSuffix(name, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(fset, name, nil, parser.ParseComments)
		if err != nil {
			t.Fatal(err)
		}
		files = append(files, file)
	}
	// Only the signatures of functions need other packages, and they may stay unresolved.
	config := types.Config{Importer: onlyStructs{}, IgnoreFuncBodies: true, Error: func(error) {}}
	pkg, _ := config.Check("abi", fset, files, nil)
	return pkg, files
}

// onlyStructs stands in for package structs, so that the test needs no Go installation.
type onlyStructs struct{}

func (onlyStructs) Import(path string) (*types.Package, error) {
	pkg := types.NewPackage(path, filepath.Base(path))
	if path == "structs" {
		pkg.Scope().Insert(types.NewTypeName(token.NoPos, pkg, "HostLayout", types.NewStruct(nil, nil)))
	}
	pkg.MarkComplete()
	return pkg, nil
}

func assert(c string, value any, name string) string {
	return fmt.Sprintf("_Static_assert(%s == %v, %q);\n", c, value, name)
}

func constants(t *testing.T, pkg *types.Package, files []*ast.File) (kernel, library string) {
	inLibrary := regexp.MustCompile(`^(IBV_|RDMA_CM_EVENT_|AF_)`)
	for _, file := range files {
		for node := range ast.Preorder(file) {
			spec, ok := node.(*ast.ValueSpec)
			if !ok {
				continue
			}
			c, ok := pkg.Scope().Lookup(spec.Names[0].Name).(*types.Const)
			if !ok || c.Name() == "CMStateListen" {
				continue
			}
			switch name := strings.TrimSpace(spec.Comment.Text()); {
			case name == "":
				t.Errorf("%s has no C name", c.Name())
			case inLibrary.MatchString(name):
				library += assert(name, c.Val(), c.Name())
			default:
				kernel += assert(name, c.Val(), c.Name())
			}
		}
	}
	return kernel, library
}

var wordStart = regexp.MustCompile(`([a-z0-9])([A-Z])|([A-Z])([A-Z][a-z])`)

func snakeCase(name string) string {
	name = wordStart.ReplaceAllString(name, "$1${3}_$2$4")
	return strings.ToLower(wordStart.ReplaceAllString(name, "$1${3}_$2$4"))
}

// layouts asserts the size of each struct, and where each named member starts and
// ends. A tag "a..b" stands for a run of members.
func layouts(t *testing.T, pkg *types.Package, sizes types.Sizes) (c string) {
	for _, name := range pkg.Scope().Names() {
		s, ok := pkg.Scope().Lookup(name).Type().Underlying().(*types.Struct)
		if !ok {
			continue
		}
		tag := func(i int) string { return reflect.StructTag(s.Tag(i)).Get("c") }
		cType := "struct " + tag(0)
		c += assert("sizeof("+cType+")", sizes.Sizeof(s), name)
		var fields []*types.Var
		for f := range s.Fields() {
			fields = append(fields, f)
		}
		for i, offset := range sizes.Offsetsof(fields) {
			f, member := fields[i], tag(i)
			if f.Name() == "_" {
				continue
			}
			if member == "" {
				member = snakeCase(f.Name())
			}
			first, last, isRun := strings.Cut(member, "..")
			if !isRun {
				last = first
			}
			c += assert(fmt.Sprintf("offsetof(%s, %s)", cType, first), offset, name+"."+f.Name())
			c += assert(fmt.Sprintf("offsetof(%[1]s, %[2]s) + sizeof(((%[1]s *)0)->%[2]s)", cType, last),
				offset+sizes.Sizeof(f.Type()), "end of "+name+"."+f.Name())
		}
	}
	if c == "" {
		t.Fatal("found no struct")
	}
	return c
}
