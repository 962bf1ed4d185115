//go:build race

package tokenizer

import (
	"os/exec"
	"testing"
)

func init() { underRaceDetector = true }

// The race detector makes loading the real tokenizers ten times slower, and one goroutine does
// it all. So the tests that need them skip themselves, and run here in a build without it.
func TestRealFamiliesWithoutRaceDetector(t *testing.T) {
	t.Parallel()
	output, err := exec.CommandContext(t.Context(), "go", "test", "-race=false", "-count=1", "-vet=off", "-v", ".").CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	t.Logf("%s", output)
}
