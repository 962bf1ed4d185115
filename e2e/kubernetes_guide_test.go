//go:build e2e

package e2e

import (
	"errors"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// guideBlock returns the first block of code below a heading of docs/kubernetes.md.
func guideBlock(t *testing.T, heading string) string {
	t.Helper()
	guide, err := os.ReadFile("../docs/kubernetes.md")
	block := regexp.MustCompile("(?s)\n## " + heading + "\n.*?```\\w+\n(.*?)```").FindSubmatch(guide)
	if block == nil {
		t.Fatalf("the guide has no code below %q (%v)", heading, err)
	}
	return string(block[1])
}

// follow runs the guide's first commands and those below a heading, in a copy of deploy, and returns
// their output. It leaves out docker and port-forward, which need a real machine.
func (k kubeRig) follow(heading string) (dir, output string) {
	k.t.Helper()
	script := guideBlock(k.t, "An image and a Secret")
	if heading != "" {
		script += guideBlock(k.t, heading)
	}
	script = strings.ReplaceAll(script, "\\\n", "")
	if commands := strings.Count(script, "\n") + strings.Count(script, "&&"); commands >= 10 {
		k.t.Errorf("%s takes %d commands", heading, commands)
	}
	cmd := k.Command("sh", "-ec", regexp.MustCompile(`(?m)^(docker|kubectl port-forward) .*`).ReplaceAllString(script, ""))
	cmd.Dir = k.t.TempDir()
	if err := os.CopyFS(filepath.Join(cmd.Dir, "deploy"), os.DirFS("../deploy")); err != nil {
		k.t.Fatal(err)
	}
	out, err := cmd.CombinedOutput()
	if err != nil {
		k.t.Fatalf("%v\n%s", err, out)
	}
	return cmd.Dir, string(out)
}

// converse fails the test unless a conversation of the guide's user finds its cache.
func (k kubeRig) converse(dir string, c chatter) {
	k.t.Helper()
	key, err := os.ReadFile(filepath.Join(dir, "keys"))
	c.key = strings.TrimSpace(string(key))
	for turn := 0; turn < 5 && err == nil; turn++ {
		err = c.turn(k.t.Context(), map[bool]int{true: 600, false: 10}[turn == 0], 5)
	}
	if err != nil || c.cached < c.prompt*8/10 {
		k.t.Errorf("%d of %d tokens were cached: %v", c.cached, c.prompt, err)
	}
}

func TestKubernetesGuideForADeployment(t *testing.T) {
	onNode(t, func(k kubeRig) {
		k.runOwnEngines("{app: vllm}")
		forwarded, err := net.Listen("tcp", "127.0.0.1:8080")
		if err != nil {
			t.Fatal(err)
		}
		defer forwarded.Close()
		service, _ := url.Parse(frontDoor)
		forward := httputil.NewSingleHostReverseProxy(service)
		forward.Transport = k.Client().Transport
		go http.Serve(forwarded, forward) //nolint:errcheck // It ends with the listener.

		dir, out := k.follow("Before a Deployment")
		if !strings.Contains(out, `"id":"`+chartModel) {
			t.Errorf("the model is not listed:\n%s", out)
		}
		k.converse(dir, chatter{client: k.Client(), url: frontDoor})
	})
}

func TestKubernetesGuideForLLMD(t *testing.T) {
	onNode(t, func(k kubeRig) {
		k.Define("inferencepools")
		k.runOwnEngines("{llm-d.ai/model: qwen, llm-d.ai/role: decode}")
		k.Apply(`
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {name: qwen}
spec:
  selector: {matchLabels: {llm-d.ai/model: qwen}}
  targetPorts: [{number: 8000}]
  endpointPickerRef: {name: qwen-epp, port: {number: 9002}, failureMode: FailOpen}`)
		dir, _ := k.follow("Beside llm-d")
		k.converse(dir, chatter{client: http.DefaultClient, url: k.gatewayOf("qwen", false)})
	})
}

func TestKubernetesGuideForAFleet(t *testing.T) {
	onNode(t, func(k kubeRig) {
		restrict(k.Cluster)
		k.Define("podmonitors")
		k.StartKEDAStandIn()
		dir, _ := k.follow("A whole fleet")
		k.converse(dir, chatter{client: k.Client(), url: frontDoor})
	})
}

func TestKubernetesGuideForKustomize(t *testing.T) {
	onNode(t, func(k kubeRig) {
		restrict(k.Cluster)
		for _, name := range strings.Fields("a b c d e f") {
			k.Apply("apiVersion: v1\nkind: PersistentVolume\nmetadata: {name: " + name + "}\n" +
				"spec: {capacity: {storage: 1Ti}, accessModes: [ReadWriteOnce], hostPath: {path: /unused}}")
		}
		dir, _ := k.follow("")
		mine := filepath.Join(dir, "deploy/kubernetes/mine")
		overlay := strings.Replace(guideBlock(t, "Without Helm"), "../base", "../store", 1)
		if err := errors.Join(os.Mkdir(mine, 0o700), os.WriteFile(mine+"/kustomization.yaml", []byte(overlay), 0o600)); err != nil {
			t.Fatal(err)
		}
		k.Kubectl("apply", "--kustomize", mine)
		k.Kubectl("rollout", "status", "statefulset/engine", "--timeout=3m")
		k.Kubectl("rollout", "status", "deployment/stoker", "--timeout=3m")
		k.converse(dir, chatter{client: k.Client(), url: frontDoor, model: "Qwen/Qwen3-14B"})
	})
}
