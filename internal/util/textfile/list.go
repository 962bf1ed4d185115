package textfile

import (
	"fmt"
	"iter"
	"os"
	"regexp"
	"strings"
)

// ReadRegular is Read for a path that is polled: it refuses a pipe, which would
// block. Opening the path anew each time follows renames and swapped links.
func ReadRegular(path string, limit int) (string, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a regular file", path)
	}
	return Read(path, limit)
}

var (
	lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")
	// A # inside a word may be part of a key.
	comment = regexp.MustCompile(`(^|\s)#.*`)
)

// Lines yields the number and the trimmed text of each line that holds more than a # comment.
func Lines(text string) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		number := 0
		for line := range strings.Lines(lineEnds.Replace(text)) {
			number++
			if line = strings.TrimSpace(line); strings.Contains(line, "#") {
				line = strings.TrimSpace(comment.ReplaceAllString(line, ""))
			}
			if line != "" && !yield(number, line) {
				return
			}
		}
	}
}
