//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"go.yaml.in/yaml/v4"

	"github.com/stoker-llm/stoker/internal/util/kubetest"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

// chartVariants reach every branch of the templates between them.
var chartVariants = map[string][]string{
	"routers": example("routers", "pods.port=8001", "gateway.name=edge", "monitors.enabled=true", "monitors.labels.release=prometheus",
		"scaling.vllm.min=1", "scaling.vllm.max=4", "imagePullSecrets={registry}", "router.nodeSelector.pool=cpu",
		"router.tolerations[0].operator=Exists", "router.podAnnotations.team=ml", "router.env.LIMIT=20000000", "router.env.NODE.fieldRef.fieldPath=spec.nodeName"),
	"picker": example("picker", "picker.plaintext=true", "gateway.namespace=edge", "secretName=other", "networkPolicy.enabled=false"),
	"pool":   example("picker", "pods.selector=", "pods.port=0", "pods.inferencePool=qwen"),
	"fleet":  example("fleet"),
	"split": example("fleet", "engines.qwen.role=decode", "engines.qwen.surge=false", "engines.qwen.dataClaim=weights", "engineDefaults.env.UCX_TLS=tcp",
		"engines.prefill.model="+chartModel, "engines.prefill.role=prefill", "scaling.prefill.min=0", "scaling.prefill.max=2", "router.wakeTimeout=10m"),
	"stateful": example("fleet", "scaling=null", "engines.qwen.kind=StatefulSet", "engines.qwen.role=", "engines.qwen.dataClaim=weights", "picker.enabled=true"),
}

func TestKubernetesManifests(t *testing.T) {
	t.Parallel()
	c := kubetest.Start(t)
	c.Define("inferencepools", "httproutes", "podmonitors", "scaledobjects", "triggerauthentications")
	render := func(namespace string, flags []string) string {
		return c.Helm(append([]string{"template", "stoker", chart, "--namespace", namespace}, flags...)...)
	}

	for name, flags := range chartVariants {
		addNamespace(c, name)
		manifests := render(name, flags)
		if manifests != render(name, flags) {
			t.Errorf("%s renders differently each time", name)
		}
		c.Apply(manifests, "--namespace", name)
		checkPods(t, c, name)
	}
	scaling := filepath.Join(t.TempDir(), "scaling.yaml")
	if err := os.WriteFile(scaling, []byte(guideBlock(t, "Scaling")), 0o600); err != nil {
		t.Fatal(err)
	}
	c.Apply(render("default", append(example("routers"), "--values", scaling)))
	checkPicker(t, c)
	checkRules(t, c)
	checkRelease(t, c)
	checkRights(t, c)
	checkPolicies(t, c)
	checkRefusals(t, c)
	checkKustomize(t, c)
}

func addNamespace(c *kubetest.Cluster, name string) {
	c.Kubectl("create", "namespace", name)
	c.Kubectl("create", "serviceaccount", "default", "--namespace", name)
}

// checkPicker wants only the API's paths opened to a pool, and cleartext announced only where it is spoken.
func checkPicker(t *testing.T, c *kubetest.Cluster) {
	const path, protocol = "httproute {.spec.rules[*].matches[*].path.value}", "service {.spec.ports[1].appProtocol}"
	for question, want := range map[string]string{
		"routers " + path: "/", "picker " + path: "/v1", "pool " + path: "/v1",
		"picker " + protocol: "kubernetes.io/h2c", "pool " + protocol: "http2",
	} {
		words := strings.Fields(question)
		if got := strings.TrimSpace(c.Kubectl("get", words[1], "stoker", "--namespace", words[0], "--output=jsonpath="+words[2])); got != want {
			t.Errorf("%s: got %q, want %s", question, got, want)
		}
	}
}

// checkRules wants the text as it was written, which Helm would not keep if it read it as YAML.
func checkRules(t *testing.T, c *kubetest.Cluster) {
	const text = "  aliases:\n    3.10: {no: 90, \"é<b>\": 10} # {{ .Values }}"
	addNamespace(c, "rules")
	c.Apply(c.Helm(append([]string{"template", "stoker", chart, "--namespace=rules", "--set-literal", "router.rules=" + text}, example("routers")...)...), "--namespace=rules")
	checkPods(t, c, "rules")
	if got := c.Kubectl("get", "configmap/stoker-rules", "--namespace=rules", `--output=jsonpath=[{.data.rules\.yaml}]`); !strings.Contains(got, "["+text+"\n]") {
		t.Errorf("the rules became %q", got)
	}
}

