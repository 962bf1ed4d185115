package discovery

import (
	"fmt"
	"strings"

	"github.com/stoker-llm/stoker/internal/util/textfile"
)

// maxFileBytes bounds the file, with room for a full fleet's long lines.
const maxFileBytes = 8 << 20

// parseList reads one entry a line. An error names the path and the line.
func parseList(path, text string) ([]Entry, error) {
	type listed struct {
		Entry
		line int
	}
	var entries []Entry
	byID := map[string]listed{}
	for number, line := range textfile.Lines(text) {
		if strings.ContainsAny(line, "\ufffd\x00") {
			return nil, fmt.Errorf("%s:%d: this is not text; save the file as UTF-8", path, number)
		}
		entry, err := ParseEntry(line)
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, number, err)
		}
		switch first, taken := byID[entry.Spec.ID]; {
		case !taken:
			byID[entry.Spec.ID], entries = listed{entry, number}, append(entries, entry)
		case first.Entry != entry:
			return nil, fmt.Errorf("%s:%d: line %d has a different worker with the id %q; give one another with id=", path, number, first.line, entry.Spec.ID)
		}
	}
	return entries, nil
}

// A listFile is the last good content of a file of workers.
type listFile struct {
	path    string
	entries []Entry
	change  textfile.Change[reading]
}

type reading struct{ text, problem string }

func openList(path string) (*listFile, error) {
	text, err := textfile.ReadRegular(path, maxFileBytes)
	if err != nil {
		return nil, err
	}
	entries, err := parseList(path, text)
	return &listFile{path: path, entries: entries, change: textfile.Since(reading{text: text})}, err
}

// refresh takes up a change once two readings in a row agree, so that a file
// caught between its truncation and its writing drains nobody. It reports each
// change once, with an error if the entries stay as they were.
func (f *listFile) refresh() (changed bool, err error) {
	text, err := textfile.ReadRegular(f.path, maxFileBytes)
	now := reading{text: text}
	if err != nil {
		now.problem = err.Error()
	}
	if !f.change.Settled(now) {
		return false, nil
	}
	if err != nil {
		return true, err
	}
	if strings.TrimSpace(text) == "" && len(f.entries) > 0 { // As a failed script leaves it.
		return true, fmt.Errorf("%s is empty; to drain all its workers, leave a # comment in it", f.path)
	}
	entries, err := parseList(f.path, text)
	if err == nil {
		f.entries = entries
	}
	return true, err
}
