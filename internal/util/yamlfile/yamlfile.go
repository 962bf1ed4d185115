// Package yamlfile parses YAML that people have written, with errors that name a line.
package yamlfile

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v4"
)

// A File is where a text came from.
type File struct{ Path string }

// ErrorAt returns an error that names the file and a line.
func (f File) ErrorAt(line int, format string, args ...any) error {
	return fmt.Errorf("%s:%d: %w", f.Path, line, fmt.Errorf(format, args...))
}

// Parse returns the file's one document, or nil if it has none.
func (f File) Parse(text string) (top *yaml.Node, _ error) {
	// The YAML library gives no line for a character that it refuses.
	if at := strings.IndexFunc(text, func(r rune) bool { return unicode.IsControl(r) && !strings.ContainsRune("\t\r\n", r) }); at >= 0 {
		return nil, f.ErrorAt(1+strings.Count(text[:at], "\n"), "this is not text; save the file as UTF-8")
	}
	if start := strings.TrimSpace(text); strings.HasPrefix(start, "```") || strings.HasPrefix(start, "//") {
		return nil, f.ErrorAt(1+strings.Count(text[:strings.Index(text, start)], "\n"), "bad YAML: take out Markdown's ``` lines, and start a comment with #")
	}
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return top, nil
		case err != nil:
			return nil, f.syntaxError(text, err)
		case len(document.Content) == 0 || IsEmpty(document.Content[0]):
		case top != nil:
			return nil, f.ErrorAt(document.Line, "a second YAML document starts here; remove the ---")
		default:
			top = document.Content[0]
		}
	}
}

func (f File) syntaxError(text string, err error) error {
	bad, ok := errors.AsType[*yaml.LoadError](err)
	if !ok {
		return fmt.Errorf("%s is not YAML", f.Path)
	}
	line, problem := bad.Mark.Line, bad.Message
	switch {
	case strings.Contains(problem, "anchor"): // The message would quote it, and it may be a secret that starts with *.
		problem = "bad anchor or alias; put quotes around a value that starts with * or &"
	case strings.Contains(problem, "cannot start any token"):
		problem += "; indent with spaces, and put quotes around a value that starts with a sign"
	case strings.HasPrefix(bad.ContextMsg, "while scanning"): // The parser gives up later than the mistake.
		line = bad.ContextMark.Line
	}
	if before, _, found := strings.Cut(text, "\u00a0"); found { // As a copy from a web page has.
		problem += fmt.Sprintf("; line %d has a no-break space, which YAML does not take for a space", 1+strings.Count(before, "\n"))
	}
	return f.ErrorAt(max(line, 1), "bad YAML: %s", problem)
}

// Dealias returns the node that a *reference stands for, and any other as it is.
func Dealias(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}

// IsEmpty reports whether a value is null or left out.
func IsEmpty(node *yaml.Node) bool {
	return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null"
}
