package main

import (
	"go/ast"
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

// A reader takes the start of an if or a switch for part of its test, and so misses a change of state there.
func TestWritesToFieldsHaveTheirOwnLines(t *testing.T) {
	root, files := testenv.Root(t), token.NewFileSet()
	for _, top := range []string{"cmd", "internal", "bench", "scripts"} {
		err := fs.WalkDir(os.DirFS(root), top, func(path string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(path, ".go") {
				return err
			}
			file, err := parser.ParseFile(files, filepath.Join(root, path), nil, parser.SkipObjectResolution)
			if err != nil {
				return err
			}
			for _, write := range hiddenWrites(file) {
				t.Errorf("%s:%d: give this write to a field a line of its own", path, files.Position(write.Pos()).Line)
			}
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	}
}

func TestHiddenWritesAreToldFromOtherStatements(t *testing.T) {
	for statement, want := range map[string]int{
		"x.f = 1": 1, "x.f++": 1, "x.f += 1": 1, "_, x.f[k] = g()": 1, "x[i].f = 1": 1, "*x.f(k) = 1": 1, "delete(x.f, k)": 1, "clear(x.f[:n])": 1,
		"v := x.f": 0, "v = x.f": 0, "m[x.f]++": 0, "delete(m, x.f)": 0, "g(x.f)": 0, "g()": 0,
	} {
		for _, form := range []string{"if INIT; ok {}", "if ok {} else if INIT; ok {}", "switch INIT; {}", "switch INIT; v.(type) {}"} {
			text := strings.Replace(form, "INIT", statement, 1)
			file, err := parser.ParseFile(token.NewFileSet(), "", "package p; func f() {"+text+"}", 0)
			if err != nil {
				t.Fatal(err)
			}
			if got := len(hiddenWrites(file)); got != want {
				t.Errorf("%s: found %d writes, want %d", text, got, want)
			}
		}
	}
}

// hiddenWrites returns the init statements of ifs and switches that write to a field.
func hiddenWrites(file *ast.File) (writes []ast.Stmt) {
	for node := range ast.Preorder(file) {
		var init ast.Stmt
		switch s := node.(type) {
		case *ast.IfStmt:
			init = s.Init
		case *ast.SwitchStmt:
			init = s.Init
		case *ast.TypeSwitchStmt:
			init = s.Init
		}
		if slices.ContainsFunc(writtenBy(init), inField) {
			writes = append(writes, init)
		}
	}
	return writes
}

func writtenBy(statement ast.Stmt) []ast.Expr {
	switch s := statement.(type) {
	case *ast.AssignStmt:
		return s.Lhs
	case *ast.IncDecStmt:
		return []ast.Expr{s.X}
	case *ast.ExprStmt:
		if call, ok := s.X.(*ast.CallExpr); ok {
			if name, ok := call.Fun.(*ast.Ident); ok && (name.Name == "delete" || name.Name == "clear") {
				return call.Args[:1]
			}
		}
	}
	return nil
}

// inField reports whether a place is a field, or is reached through a field or a method.
func inField(place ast.Expr) bool {
	switch e := ast.Unparen(place).(type) {
	case *ast.SelectorExpr:
		return true
	case *ast.IndexExpr:
		return inField(e.X)
	case *ast.SliceExpr:
		return inField(e.X)
	case *ast.StarExpr:
		return inField(e.X)
	case *ast.CallExpr:
		return inField(e.Fun)
	}
	return false
}
