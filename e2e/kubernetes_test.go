//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/proxy/picker/envoytest"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

const (
	// noSecondChance shows a request that a rollout breaks, which Stoker would otherwise save.
	// Nothing is split, since a mock takes no blocks from another host.
	noSecondChance = "router.args={--max-retries=0,--max-migrations=0,--disaggregate=never}"
	fleetPods      = "app.kubernetes.io/name=stoker-qwen"
	allButTheBus   = "app.kubernetes.io/name!=stoker-bus"
)

func TestKubernetesFleetRolls(t *testing.T) {
	onNode(t, func(k kubeRig) {
		restrict(k.Cluster)
		addSecret(k.Cluster)
		k.Define("podmonitors")
		k.StartKEDAStandIn()
		k.install(example("fleet", noSecondChance, "scaling.qwen.max=2")...)
		k.await(rolloutLimit, "the HPA's least size", func() bool { return len(k.serving(fleetPods)) == 2 })
		for _, worker := range k.awaitWorkers(fleetPods) {
			if worker.Role != "both" {
				t.Errorf("%s has the role %q", worker.ID, worker.Role)
			}
		}

		stop := k.runAgents(frontDoor, k.Client)
		k.replacing(allButTheBus, func() { k.upgrade("--set=image=stoker:2") })
		stop()
		k.awaitWorkers(fleetPods)

		metrics := k.scrape()
		for _, name := range []string{"stoker_workers_wanted", "vllm:num_requests_running", "stoker_agent_", "stoker_store_"} {
			if !strings.Contains(metrics, "\n"+name) {
				t.Errorf("no monitor reaches %s", name)
			}
		}
	})
}

func TestKubernetesRoutersRoll(t *testing.T) {
	onNode(t, func(k kubeRig) {
		addSecret(k.Cluster)
		k.runOwnEngines("{app: vllm}")
		k.install(example("routers", noSecondChance)...)
		k.rollOwnEngines(frontDoor, k.Client)
	})
}

func TestKubernetesPickersRoll(t *testing.T) {
	onNode(t, func(k kubeRig) {
		addSecret(k.Cluster)
		k.Define("inferencepools", "httproutes")
		k.runOwnEngines("{app: vllm}")
		k.install(example("picker")...)
		pool := k.Kubectl("get", "httproute", "stoker", "--output=jsonpath={.spec.rules[0].backendRefs[0].name}")
		k.rollOwnEngines(k.gatewayOf(pool, false), plainClient)
	})
}

func TestKubernetesPickersOfAFleetOutliveTheBus(t *testing.T) {
	onNode(t, func(k kubeRig) {
		addSecret(k.Cluster)
		k.Define("inferencepools")
		k.install(example("fleet", "scaling=null", "monitors.enabled=false", "engines.qwen.role=", "picker.enabled=true", "picker.plaintext=true")...)
		k.awaitWorkers(fleetPods)
		stop := k.runAgents(k.gatewayOf("stoker", true), plainClient)
		k.replacing("app.kubernetes.io/name=stoker-bus", func() { k.upgrade("--set=bus.image=nats:2") })
		stop()
		k.awaitWorkers(fleetPods)
	})
}

func TestKubernetesRolesScaleApart(t *testing.T) {
	onNode(t, func(k kubeRig) {
		addSecret(k.Cluster)
		k.Define("podmonitors")
		k.StartKEDAStandIn()
		k.install(slices.Concat(chartVariants["split"], []string{"--set=engines.qwen.dataClaim="})...)
		k.await(rolloutLimit, "each role's HPA to read its signal", func() bool {
			return k.Kubectl("get", "hpa", `--output=jsonpath={.items[*].status.conditions[?(@.type=="ScalingActive")].reason}`) == "ValidMetricFound ValidMetricFound"
		})
		k.await(rolloutLimit, "the decoders' least size", func() bool { return len(k.serving(fleetPods)) == 2 })
		roles := map[string]int{}
		for _, worker := range k.awaitWorkers("stoker/release=stoker") {
			roles[worker.Role]++
		}
		if roles["prefill"] != 1 || roles["decode"] != 2 {
			t.Errorf("the workers' roles are %v", roles)
		}
	})
}

func plainClient() *http.Client { return &http.Client{Transport: &http.Transport{}} }

// rollOwnEngines replaces the routers and the user's engines at once, under traffic.
func (k kubeRig) rollOwnEngines(url string, client func() *http.Client) {
	k.awaitWorkers("app=vllm")
	stop := k.runAgents(url, client)
	k.replacing(allButTheBus, func() {
		k.Kubectl("rollout", "restart", "deployment/vllm")
		k.upgrade("--set=image=stoker:2")
	})
	stop()
	k.awaitWorkers("app=vllm")
}

// gatewayOf does the part of a gateway's controller: it starts Envoy with the pool's picker, and returns its URL.
func (k kubeRig) gatewayOf(pool string, plaintext bool) string {
	var ref struct {
		Name string
		Port struct{ Number int }
	}
	if err := json.Unmarshal([]byte(k.Kubectl("get", "inferencepool", pool, "--output=jsonpath={.spec.endpointPickerRef}")), &ref); err != nil {
		k.t.Fatal(err)
	}
	picker, err := k.Resolve(fmt.Sprint(ref.Name, ".default.svc:", ref.Port.Number))
	if err != nil {
		k.t.Fatal(err)
	}
	envoy, err := envoytest.Start(testenv.Installed(k.t, "py"), map[string]envoytest.Gateway{"gateway": {Pickers: []string{picker}, Plaintext: plaintext}})
	if err != nil {
		k.t.Fatal(err)
	}
	k.t.Cleanup(envoy.Close)
	return envoy.URLs["gateway"]
}
