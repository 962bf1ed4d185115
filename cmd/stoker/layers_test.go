package main

import (
	"go/ast"
	"go/build"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// layers lists the packages, lowest first. One may import only from its own layer and
// those before it. A name stands for the packages below it too, unless they are listed.
var layers = [][]string{
	{"util", "kv", "index", "engine/gauge"},
	{"route/speed", "store/pool", "store/disk", "store/wire", "engine/zmtp", "engine/upstream", "bus", "access", "admin/openapi"},
	{"prompt"},
	{"route"},
	{"dispatch", "fleet/health"},
	{"engine"},
	{"store"},
	{"engine/monitor"},
	{"agent"},
	{"fleet"},
	{"proxy"},
	{"observe", "sim/workload"},
	{"admin"},
	{"server"},
	{"sim"},
}

// deciders take the time and what happened as arguments, so that the simulator can drive them.
var deciders = []string{"index", "route", "route/speed", "dispatch", "fleet/health", "store/pool", "sim", "sim/model"}

func layerOf(name string) int {
	for ; name != "."; name = filepath.Dir(name) {
		if i := slices.IndexFunc(layers, func(layer []string) bool { return slices.Contains(layer, name) }); i >= 0 {
			return i
		}
	}
	return -1
}

// packages returns the product's own, by their paths below internal.
func packages(t *testing.T) map[string]*build.Package {
	root, found := testenv.Root(t), map[string]*build.Package{}
	for _, top := range []string{"kv", "index", "internal"} {
		err := fs.WalkDir(os.DirFS(root), top, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.IsDir() {
				return err
			}
			if name := entry.Name(); strings.HasSuffix(name, "test") || name == "testenv" || name == "testdata" {
				return fs.SkipDir
			}
			pkg, err := build.ImportDir(filepath.Join(root, path), 0)
			if len(pkg.GoFiles) == 0 {
				return nil
			}
			found[strings.TrimPrefix(path, "internal/")] = pkg
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	return found
}

func TestImportsRunOneWay(t *testing.T) {
	found := packages(t)
	for name, pkg := range found {
		if layerOf(name) < 0 {
			t.Errorf("%s is in no layer", name)
		}
		for _, imported := range pkg.Imports {
			other, ours := strings.CutPrefix(imported, "github.com/stoker-llm/stoker/")
			if other = strings.TrimPrefix(other, "internal/"); ours && (found[other] == nil || layerOf(other) > layerOf(name)) {
				t.Errorf("%s imports %s, which is not in its layer or below it", name, other)
			}
		}
	}
	for _, name := range slices.Concat(layers...) {
		if _, err := os.Stat(filepath.Join(testenv.Root(t), "internal", name)); err != nil && found[name] == nil {
			t.Errorf("the layers have %s, which does not exist", name)
		}
	}
}

func TestTheTopOfTheTreeStaysSmall(t *testing.T) {
	entries, err := os.ReadDir(filepath.Join(testenv.Root(t), "internal"))
	if err != nil || len(entries) > 20 {
		t.Errorf("internal has %d entries (%v): put a new package below the part that it belongs to", len(entries), err)
	}
}

func TestDecisionsDoNoIOAndReadNoClock(t *testing.T) {
	found := packages(t)
	clock := []string{"Now", "Since", "Until", "Sleep", "After", "AfterFunc", "Tick", "NewTimer", "NewTicker"}
	for _, name := range deciders {
		for _, imported := range found[name].Imports {
			if imported == "os" || imported == "net" || strings.HasPrefix(imported, "net/") {
				t.Errorf("%s imports %s", name, imported)
			}
		}
		for _, file := range found[name].GoFiles {
			tree, err := parser.ParseFile(token.NewFileSet(), filepath.Join(found[name].Dir, file), nil, 0)
			if err != nil {
				t.Fatal(err)
			}
			for node := range ast.Preorder(tree) {
				switch node := node.(type) {
				case *ast.GoStmt:
					t.Errorf("%s/%s starts a goroutine", name, file)
				case *ast.SelectorExpr:
					if from, ok := node.X.(*ast.Ident); ok && from.Name == "time" && slices.Contains(clock, node.Sel.Name) {
						t.Errorf("%s/%s calls time.%s", name, file, node.Sel.Name)
					}
				}
			}
		}
	}
}
