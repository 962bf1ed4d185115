// Package testenv finds the outside parts that some tests compare against.
// `make test-deps` installs them. A test is skipped when its part is missing,
// unless STOKER_TEST_STRICT is set, as it is in CI: then it fails.
package testenv

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// Families lists the folders that Tokenizer knows.
var Families = []string{"smollm2", "gpt2", "llama2", "llama3", "qwen3", "deepseek", "gemma3", "gptoss"}

// Python returns an interpreter that has the packages in scripts/requirements.txt.
func Python(tb testing.TB) string {
	tb.Helper()
	return Installed(tb, "py", "bin", "python")
}

// Tokenizer returns the folder with the Hugging Face files of a model family.
func Tokenizer(tb testing.TB, family string) string {
	tb.Helper()
	return Installed(tb, "tokenizers", family)
}

// DeepSeek lays out a folder for DeepSeek "V32", "V4" or "V41", which have no chat
// template. All three get V4's tokenizer, and V4.1 its tokens for system turns and images.
func DeepSeek(tb testing.TB, version string) string {
	tb.Helper()
	source, dir := Tokenizer(tb, "deepseek4"), tb.TempDir()
	write := func(name, text string) error { return os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600) }
	link := func(name string) error { return os.Symlink(filepath.Join(source, name), filepath.Join(dir, name)) }
	config := fmt.Sprintf(`{"architectures":["Deepseek%sForCausalLM"],"model_type":"deepseek_%s"}`, version, strings.ToLower(version))
	err := errors.Join(link("tokenizer_config.json"), write("config.json", config))
	if version == "V41" {
		spec, readErr := os.ReadFile(filepath.Join(source, "tokenizer.json"))
		renamed := strings.NewReplacer("<｜place▁holder▁no▁798｜>", "<｜deepseek_image｜>", "<｜place▁holder▁no▁799｜>", "<｜System｜>")
		err = errors.Join(err, readErr, write("tokenizer.json", renamed.Replace(string(spec))))
	} else {
		err = errors.Join(err, link("tokenizer.json"))
	}
	if err != nil {
		tb.Fatal(err)
	}
	return dir
}

// Installed returns a path inside the repository's ignored .cache folder.
func Installed(tb testing.TB, elem ...string) string {
	tb.Helper()
	path := filepath.Join(Root(tb), ".cache", filepath.Join(elem...))
	if _, err := os.Stat(path); err != nil {
		if os.Getenv("STOKER_TEST_STRICT") != "" {
			tb.Fatal(err)
		}
		tb.Skipf("%s is missing: run make test-deps", path)
	}
	return path
}

// Root returns the top folder of the repository.
func Root(tb testing.TB) string {
	tb.Helper()
	dir, err := os.Getwd()
	if err != nil {
		tb.Fatal(err)
	}
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	tb.Fatal("the test does not run inside the repository")
	return ""
}
