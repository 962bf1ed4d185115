//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/admin"
	"github.com/stoker-llm/stoker/internal/observe/scale/live"
	"github.com/stoker-llm/stoker/internal/util/pause"
)

// In both tests the HPA is real, and KEDA is a stand-in that reads the chart's ScaledObject.

func TestKubernetesAutoscalerWakesAModel(t *testing.T) {
	onNode(t, func(k kubeRig) {
		addSecret(k.Cluster)
		k.StartKEDAStandIn()
		k.install(example("fleet", "monitors.enabled=false", "scaling.qwen.min=0", "router.wakeTimeout=2m")...)
		ask := func() {
			t.Helper()
			began, c := time.Now(), chatter{client: k.Client(), url: frontDoor}
			if err := c.turn(t.Context(), 10, 5); err != nil {
				t.Fatal(err)
			}
			t.Logf("answered in %v", time.Since(began).Round(time.Second/10))
		}
		ask()
		k.await(10*time.Minute, "the model to go to zero", func() bool { return len(k.pods(fleetPods)) == 0 })

		// The routers that have seen the model hand it on, and then all are lost at once.
		k.replacing(routerPods, func() { k.upgrade("--set=image=stoker:2") })
		k.replacing(routerPods, func() { k.Kubectl("scale", "deployment/stoker", "--replicas=0") })
		k.Kubectl("scale", "deployment/stoker", "--replicas=2")
		k.Kubectl("rollout", "status", "deployment/stoker", "--timeout=2m")
		k.await(time.Minute, "the Service", func() bool {
			resp, err := k.Client().Get(frontDoor + "/health")
			return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusOK
		})
		if pods := k.pods(fleetPods); len(pods) != 0 {
			t.Fatalf("%d pods have started with no request", len(pods))
		}
		ask()
	})
}

func TestKubernetesAutoscalerFollowsTheSignal(t *testing.T) {
	// The engines are slow, so that a little traffic is more than two can serve.
	onNode(t, func(k kubeRig) {
		addSecret(k.Cluster)
		k.StartKEDAStandIn()
		k.install(example("fleet", "monitors.enabled=false", "scaling=null", "engines.qwen.role=", "engines.qwen.store.enabled=false",
			"engines.qwen.store.share=false", "router.args={--slo-ttft=10s,--slo-itl=5s}")...)
		var clients sync.WaitGroup
		t.Cleanup(clients.Wait)
		busy, calm := context.WithCancel(t.Context())
		defer calm()
		clients.Go(func() {
			for client := k.Client(); pause.For(busy, time.Second); {
				clients.Go(func() { _ = (&chatter{client: client, url: frontDoor}).turn(busy, 300, 2) }) // Some may be refused.
			}
		})

		first := k.serving(fleetPods)
		k.upgrade("--set=scaling.qwen.min=1,scaling.qwen.max=9")
		if now := k.serving(fleetPods); len(first) != 2 || !slices.Contains(now, first[0]) || !slices.Contains(now, first[1]) {
			t.Fatalf("the pods were %v, and are %v since KEDA has them", first, now)
		}
		var advice live.Size
		advised := func() live.Size {
			var reply admin.Scale
			if err := json.Unmarshal(k.get(k.pods(routerPods)[0], 8081, "/scale"), &reply); err != nil || len(reply.Models) != 1 {
				t.Fatalf("the advice is %+v: %v", reply, err)
			}
			if next := reply.Models[0]; next.Wanted != advice.Wanted || next.Workers != advice.Workers || !slices.Equal(next.Leaving, advice.Leaving) {
				t.Logf("%s: %d of %d workers, and %v leaving: %s", time.Now().Format(time.TimeOnly), next.Workers, next.Wanted, next.Leaving, next.Why)
			}
			advice = reply.Models[0]
			return advice
		}
		k.await(rolloutLimit, "the fleet to grow", func() bool { return advised().Wanted > 2 && len(k.serving(fleetPods)) == advice.Wanted })

		// Left to itself, a Deployment would rather remove a new pod. So only a new one gets a conversation.
		keeper := slices.DeleteFunc(k.serving(fleetPods), func(name string) bool { return slices.Contains(first, name) })[0]
		k.awaitWorkers(fleetPods)
		c := chatter{client: k.Client(), url: frontDoor, worker: keeper}
		if err := errors.Join(c.turn(t.Context(), 100, 1), c.turn(t.Context(), 1, 1)); err != nil {
			t.Fatal(err)
		}
		k.await(rolloutLimit, "no wish to remove "+keeper, func() bool { return !slices.Contains(advised().Leaving, keeper) })
		calm()
		grown := k.serving(fleetPods)
		var removed []string
		k.await(15*time.Minute, "the fleet to shrink", func() bool {
			for _, pod := range k.pods(fleetPods) {
				name, cost := pod.Metadata.Name, pod.Metadata.Annotations["controller.kubernetes.io/pod-deletion-cost"]
				if pod.Metadata.DeletionGracePeriodSeconds == nil || slices.Contains(removed, name) {
					continue
				}
				if !strings.HasPrefix(cost, "-") {
					t.Errorf("%s is removed, though its deletion cost is %q", name, cost)
				}
				removed = append(removed, name)
			}
			return advised().Wanted < len(grown) && len(k.pods(fleetPods)) == advice.Wanted
		})
		if len(removed) == 0 || slices.Contains(removed, keeper) {
			t.Errorf("%v were removed, and %s has the only cache worth keeping", removed, keeper)
		}
	}, "--speedup=0.04")
}
