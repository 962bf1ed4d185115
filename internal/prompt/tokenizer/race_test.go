//go:build race

package tokenizer

import (
	"os/exec"
	"testing"
)

func init() { underRaceDetector = true }

// The race detector slows the heavy tests many times over, and each of them works on one
// goroutine. So they skip themselves, and run here in a build without it.
func TestAllWithoutRaceDetector(t *testing.T) {
	t.Parallel()
	output, err := exec.CommandContext(t.Context(), "go", "test", "-race=false", "-count=1", "-vet=off", "-v", ".").CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	t.Logf("%s", output)
}
