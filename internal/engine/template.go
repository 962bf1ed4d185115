package engine

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
)

// maxSetting bounds a chat template, or its default arguments. A longer one counts as unknown.
const maxSetting = 256 << 10

// setting returns a copy of text, which does not keep its page alive, or "" if it is too long.
func setting(text string) string {
	if len(text) > maxSetting {
		return ""
	}
	return strings.Clone(text)
}

func isJinja(text string) bool { return strings.Contains(text, "{{") }

// showsTemplate takes what an engine gives as its chat template: the text, a built-in name or a file on its machine.
func (i *Info) showsTemplate(shown string) {
	if isJinja(shown) {
		i.Template = setting(shown)
	} else {
		i.TemplateName = setting(shown)
	}
}

// readTemplate fills in the text of a template that SGLang names by its file. That works
// beside the engine, and wherever the same volume is mounted. Like the engine, it reads the file once.
func (i *Info) readTemplate(last *Info) {
	if i.TemplateName == "" {
		return
	}
	if last != nil && last.Template != "" && last.TemplateName == i.TemplateName && last.Started.Equal(i.Started) {
		i.Template = last.Template
		return
	}
	text, err := readJinjaFile(i.TemplateName)
	if err != nil {
		i.warnf("the engine's chat template %.200q cannot be read here (%v), so the model's own is tried: "+
			"give the engine a .jinja file by its full path, and run stoker agent beside it", i.TemplateName, err)
		return
	}
	// SGLang drops the newlines at both ends, and makes a real one of each written \n.
	i.Template = strings.ReplaceAll(strings.Trim(strings.ReplaceAll(text, "\r\n", "\n"), "\n"), `\n`, "\n")
}

// readJinjaFile reads nothing but a template, since the path comes from the engine and an agent publishes the text.
func readJinjaFile(path string) (string, error) {
	if !strings.HasSuffix(path, ".jinja") {
		return "", errors.New("it is no .jinja file")
	}
	if stat, err := os.Stat(path); err != nil || !stat.Mode().IsRegular() { // To open a pipe would block.
		return "", errors.New("there is no such file")
	}
	file, err := os.Open(path)
	if err != nil {
		return "", errors.Unwrap(err)
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxSetting+1))
	switch {
	case err != nil:
		return "", errors.Unwrap(err)
	case len(text) > maxSetting:
		return "", fmt.Errorf("it is over %d KiB", maxSetting>>10)
	case !isJinja(string(text)):
		return "", errors.New("it holds no template")
	}
	return strings.ToValidUTF8(string(text), "\ufffd"), nil
}
