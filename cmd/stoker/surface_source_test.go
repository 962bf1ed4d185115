package main_test

import (
	"go/ast"
	"go/importer"
	"go/parser"
	gotoken "go/token"
	"go/types"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// literals returns the string literals and struct tags of the internal packages, less their tests.
func literals(t *testing.T) (texts []string) {
	root := testenv.Root(t)
	err := fs.WalkDir(os.DirFS(root), "internal", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") || strings.Contains(path, "/testdata/") {
			return err
		}
		file, err := parser.ParseFile(gotoken.NewFileSet(), filepath.Join(root, path), nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			if literal, ok := node.(*ast.BasicLit); ok && literal.Kind == gotoken.STRING {
				text, _ := strconv.Unquote(literal.Value) // The parser has checked it.
				texts = append(texts, text)
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return texts
}

func findGoNames(s *survey) {
	sources := importer.ForCompiler(gotoken.NewFileSet(), "source", nil)
	for _, folder := range []string{"kv", "index"} {
		pkg, err := sources.Import("github.com/stoker-llm/stoker/" + folder)
		if err != nil {
			s.Fatal(err)
		}
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				s.addObject(folder+"."+name, object)
			}
		}
	}
}

func (s *survey) addObject(name string, object types.Object) {
	switch object := object.(type) {
	case *types.Const:
		s.add("%s const %s = %s", name, typeText(object.Type()), object.Val())
	case *types.TypeName:
		if fields, ok := object.Type().Underlying().(*types.Struct); ok {
			s.add("%s type struct", name)
			for field := range fields.Fields() {
				if field.Exported() {
					s.add("%s.%s field %s", name, field.Name(), typeText(field.Type()))
				}
			}
		} else {
			s.add("%s type %s", name, typeText(object.Type().Underlying()))
		}
		for receiver, t := range map[string]types.Type{"value": object.Type(), "pointer": types.NewPointer(object.Type())} {
			for method := range types.NewMethodSet(t).Methods() {
				if method.Obj().Exported() {
					s.add("%s.%s on a %s %s", name, method.Obj().Name(), receiver, typeText(method.Type()))
				}
			}
		}
	default:
		s.add("%s %s", name, typeText(object.Type()))
	}
}

// typeText leaves out the names of a function's parameters, on which no caller depends.
func typeText(t types.Type) string { return types.TypeString(unnamed(t), (*types.Package).Name) }

func unnamed(t types.Type) types.Type {
	signature, ok := t.(*types.Signature)
	if !ok {
		return t
	}
	strip := func(tuple *types.Tuple) *types.Tuple {
		var list []*types.Var
		for v := range tuple.Variables() {
			list = append(list, types.NewParam(gotoken.NoPos, nil, "", unnamed(v.Type())))
		}
		return types.NewTuple(list...)
	}
	return types.NewSignatureType(nil, nil, nil, strip(signature.Params()), strip(signature.Results()), signature.Variadic())
}

func findPythonNames(s *survey) {
	python, err := exec.LookPath("python3")
	if err != nil {
		python = testenv.Python(s.T)
	}
	folder := filepath.Join(testenv.Root(s.T), "python", "stoker_vllm")
	// Go's test cache notices a change only in a folder that this process has listed.
	if _, err := os.ReadDir(folder); err != nil {
		s.Fatal(err)
	}
	out, err := exec.Command(python, "-B", "testdata/python_names.py", folder).CombinedOutput()
	if err != nil {
		s.Fatalf("%v\n%s", err, out)
	}
	for line := range strings.Lines(string(out)) {
		s.add("%s", strings.TrimSpace(line))
	}
}
