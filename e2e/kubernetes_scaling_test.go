//go:build e2e

package e2e

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/util/kubetest"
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
		k.replacing(routerPods, func() {
			k.Kubectl("scale", "deployment/stoker", "--replicas=0")
		})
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
		first := k.serving(fleetPods)
		k.upgrade("--set=scaling.qwen.min=1,scaling.qwen.max=4")
		if now := k.serving(fleetPods); len(first) != 2 || !slices.Equal(now, first) {
			t.Fatalf("the pods were %v, and are %v since KEDA has them", first, now)
		}

		busy, calm := context.WithCancel(t.Context())
		var clients sync.WaitGroup
		defer func() { calm(); clients.Wait() }()
		clients.Go(func() {
			for client := k.Client(); pause.For(busy, time.Second/2); {
				clients.Go(func() { _ = (&chatter{client: client, url: frontDoor}).turn(busy, 400, 2) }) // Some may be refused.
			}
		})
		k.await(rolloutLimit, "the fleet to grow", func() bool { return len(k.serving(fleetPods)) == 4 })
		k.logAdvice()
		calm()

		// Left to itself, a Deployment removes its newest pods. So one of those gets all that is worth keeping.
		keeper := slices.DeleteFunc(k.serving(fleetPods), func(name string) bool { return slices.Contains(first, name) })[0]
		k.awaitWorkers(fleetPods)
		talking, hush := context.WithCancel(t.Context())
		defer hush()
		clients.Go(func() {
			c := chatter{client: k.Client(), url: frontDoor, worker: keeper}
			for words := 400; pause.For(talking, 2*time.Second); words = 5 {
				if err := c.turn(talking, words, 2); err != nil && talking.Err() == nil {
					t.Errorf("the conversation on %s: %v", keeper, err)
				}
			}
		})
		k.await(10*time.Minute, "the fleet to shrink", func() bool {
			pods := k.pods(fleetPods)
			for _, pod := range pods {
				if cost := pod.Metadata.Annotations["controller.kubernetes.io/pod-deletion-cost"]; removed(pod) && !strings.HasPrefix(cost, "-") {
					k.logAdvice()
					t.Fatalf("%s is removed, though its deletion cost is %q", pod.Metadata.Name, cost)
				}
			}
			return len(pods) == 1
		})
		k.logAdvice()
		if left := k.serving(fleetPods); !slices.Equal(left, []string{keeper}) {
			t.Errorf("%v is left, and not %s", left, keeper)
		}
	}, "--speedup=0.04")
}

func removed(pod kubetest.Pod) bool { return pod.Metadata.DeletionGracePeriodSeconds != nil }

func (k kubeRig) logAdvice() {
	k.t.Helper()
	k.t.Logf("%s %s", time.Now().Format(time.TimeOnly), k.get(k.pods(routerPods)[0], 8081, "/scale"))
}
