package tokenizer

import (
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// The page after the text cannot be read, so reading too far is a crash.
func TestNothingIsReadPastTheText(t *testing.T) {
	size := os.Getpagesize()
	pages, err := unix.Mmap(-1, 0, 2*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(pages) }()
	if err := unix.Mprotect(pages[size:], unix.PROT_NONE); err != nil {
		t.Fatal(err)
	}
	tok := small{config: `{"tokenizer_class":"Qwen2Tokenizer"}`}.load(t)
	for _, unit := range []string{"a", " a", "1", " the\n", "缓"} {
		for n := range 200 {
			text := pages[size-n : size : size]
			copy(text, strings.Repeat(unit, n))
			if got, want := tok.Append(nil, text), wordByWord(tok, text); !slices.Equal(got, want) {
				t.Fatalf("%q: got %v, want %v", text, got, want)
			}
		}
	}
}