// checkRelease has Helm read the chart as make release packs it.
func checkRelease(t *testing.T, c *kubetest.Cluster) {
	for version, number := range map[string]string{"v1.2.3": "1.2.3", "0123abc-dirty": "0.0.0+0123abc-dirty"} {
		dist := t.TempDir()
		shell(t, "go", "run", "../scripts/archive", "-version", version, "-out", dist, "-chart", chart)
		packed := filepath.Join(dist, "stoker-"+number+".tgz")
		c.Helm(append([]string{"lint", "--strict", packed}, example("fleet")...)...)
		if shown := c.Helm("show", "chart", packed); !strings.Contains(shown, "\nversion: "+number+"\n") {
			t.Errorf("the chart of %s is\n%s", version, shown)
		}
	}
}

// checkRights asks as the routers of a variant.
func checkRights(t *testing.T, c *kubetest.Cluster) {
	for question, want := range map[string]string{
		"routers watch pods": "yes", "routers patch pods": "no", "routers get pods": "no", "routers list secrets": "no",
		"routers list inferencepools": "no", "routers list pods --namespace=fleet": "no", "fleet patch pods": "yes", "fleet delete pods": "no",
		"pool watch inferencepools/qwen": "yes", "pool watch inferencepools/other": "no",
	} {
		words := strings.Fields(question)
		out, _ := c.Command("kubectl", append([]string{"auth", "can-i", "--kubeconfig", c.KubeconfigOf(words[0], "stoker")}, words[1:]...)...).Output()
		if got := strings.TrimSpace(string(out)); got != want {
			t.Errorf("%s: got %q, want %s", question, got, want)
		}
	}
}

func checkRefusals(t *testing.T, c *kubetest.Cluster) {
	addNamespace(c, "refused")
	c.Kubectl("create", "secret", "generic", "stoker", "--namespace=refused", "--from-literal=admin-token=a", "--from-literal=bus-token=b", "--from-literal=tenant-secret=c")
	for cause, flags := range map[string][]string{
		"set image":                      nil,
		"exactly one of":                 example("routers", "pods.inferencePool=qwen"),
		"'selecter' not allowed":         example("routers", "pods.selecter=a"),
		"'replica' not allowed":          example("fleet", "engines.qwen.replica=3"),
		"/router/wakeTimeout":            example("routers", "router.wakeTimeout=soon"),
		"pods.port needs":                example("fleet", "pods.port=8000"),
		"needs picker.enabled":           example("routers", "picker.plaintext=true"),
		"KEY=VALUE pairs":                example("picker", "pods.selector=app!=web"),
		"set pods.port":                  example("picker", "pods.port=0"),
		"small letters":                  example("fleet", "engines.Big.model=m"),
		"the routers or the bus":         example("fleet", "engines.bus.model=m"),
		"set engines.other.model":        example("fleet", "engines.other.replicas=1"),
		"lacks the connector":            example("fleet", "engines.qwen.image=vllm/vllm-openai:v0.32.0"),
		"share needs store.enabled":      example("fleet", "engines.qwen.store.enabled=false"),
		"a picker cannot split":          example("fleet", "picker.enabled=true"),
		"--port, which the chart sets":   example("fleet", "engines.qwen.args={--port=9000}"),
		"as scaling.qwen.model":          example("fleet", "engines.qwen.args={--served-model-name=q}"),
		"names no group":                 example("fleet", "scaling.qwem.min=1", "scaling.qwem.max=1"),
		"above its max":                  example("fleet", "scaling.qwen.min=9"),
		"set router.wakeTimeout":         example("fleet", "scaling.qwen.min=0"),
		"so set its model":               example("routers", "scaling.vllm.min=0", "scaling.vllm.max=1", "router.wakeTimeout=1m"),
		"must be a Deployment":           example("fleet", "engines.qwen.kind=StatefulSet"),
		"the same model and role":        example("routers", "scaling.a.min=1", "scaling.a.max=1", "scaling.b.min=1", "scaling.b.max=1"),
		"stoker with the key api-keys":   example("routers"),
		"other with the key admin-token": example("routers", "secretName=other"),
	} {
		out, err := c.Command("helm", append([]string{"install", "stoker", chart, "--namespace=refused", "--dry-run=server"}, flags...)...).CombinedOutput()
		if err == nil || !strings.Contains(string(out), cause) {
			t.Errorf("want a refusal with %q, got %v: %.300s", cause, err, out)
		}
	}
}

