package main

import (
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// This fails as soon as a dependency with no licence file is added, and not at the next release.
func TestNoticesCoverWhatIsLinked(t *testing.T) {
	text, err := target{testenv.Root(t), "linux", "amd64"}.notices()
	if err != nil {
		t.Fatal(err)
	}
	for want, linked := range map[string]bool{
		"==== Go: LICENSE ====\n\nCopyright":  true,
		"==== github.com/alecthomas/kong v":   true,
		"==== github.com/prometheus/common v": true, // Linked only through another module.
		": NOTICE ====":                       true,
		": s2/LICENSE ====":                   true, // A package with a licence of its own.
		"go.uber.org/goleak":                  false,
		": ../":                               false, // It would name a folder of this machine.
		testenv.Root(t):                       false,
	} {
		if strings.Contains(string(text), want) != linked {
			t.Errorf("whether the notices hold %q: want %v", want, linked)
		}
	}
}
