package prompt

import (
	"errors"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
)

func modelFolder(t *testing.T, files map[string]string) string {
	all := fstest.MapFS{tokenizerFile: {Data: must(fs.ReadFile(builtin.Files(), tokenizerFile))}}
	for name, text := range files {
		all[name] = &fstest.MapFile{Data: []byte(text)}
	}
	dir := t.TempDir()
	check(t, os.CopyFS(dir, all))
	return dir
}

func TestLoadFindsTheTemplate(t *testing.T) {
	const config = `{"chat_template":"config"}`
	for _, c := range []struct {
		files           map[string]string
		plain, forTools string
	}{
		{map[string]string{configFile: config}, "config", "config"},
		{map[string]string{configFile: config, templateFile: "file\n"}, "file", "file"},
		{map[string]string{templateFile: "file", toolTemplateFile: "tools"}, "file", "tools"},
		{map[string]string{configFile: config, processorFile: `{"chat_template":"processor"}`}, "processor", "config"},
		{map[string]string{configFile: `{"chat_template":[{"name":"tool_use","template":"tools"},{"name":"default","template":"plain"}]}`}, "plain", "tools"},
		{map[string]string{
			templateFile: "{{ bos_token }}{{ eos_token }}{{ pad_token is defined }}",
			configFile:   `{"bos_token":{"content":"<|im_start|>"},"pad_token":null}`,
			specialsFile: `{"eos_token":"<|im_end|>"}`,
		}, "<|im_start|><|im_end|>False", "<|im_start|><|im_end|>False"},
	} {
		codec := must(Load(t.Context(), modelFolder(t, c.files)))
		plain, forTools := must(renderText(codec, chatOf())), must(renderText(codec, must(parse(Chat, sameChat[Chat]))))
		if plain != c.plain || forTools != c.forTools {
			t.Errorf("%v: got %q and %q", c.files, plain, forTools)
		}
	}
}

func TestABadTemplateLeavesCompletions(t *testing.T) {
	for source, want := range map[string]string{"": "no chat template", "\n{% include 'x' %}": `line 2: the tag "include"`} {
		codec := must(Load(t.Context(), modelFolder(t, map[string]string{templateFile: source})))
		if _, err := codec.Tokens(nil, chatOf()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if tokens := must(codec.Tokens(nil, must(parse(Completion, `{"prompt":" the of"}`)))); len(tokens) != 2 {
			t.Errorf("got %v", tokens)
		}
	}
}

func useHub(t *testing.T, url string) {
	for name, value := range map[string]string{"HF_ENDPOINT": url, "HF_HOME": t.TempDir(), "HF_HUB_CACHE": "", "HF_TOKEN": "", "HF_HUB_OFFLINE": ""} {
		t.Setenv(name, value)
	}
}

func TestLoadFromTheHubAndMistypedNames(t *testing.T) {
	dir := modelFolder(t, map[string]string{templateFile: "hub"})
	hub := httptest.NewServer(http.StripPrefix("/org/model/resolve/main/", http.FileServer(http.Dir(dir))))
	defer hub.Close()
	useHub(t, hub.URL)
	for _, name := range []string{"org/model", dir, filepath.Join(dir, tokenizerFile)} {
		if got := must(renderText(must(Load(t.Context(), name)), chatOf())); got != "hub" || IsPath(name) == (name == "org/model") {
			t.Errorf("%s: got %q, and IsPath says %v", name, got, IsPath(name))
		}
	}
	for name, want := range map[string]string{
		"./typo": "no such folder", dir + "x": "no such folder", "org/typo": "not found", t.TempDir(): "no tokenizer.json",
		filepath.Join(dir, templateFile):                       "not a file",
		modelFolder(t, map[string]string{processorFile: "{x"}): processorFile,
	} {
		if _, err := Load(t.Context(), name); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v, want %q", name, err, want)
		}
	}
}

func TestLoadFindsEveryVocabularyOnTheHub(t *testing.T) {
	for want, files := range map[string]Files{
		"<s>[INST]Hi[/INST]": tekkenFiles(13),
		"<|im_user|>user<|im_middle|>Hi<|im_end|><|im_assistant|>assistant<|im_middle|><think>": kimiFiles(),
	} {
		hub := httptest.NewServer(http.StripPrefix("/org/model/resolve/main/", http.FileServer(http.Dir(folderOf(t, files)))))
		defer hub.Close()
		useHub(t, hub.URL)
		codec := must(Load(t.Context(), "org/model"))
		if got := string(codec.tokenizer.AppendText(nil, must(codec.Tokens(nil, chatOf(say("user", "Hi")))))); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestFilesOutliveTheirFolder(t *testing.T) {
	dir := modelFolder(t, map[string]string{toolTemplateFile: "tools", "README.md": "not read"})
	files := must(ReadFiles(t.Context(), dir))
	check(t, os.Truncate(filepath.Join(dir, toolTemplateFile), MaxFilesBytes))
	if _, err := ReadFiles(t.Context(), dir); !errors.Is(err, errFilesTooLarge) {
		t.Errorf("files over the bound give %v", err)
	}
	if got := must(renderText(must(files.Codec()), must(parse(Chat, sameChat[Chat])))); got != "tools" || len(files) != 2 {
		t.Errorf("%d files render %q", len(files), got)
	}
}