// checkKustomize applies the generated manifests over an installed release.
func checkKustomize(t *testing.T, c *kubetest.Cluster) {
	if out, err := c.Command("sh", "-c", "../scripts/manifests.sh --check").CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, out)
	}
	released, err := os.ReadFile("testdata/released-manifests.yaml")
	if err != nil {
		t.Fatal(err)
	}
	for variant, claims := range map[string]string{
		"base":  "",
		"store": "        - {metadata: {name: blocks}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 220Gi}}}}",
	} {
		addNamespace(c, variant)
		c.Apply(string(released)+claims, "--namespace", variant)
		out := c.Kubectl("apply", "--validate=strict", "--warnings-as-errors", "--namespace", variant, "--kustomize", filepath.Join("../deploy/kubernetes", variant))
		if strings.Contains(out, "created") || strings.Count(out, "\n") != strings.Count(string(released), "apiVersion")-1 {
			t.Errorf("%s has other objects than were released:\n%s", variant, out)
		}
		checkPods(t, c, variant)
	}
}

func TestVLLMParsesTheChartsFlags(t *testing.T) {
	var lines [][]string
	for _, flags := range chartVariants {
		out, err := exec.Command(testenv.Installed(t, "kubernetes", "bin", "helm"),
			append([]string{"template", "stoker", chart, "--kubeconfig", os.DevNull}, flags...)...).Output()
		for decoder := yaml.NewDecoder(bytes.NewReader(out)); err == nil; {
			var workload struct {
				Spec struct {
					Template struct {
						Spec struct {
							Sidecars []struct{ Command, Args []string } `yaml:"initContainers"`
						}
					}
				}
			}
			err = decoder.Decode(&workload)
			for _, c := range workload.Spec.Template.Spec.Sidecars {
				if c.Command != nil {
					lines = append(lines, c.Args)
				}
			}
		}
		if !errors.Is(err, io.EOF) {
			t.Fatal(err)
		}
	}
	lines = append(lines, []string{chartModel, "--shutdown-timeout=120"}) // The guide advises it.
	text, _ := json.Marshal(lines)
	out, err := exec.Command(testenv.Installed(t, "vllm", "bin", "python"), "testdata/vllm_flags.py", string(text)).CombinedOutput()
	if want := "parsed 5"; err != nil || !strings.Contains(string(out), want) {
		t.Errorf("want %q, got %v:\n%s", want, err, out)
	}
}

// checkPods has the server admit a pod of each workload under the restricted Pod Security Standard.
// It checks a pod more closely than a StatefulSet's template, such as for mounts with no volume.
func checkPods(t *testing.T, c *kubetest.Cluster, namespace string) {
	t.Helper()
	c.Kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
	var workloads struct {
		Items []struct {
			Metadata kubetest.Meta
			Spec     struct {
				Template             struct{ Metadata, Spec fields }
				VolumeClaimTemplates []struct{ Metadata kubetest.Meta }
			}
		}
	}
	if err := json.Unmarshal([]byte(c.Kubectl("get", "deployments,statefulsets", "--namespace", namespace, "--output=json")), &workloads); err != nil || len(workloads.Items) < 2 {
		t.Fatalf("%s has %d workloads: %v", namespace, len(workloads.Items), err)
	}
	for _, workload := range workloads.Items {
		pod := workload.Spec.Template
		pod.Metadata["name"] = workload.Metadata.Name
		for _, claim := range workload.Spec.VolumeClaimTemplates {
			pod.Spec["volumes"] = append(pod.Spec["volumes"].([]any), fields{"name": claim.Metadata.Name, "emptyDir": fields{}})
		}
		if err := c.Call(http.MethodPost, "/api/v1/namespaces/"+namespace+"/pods", fields{"metadata": pod.Metadata, "spec": pod.Spec}, nil); err != nil {
			t.Error(err)
		}
	}
}
