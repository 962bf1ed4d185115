package main

import (
	"go/build"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// documentedLayers returns each package's row in the architecture page's table.
func documentedLayers(t *testing.T, root string) map[string]int {
	page, err := os.ReadFile(filepath.Join(root, "docs", "architecture.md"))
	if err != nil {
		t.Fatal(err)
	}
	_, table, _ := strings.Cut(string(page), "| Job | Packages |")
	table, _, _ = strings.Cut(table, "\n\n")
	rows, name := map[string]int{}, regexp.MustCompile("`([a-z/]+)`")
	for row, line := range strings.Split(table, "\n") {
		for _, match := range name.FindAllStringSubmatch(line, -1) {
			rows[match[1]] = row
		}
	}
	return rows
}

func TestImportsRunOneWay(t *testing.T) {
	root := testenv.Root(t)
	rows, found := documentedLayers(t, root), map[string]bool{}
	for _, top := range []string{"kv", "index", "internal"} {
		err := fs.WalkDir(os.DirFS(root), top, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.IsDir() {
				return err
			}
			name := strings.TrimPrefix(path, "internal/")
			if strings.HasSuffix(name, "test") || name == "util/testenv" || entry.Name() == "testdata" {
				return fs.SkipDir
			}
			pkg, err := build.ImportDir(filepath.Join(root, path), 0)
			if len(pkg.GoFiles) == 0 {
				return nil
			}
			if found[name] = true; rows[name] == 0 {
				t.Errorf("the table lacks %s", name)
			}
			for _, imported := range pkg.Imports {
				other, ours := strings.CutPrefix(imported, "github.com/stoker-llm/stoker/")
				if other = strings.TrimPrefix(other, "internal/"); ours && (rows[other] == 0 || rows[other] > rows[name]) {
					t.Errorf("%s imports %s, which is not in its row or above it", name, other)
				}
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	for name := range rows {
		if !found[name] {
			t.Errorf("the table has %s, which is no package", name)
		}
	}
}
