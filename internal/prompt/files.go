package prompt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/stoker-llm/stoker/internal/prompt/builtin"
	"github.com/stoker-llm/stoker/internal/prompt/hub"
)

// MaxFilesBytes bounds the total size of a model's Files. The largest in use come to about 40 MB.
const MaxFilesBytes = 256 << 20

var errFilesTooLarge = fmt.Errorf("the tokenizer's files come to more than %d MiB", MaxFilesBytes>>20)

// A model has at least one of the vocabularies. modelFiles are all that the tokenizers and the templates read.
var (
	vocabularies = []string{tokenizerFile, kimiFile, tekkenFile}
	modelFiles   = append(slices.Clip(vocabularies),
		configFile, modelConfigFile, specialsFile, "added_tokens.json", paramsFile, templateFile, toolTemplateFile, processorFile)
)

const anyVocabulary = tokenizerFile + ", " + kimiFile + " or " + tekkenFile

// Files holds all that loading reads of a model, by path within its folder.
// An empty entry is not the same as none: of some files, only their presence counts.
type Files map[string][]byte

// IsPath reports whether Load takes nameOrDir for a path: it exists, or it
// cannot be the name of a model on the hub.
func IsPath(nameOrDir string) bool {
	_, err := os.Stat(nameOrDir)
	return nameOrDir != builtin.Model && (err == nil || !hub.IsName(nameOrDir))
}

// ReadFiles reads the files of the model that Load would, up to MaxFilesBytes in all.
func ReadFiles(ctx context.Context, nameOrDir string) (Files, error) {
	folder, err := openModel(ctx, nameOrDir)
	var files Files
	if err == nil {
		files, err = readFolder(folder)
	}
	if err != nil {
		return nil, fmt.Errorf("tokenizer %q: %w", nameOrDir, err)
	}
	return files, nil
}

func readFolder(folder fs.FS) (Files, error) {
	files, room := Files{}, MaxFilesBytes
	for _, name := range modelFiles {
		data, err := readAtMost(folder, name, room)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		files[name] = data
		room -= len(data)
	}
	return files, nil
}

func readAtMost(folder fs.FS, name string, room int) ([]byte, error) {
	switch info, err := fs.Stat(folder, name); {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular(): // Opening a pipe would wait for ever.
		return nil, fmt.Errorf("%s is not a regular file", name)
	case info.Size() > int64(room):
		return nil, errFilesTooLarge
	}
	return fs.ReadFile(folder, name)
}

func openModel(ctx context.Context, nameOrDir string) (fs.FS, error) {
	if nameOrDir == builtin.Model {
		return builtin.Files(), nil
	}
	if !IsPath(nameOrDir) {
		return fetchModel(ctx, nameOrDir)
	}
	dir := nameOrDir
	if rest, ok := strings.CutPrefix(dir, "~/"); ok { // A shell leaves the tilde in MODEL=~/dir.
		if home, err := os.UserHomeDir(); err == nil {
			dir = filepath.Join(home, rest)
		}
	}
	switch info, err := os.Stat(dir); {
	case errors.Is(err, fs.ErrNotExist):
		return nil, errors.New("no such folder")
	case err != nil:
		return nil, err
	case !info.IsDir() && slices.Contains(vocabularies, filepath.Base(dir)):
		dir = filepath.Dir(dir)
	case !info.IsDir():
		return nil, fmt.Errorf("expected a folder with a %s, not a file", anyVocabulary)
	}
	for _, name := range vocabularies {
		if _, err := os.Stat(filepath.Join(dir, name)); !errors.Is(err, fs.ErrNotExist) {
			return os.DirFS(dir), nil
		}
	}
	return nil, errors.New("the folder has no " + anyVocabulary)
}

// fetchModel tries each vocabulary as the file that must exist, and reports what was wrong with the first.
func fetchModel(ctx context.Context, name string) (_ fs.FS, first error) {
	for i := range vocabularies {
		files, err := hub.FromEnv().Fetch(ctx, name, slices.Concat(modelFiles[i:], modelFiles[:i]))
		if err == nil {
			return files, nil
		}
		first = cmp.Or(first, err)
	}
	return nil, fmt.Errorf("no such folder, and on the hub: %w", first)
}
