// Package textfile reads the files that people edit.
package textfile

import (
	"fmt"
	"io"
	"os"

	"github.com/dustin/go-humanize"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// NewReader returns the text in r as UTF-8. It may be UTF-8, or UTF-16 with a
// byte-order mark. The mark is dropped, and bytes that are not text become U+FFFD.
func NewReader(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(unicode.UTF8.NewDecoder()))
}

// Read returns a file's text, as NewReader gives it, if that is at most limit bytes. An error names the path.
func Read(path string, limit int) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(NewReader(file), int64(limit)+1))
	if len(text) > limit {
		return "", fmt.Errorf("%s is larger than %s", path, humanize.IBytes(uint64(limit)))
	}
	return string(text), err
}
