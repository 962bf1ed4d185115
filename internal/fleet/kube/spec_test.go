package kube

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stoker-llm/stoker/internal/engine"
)

// specsOf returns the workers of one pod, or an error if it cannot be read.
func specsOf(text string, ports []int, overrides string) (specs []engine.Spec, err error) {
	var object unstructured.Unstructured
	if err := object.UnmarshalJSON([]byte(text)); err != nil {
		return nil, err
	}
	p, err := readPod(&object)
	if err != nil {
		return nil, err
	}
	s := survey{Watcher: &Watcher{pool: &pool{ports: ports}}}
	s.pattern, err = parsePattern(overrides)
	s.engines = []*record{{pod: p, firstReady: p.ready}}
	s.engines[0].ports = s.portsOf(s.engines[0])
	s.giveRoles()
	for _, worker := range s.list().Workers {
		specs = append(specs, worker.Spec)
	}
	return specs, err
}

func podText(labels, spec, address string) string {
	return fmt.Sprintf(`{"kind":"Pod","metadata":{"name":"a","labels":{%s}},"spec":{%s},
		"status":{"podIP":%q,"conditions":[{"type":"Ready","status":"True"}]}}`, labels, spec, address)
}

func TestAPodsWorkers(t *testing.T) {
	declaring := func(ports string) string { return `"containers":[{"ports":[` + ports + `]}]` }
	const follower = `"leaderworkerset.sigs.k8s.io/worker-index":"1"`
	for _, c := range []struct {
		labels, spec, overrides string
		ports                   []int
		want                    string
	}{
		{want: "http://[fd00::5]:8000,id=a"},
		{spec: declaring(`{"containerPort":8000},{"name":"http","containerPort":8200}`), want: "http://[fd00::5]:8200,id=a"},
		{spec: declaring(`{"containerPort":5557},{"containerPort":8000}`), want: "http://[fd00::5]:8000,id=a"},
		{spec: declaring(`{"containerPort":30000},{"containerPort":53,"protocol":"UDP"}`), want: "http://[fd00::5]:30000,id=a"},
		{spec: declaring(`{"containerPort":30000},{"containerPort":5557}`)},
		{spec: declaring(`{"name":"http","containerPort":1}`), ports: []int{2}, want: "http://[fd00::5]:2,id=a"},
		{spec: `"initContainers":[{"ports":[{"containerPort":1}]},{"restartPolicy":"Always","ports":[{"containerPort":2}]}]`, want: "http://[fd00::5]:2,id=a"},
		{labels: follower},
		{labels: follower, spec: declaring(`{"containerPort":8001}`), ports: []int{8000, 8001}, want: "http://[fd00::5]:8001,id=a:8001"},
		{labels: `"leaderworkerset.sigs.k8s.io/worker-index":"0"`, want: "http://[fd00::5]:8000,id=a"},
		{labels: `"llm-d.ai/role":"decode"`, want: "http://[fd00::5]:8000,id=a"},
		{labels: `"llm-d.ai/role":"encode-prefill"`, want: "http://[fd00::5]:8000,id=a,role=prefill"},
		{labels: `"llm-d.ai/role":"prefill","stoker/role":"decode"`, overrides: "role=both", want: "http://[fd00::5]:8000,id=a,role=decode"},
		{overrides: "https,role=both,block-size=64", want: "https://[fd00::5]:8000,id=a,role=both,block-size=64"},
		{
			overrides: "events=5557,replay=off", ports: []int{1, 2},
			want: "http://[fd00::5]:1,id=a:1,events=tcp://*:5557,replay=off http://[fd00::5]:2,id=a:2,events=tcp://*:5558,replay=off",
		},
	} {
		specs, err := specsOf(podText(c.labels, c.spec, "fd00::5"), c.ports, c.overrides)
		if got := fmt.Sprint(specs); err != nil || got != "["+c.want+"]" {
			t.Errorf("%+v: got %s, %v", c, got, err)
		}
	}
}

// Whatever a pod says, its worker is at its own address, with no settings but a role.
func FuzzPod(f *testing.F) {
	f.Add(podText(`"stoker/role":"both"`, `"containers":[{"ports":[{"containerPort":1}]}]`, "10.0.0.5"))
	f.Add(podText(`"stoker/role":"both,store=/x"`, `"containers":[{"ports":[{"containerPort":65536}]}]`, "10.0.0.5"))
	f.Add(podText("", `"containers":7`, "fe80::1%eth0/x"))
	f.Fuzz(func(t *testing.T, text string) {
		specs, _ := specsOf(text, nil, "")
		for _, spec := range specs {
			plain, err := engine.ParseSpec(spec.URL)
			plain.ID, plain.Role = spec.ID, spec.Role
			if err != nil || plain != spec {
				t.Errorf("%v: %v", spec, err)
			}
		}
	})
}

func TestBadSettingsAreNamed(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("KUBECONFIG", filepath.Join(dir, "absent"))
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	broken := filepath.Join(dir, "broken")
	if err := os.WriteFile(broken, []byte("clusters: 7"), 0o600); err != nil {
		t.Fatal(err)
	}
	overriding := func(text string) Config { return Config{Selector: "app", Overrides: text} }
	for config, want := range map[Config]string{
		{Selector: "app: vllm"}:             `--kube-selector "app: vllm" is not a label selector`,
		{Selector: " "}:                     "names no label",
		{Selector: "a", Pool: "b"}:          "not both",
		{Port: 8000}:                        "need --kube-selector",
		{DeletionCost: true}:                "need --kube-selector",
		{Pool: "llm/chat"}:                  "--kube-namespace",
		{Pool: "chat", Port: 1}:             "targetPorts",
		{Selector: "a", Port: 65536}:        "--kube-port",
		{Selector: "a", Namespace: "a,b"}:   "--kube-namespace",
		overriding("hunter2"):               "KEY=VALUE between commas",
		overriding("evnts=1"):               "did you mean events",
		overriding("api-key=hunter2"):       "--engine-api-key",
		overriding("apikey=hunter2"):        "api-key",
		overriding("store=/run/s"):          "only one pod",
		overriding("advertise=a:1"):         "only one pod",
		overriding("events=ipc:///run/kv"):  "as a port",
		overriding("events=bind:5557"):      "as a port",
		{Selector: "a"}:                     "no kubeconfig in " + filepath.Join(dir, "absent"),
		{Selector: "a", Kubeconfig: broken}: broken,
	} {
		_, err := Open(config, Router{})
		if err == nil || !strings.Contains(err.Error(), want) || slices.ContainsFunc([]string{"\n", "hunter2"}, func(s string) bool { return strings.Contains(err.Error(), s) }) {
			t.Errorf("%+v: got %v, want one line that has %q", config, err, want)
		}
	}
}
