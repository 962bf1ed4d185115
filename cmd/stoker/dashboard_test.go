package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// TestDashboard drives the page in headless Chromium, against the real binary.
// The scenarios are in testdata/dashboard. With SCREENSHOTS set to a folder, they leave pictures there.
func TestDashboard(t *testing.T) {
	t.Parallel()
	browser := filepath.Dir(testenv.Installed(t, "browser", "chromium"))
	binary := filepath.Join(t.TempDir(), "stoker")
	build := exec.CommandContext(t.Context(), "go", "build", "-o", binary, ".")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	// Reading the scenarios here makes the test cache depend on them.
	if err := os.CopyFS(filepath.Join(filepath.Dir(binary), "scenarios"), os.DirFS("testdata/dashboard")); err != nil {
		t.Fatal(err)
	}
	for _, scenario := range []string{"demo", "fleet"} {
		t.Run(scenario, func(t *testing.T) {
			t.Parallel()
			node := exec.CommandContext(t.Context(), "node", filepath.Join(filepath.Dir(binary), "scenarios", scenario+".mjs"))
			node.Env = append(os.Environ(), "BINARY="+binary, "BROWSER_DIR="+browser, "SCREENSHOTS="+os.Getenv("SCREENSHOTS"))
			node.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
			output, err := node.CombinedOutput()
			if node.Process != nil {
				_ = syscall.Kill(-node.Process.Pid, syscall.SIGKILL) // Whatever a crash left running.
			}
			if err != nil {
				t.Errorf("%v\n%s", err, output)
			}
		})
	}
}
