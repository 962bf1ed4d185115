//go:build e2e

package e2e

import (
	"slices"
	"strings"
	"testing"

	"github.com/stoker-llm/stoker/internal/util/kubetest"
)

// No network plugin runs here, so these tests read the policies as one would.

type labelSelector struct {
	MatchLabels      map[string]string
	MatchExpressions []struct {
		Key    string
		Values []string // The operator is always In.
	}
}

func (s labelSelector) matches(labels map[string]string) bool {
	for key, value := range s.MatchLabels {
		if labels[key] != value {
			return false
		}
	}
	for _, expression := range s.MatchExpressions {
		if !slices.Contains(expression.Values, labels[expression.Key]) {
			return false
		}
	}
	return true
}

type policyPort struct{ Port int }

type networkPolicy struct {
	Spec struct {
		PodSelector labelSelector
		Ingress     []struct {
			From  []struct{ PodSelector, NamespaceSelector *labelSelector }
			Ports []policyPort
		}
	}
}

// reaches reports whether a caller may reach a port of the pods that have a name. The caller is
// the name of pods in their namespace, or "@" and another namespace.
func reaches(t *testing.T, c *kubetest.Cluster, namespace, caller, name string, port int) bool {
	policies, err := kubetest.List[networkPolicy](c, "/apis/networking.k8s.io/v1/namespaces/"+namespace+"/networkpolicies")
	if err != nil {
		t.Fatal(err)
	}
	named := func(name string) map[string]string { return map[string]string{"app.kubernetes.io/name": name} }
	home := map[string]string{"kubernetes.io/metadata.name": namespace}
	if other, ok := strings.CutPrefix(caller, "@"); ok {
		home["kubernetes.io/metadata.name"] = other
	}
	policies = slices.DeleteFunc(policies, func(p networkPolicy) bool { return !p.Spec.PodSelector.matches(named(name)) })
	for _, policy := range policies {
		for _, rule := range policy.Spec.Ingress {
			admitted := rule.From == nil
			for _, peer := range rule.From {
				admitted = admitted || peer.PodSelector != nil && peer.PodSelector.matches(named(caller)) || peer.NamespaceSelector != nil && peer.NamespaceSelector.matches(home)
			}
			if admitted && (rule.Ports == nil || slices.Contains(rule.Ports, policyPort{port})) {
				return true
			}
		}
	}
	return len(policies) == 0
}

// checkPolicies needs each of chartVariants in a namespace of its name.
func checkPolicies(t *testing.T, c *kubetest.Cluster) {
	for _, test := range []struct {
		variant, caller, name string
		port                  int
		want                  bool
	}{
		{"routers", "@shop", "stoker", 8080, true},
		{"routers", "@shop", "stoker", 8081, false},
		{"routers", "@keda", "stoker", 8081, true},
		{"routers", "@monitoring", "their-own-engine", 8000, true},
		{"pool", "@edge", "stoker", 9002, true},
		{"pool", "@keda", "stoker", 8081, false},
		{"fleet", "stoker", "stoker-qwen", 8000, true},
		{"fleet", "shop", "stoker-qwen", 8000, false},
		{"fleet", "@monitoring", "stoker-qwen", 5557, false},
		{"fleet", "stoker-qwen", "stoker-bus", 4222, true},
		{"fleet", "shop", "stoker-bus", 4222, false},
		{"split", "stoker-qwen", "stoker-prefill", 5600, true},
		{"split", "stoker-prefill", "stoker-bus", 4222, true},
		{"stateful", "stoker-qwen", "stoker-qwen", 8083, true},
		{"stateful", "stoker-qwen", "stoker-qwen", 5557, false},
		{"stateful", "gateway", "stoker-qwen", 8000, true},
	} {
		if got := reaches(t, c, test.variant, test.caller, test.name, test.port); got != test.want {
			t.Errorf("%+v: got %v", test, got)
		}
	}
}

// scrape returns all that Prometheus would read through the PodMonitors, as the policies allow it.
func (k kubeRig) scrape() (metrics string) {
	k.t.Helper()
	monitors, err := kubetest.List[struct {
		Spec struct {
			Selector            labelSelector
			PodMetricsEndpoints []struct{ Port string }
		}
	}](k.Cluster, "/apis/monitoring.coreos.com/v1/podmonitors")
	if err != nil {
		k.t.Fatal(err)
	}
	for _, monitor := range monitors {
		for _, pod := range k.pods("") {
			for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
				for _, endpoint := range monitor.Spec.PodMetricsEndpoints {
					port, labels := c.Port(endpoint.Port), pod.Metadata.Labels
					if port != 0 && monitor.Spec.Selector.matches(labels) && reaches(k.t, k.Cluster, "default", "@monitoring", labels["app.kubernetes.io/name"], port) {
						metrics += string(k.get(pod, port, "/metrics"))
					}
				}
			}
		}
	}
	return metrics
}
