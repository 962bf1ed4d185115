package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	// promptBytes makes a prompt of about 8,000 tokens.
	promptBytes = 32 << 10
	// warmPrompts of each corpus are not timed, so that neither side pays for starting up.
	warmPrompts = 3
)

// A corpus is real text, cut into prompts that share no passage.
type corpus struct {
	name  string
	bytes int      // in Timed
	Warm  []string `json:"warm"`
	Timed []string `json:"timed"`
}

func readCorpora() ([]corpus, error) {
	goRoot, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return nil, fmt.Errorf("finding Go's sources: %w", err)
	}
	pyRoot, err := exec.Command(python, "-c", "import sysconfig; print(sysconfig.get_path('stdlib'))").Output()
	if err != nil {
		return nil, fmt.Errorf("finding Python's library: %w", err)
	}
	goSrc, pyLib := strings.TrimSpace(string(goRoot))+"/src/", strings.TrimSpace(string(pyRoot))+"/"
	var corpora []corpus
	for _, source := range []struct {
		name  string
		globs []string
		// The reviews hold many copies, which would flatter a cache.
		uniqueLines bool
	}{
		{"prose", []string{goSrc + "testdata/Isaac.Newton-Opticks.txt", goSrc + "cmd/go/alldocs.go", goSrc + "cmd/compile/*.md", goSrc + "runtime/*.md"}, false},
		{"code", []string{goSrc + "net/http/*.go", pyLib + "[a-m]*.py"}, false},
		{"Chinese", []string{".cache/chinese-text/*.txt"}, true},
	} {
		text, err := readAll(source.globs)
		if err != nil {
			return nil, err
		}
		prompts := cutPrompts(text, source.uniqueLines)
		if len(prompts) <= warmPrompts {
			return nil, fmt.Errorf("too little %s text in %s", source.name, source.globs)
		}
		timed := prompts[warmPrompts:]
		corpora = append(corpora, corpus{source.name, len(strings.Join(timed, "")), prompts[:warmPrompts], timed})
	}
	return corpora, nil
}

func readAll(globs []string) (string, error) {
	var text strings.Builder
	for _, glob := range globs {
		paths, err := filepath.Glob(glob)
		if err != nil {
			return "", err
		}
		for _, path := range paths {
			data, err := os.ReadFile(path)
			if err != nil {
				return "", err
			}
			text.Write(data)
		}
	}
	return strings.ToValidUTF8(text.String(), ""), nil
}

func cutPrompts(text string, uniqueLines bool) (prompts []string) {
	var prompt strings.Builder
	seen := map[string]bool{}
	for line := range strings.Lines(text) {
		if uniqueLines && seen[line] {
			continue
		}
		seen[line] = true
		if prompt.WriteString(line); prompt.Len() >= promptBytes {
			prompts = append(prompts, prompt.String())
			prompt.Reset()
		}
	}
	return prompts
}
