// Package textfile reads the small files that people edit.
package textfile

import (
	"fmt"
	"io"
	"os"

	"github.com/dustin/go-humanize"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns a file's text, if it is at most limit bytes. The file is UTF-8,
// or UTF-16 with a byte-order mark. The mark is dropped, and bytes that are not
// text become U+FFFD. An error names the path.
func Read(path string, limit int) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(unicode.UTF8.NewDecoder())), int64(limit)+1))
	if len(text) > limit {
		return "", fmt.Errorf("%s is larger than %s", path, humanize.IBytes(uint64(limit)))
	}
	return string(text), err
}
