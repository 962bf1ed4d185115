package kubetest

import (
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// images are the static programs that stand for container images.
type images struct {
	stoker, nats string
	mockFlags    []string
}

func findImages(t *testing.T, mockFlags []string) images {
	return images{filepath.Join(testenv.Root(t), "bin", "stoker"), testenv.Installed(t, "nats", "nats-server"), mockFlags}
}

// command returns what to run for a container's image and its command line.
func (i images) command(image string, words []string) (binary string, args []string, err error) {
	switch name, _, _ := strings.Cut(path.Base(image), ":"); {
	case name == "stoker":
		return i.stoker, words, nil
	case name == "nats":
		return i.nats, words, nil
	case strings.HasPrefix(name, "vllm") && len(words) > 2 && words[0] == "vllm" && words[1] == "serve":
		return i.stoker, slices.Concat(mockOf(words[2], words[3:]), i.mockFlags), nil
	}
	return "", nil, fmt.Errorf("nothing stands for %s running %q", image, words)
}

// mockOf translates vLLM's flags. Like vLLM, the mock breaks off its requests on SIGTERM.
func mockOf(model string, flags []string) []string {
	args, events := []string{"mock", "--listen=:8000", "--model=" + model}, []string{"--no-events"}
	for _, flag := range flags {
		switch name, value, _ := strings.Cut(flag, "="); {
		case name == "--kv-events-config":
			events = []string{"--events-port=5557", "--replay-port=5657"}
		case name == "--kv-transfer-config" && strings.Contains(value, "NixlConnector"):
			args = append(args, "--role=both")
		}
	}
	return append(args, events...)
}
