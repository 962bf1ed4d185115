package prompt

import (
	"encoding/base64"
	"os"
	"path/filepath"
	"testing"
)

// smallRanks is a vocabulary of our own, in base64: each byte, and each pair of ASCII characters. Since any two
// of those can merge, text that is cut in the wrong place gives other tokens.
func smallRanks() (tokens []string) {
	for b := range 256 {
		tokens = append(tokens, base64.StdEncoding.EncodeToString([]byte{byte(b)}))
	}
	for pair := range 128 * 128 {
		tokens = append(tokens, base64.StdEncoding.EncodeToString([]byte{byte(pair / 128), byte(pair % 128)}))
	}
	return tokens
}

func folderOf(tb testing.TB, files Files) string {
	dir := tb.TempDir()
	for name, data := range files {
		check(tb, os.WriteFile(filepath.Join(dir, name), data, 0o600))
	}
	return dir
}
