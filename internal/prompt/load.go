package prompt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync"
	"testing/fstest"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/prompt/jinja"
	"github.com/stoker-llm/stoker/internal/prompt/jsonscan"
	"github.com/stoker-llm/stoker/internal/prompt/tokenizer"
)

const (
	tokenizerFile    = "tokenizer.json"
	kimiFile         = "tiktoken.model"
	tekkenFile       = "tekken.json"
	paramsFile       = "params.json" // stands beside weights in Mistral's own format
	configFile       = "tokenizer_config.json"
	modelConfigFile  = "config.json"
	specialsFile     = "special_tokens_map.json"
	templateFile     = "chat_template.jinja"
	toolTemplateFile = "additional_chat_templates/tool_use.jinja"
	processorFile    = "chat_template.json"
	// maxTemplateBytes is far more than any published template needs.
	maxTemplateBytes = 1 << 20
)

// A model is what its files say, whichever engine runs them.
type model struct {
	tokenizer       *tokenizer.Tokenizer
	plain, forTools *chatTemplate
	specials        []jinja.Entry     // bos_token and the like, for its templates
	config          jsonscan.Value    // config.json, which names its architecture
	kimi            bool              // its tokenizer is Moonshot's class
	tekken          *tokenizer.Tekken // or nil
	mistralFormat   bool              // vLLM prefers tekken.json to the other files
}

var builtIn = sync.OnceValues(func() (*Codec, error) { return loadFiles(builtin.Files()) })

// Load reads a model's tokenizer and chat templates from a folder, from the
// Hugging Face hub (OWNER/MODEL, with an optional @REVISION), or for
// builtin.Model from the binary. A template that is missing or not understood
// is no error here; Tokens reports it for each chat.
func Load(ctx context.Context, nameOrDir string) (*Codec, error) {
	if nameOrDir == builtin.Model {
		return builtIn()
	}
	files, err := ReadFiles(ctx, nameOrDir)
	if err != nil {
		return nil, err
	}
	codec, err := files.Codec()
	if err != nil {
		return nil, fmt.Errorf("tokenizer %q: %w", nameOrDir, err)
	}
	return codec, nil
}

// Codec builds what Load would of these files, under the zero Rules. It keeps no reference to them.
func (f Files) Codec() (*Codec, error) {
	folder, size := fstest.MapFS{}, 0
	for name, data := range f {
		folder[name] = &fstest.MapFile{Data: data}
		size += len(data)
	}
	if size > MaxFilesBytes {
		return nil, errFilesTooLarge
	}
	return loadFiles(folder)
}

func loadFiles(files fs.FS) (*Codec, error) {
	m := new(model)
	if err := m.loadTokenizers(files); err != nil {
		return nil, err
	}
	return m.loadTemplates(files)
}

// loadTemplates reads all but the tokenizers, which m already has.
func (m *model) loadTemplates(files fs.FS) (*Codec, error) {
	r := fileReader{files: files}
	config := r.json(configFile)
	m.config = r.json(modelConfigFile)
	specials := specialTokens(config)
	if !config.Get("added_tokens_decoder").Present() { // Only older folders use the second file.
		specials = append(specials, specialTokens(r.json(specialsFile))...)
	}
	plain, forTools := r.text(templateFile), r.text(toolTemplateFile)
	if plain == "" {
		plain = namedTemplate(config.Get("chat_template"), "default")
		forTools = cmp.Or(forTools, namedTemplate(config.Get("chat_template"), "tool_use"))
	}
	// vLLM prefers a multimodal processor's template, unless there are tools.
	processor := r.json(processorFile).Get("chat_template").Text()
	plain, forTools = cmp.Or(processor, plain), cmp.Or(forTools, plain, processor)
	if r.err != nil {
		return nil, r.err
	}
	if max(len(plain), len(forTools)) > maxTemplateBytes {
		return nil, fmt.Errorf("the chat template is longer than %d bytes", maxTemplateBytes)
	}
	m.specials, m.plain = specials, newChatTemplate(plain, specials)
	m.forTools = m.plain
	if forTools != plain {
		m.forTools = newChatTemplate(forTools, specials)
	}
	return m.codec(Rules{}).Under(Rules{}), nil
}

// loadTokenizers loads both of Mistral's, if the folder has both, since engines choose differently.
func (m *model) loadTokenizers(files fs.FS) (err error) {
	has := func(name string) bool {
		_, err := fs.Stat(files, name)
		return err == nil
	}
	if has(tekkenFile) {
		m.tekken, err = tokenizer.LoadTekken(files)
		if err != nil {
			return err
		}
		m.tokenizer, m.mistralFormat = m.tekken.Tokenizer, has(paramsFile) || !has(tokenizerFile)
	}
	config := new(fileReader{files: files}).json(configFile) // The tokenizer reports a fault in it.
	m.kimi = has(kimiFile) && (!has(tokenizerFile) || config.Get("tokenizer_class").Text() == "TikTokenTokenizer")
	switch {
	case m.kimi:
		m.tokenizer, err = tokenizer.LoadKimi(files)
	case has(tokenizerFile) || m.tekken == nil:
		m.tokenizer, err = tokenizer.Load(files)
		if err != nil && m.mistralFormat { // Engines do not read it either.
			m.tokenizer, err = m.tekken.Tokenizer, nil
		}
	}
	return err
}

// A fileReader reads files that may be missing, and keeps the first error.
type fileReader struct {
	files fs.FS
	err   error
}

func (r *fileReader) text(name string) string {
	data, err := fs.ReadFile(r.files, name)
	if !errors.Is(err, fs.ErrNotExist) {
		r.err = cmp.Or(r.err, err)
	}
	return string(data)
}

func (r *fileReader) json(name string) jsonscan.Value {
	// Python writes an unbounded length as Infinity, which is not JSON.
	text := strings.ReplaceAll(r.text(name), `": Infinity`, `": null`)
	v, err := jsonscan.Parse(cmp.Or(strings.TrimPrefix(text, "\ufeff"), "null"))
	if err != nil {
		r.err = cmp.Or(r.err, fmt.Errorf("%s: %w", name, err))
	}
	return v
}

// namedTemplate picks from a list of templates. A lone one is the default.
func namedTemplate(templates jsonscan.Value, name string) string {
	for t := range templates.Elements() {
		if t.Get("name").Text() == name {
			return strings.Clone(t.Get("template").Text())
		}
	}
	if name == "default" {
		return strings.Clone(templates.Text())
	}
	return ""
}

// specialTokens returns the variables such as bos_token that a file defines.
func specialTokens(config jsonscan.Value) (tokens []jinja.Entry) {
	for _, object := range []jsonscan.Value{config, config.Get("extra_special_tokens")} {
		for name, v := range object.Members() {
			if v.Kind() == jsonscan.Object {
				v = v.Get("content")
			}
			if strings.HasSuffix(name, "_token") && v.Kind() == jsonscan.String {
				tokens = append(tokens, jinja.Entry{Key: strings.Clone(name), Value: jinja.NewText(strings.Clone(v.Text()))})
			}
		}
	}
	return tokens
}
