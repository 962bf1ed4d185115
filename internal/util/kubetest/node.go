package kubetest

import (
	"context"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/stoker-llm/stoker/internal/util/pause"
	"github.com/stoker-llm/stoker/internal/util/testenv"
)

const (
	// nodeIP is where pods reach the API server and the Services.
	nodeIP = "10.1.0.1"
	// lag is how often the stand-ins look at the API server, and so how late they may be.
	lag = 300 * time.Millisecond
)

// A Node is a whole control plane with stand-ins for one machine's kubelet, kube-proxy and DNS.
//
// Each pod has a network namespace. Each container is a process whose root holds only its program and
// its volumes, with its own arguments, variables, probes, preStop sleep and grace period. A container
// that ends unasked, fails its liveness probe or outlasts its grace fails the test, and is not restarted.
// Users, resource limits and network policies are not enforced, and volumes are never updated.
type Node struct {
	*Cluster
	images   images
	services services
	ctx      context.Context
	tasks    sync.WaitGroup
}

// StartNode must run as process 1 of its own user, network and PID namespaces.
// Containers of vLLM run `stoker mock`, with the given flags added.
func StartNode(t *testing.T, mockFlags ...string) *Node {
	t.Helper()
	if os.Getpid() != 1 {
		t.Fatal("a node changes the network, so it needs namespaces of its own")
	}
	err := shell("ip link add pods up type bridge; ip address add " + nodeIP + "/16 dev pods; ip route add local " + serviceRange + " dev lo")
	if err != nil {
		t.Fatal(err)
	}
	n := &Node{Cluster: start(t, nodeIP), images: findImages(t, mockFlags), services: services{backends: map[string][]string{}}, ctx: t.Context()}
	t.Cleanup(n.tasks.Wait)
	n.StartControllers()
	const room = `{"cpu":"1000","memory":"10Ti","ephemeral-storage":"100Ti","pods":"100","nvidia.com/gpu":"100"}`
	n.must(http.MethodPost, "/api/v1/nodes", `{"metadata":{"name":"node","labels":{"kubernetes.io/hostname":"node"}},
		"status":{"capacity":`+room+`,"conditions":[{"type":"Ready","status":"True"}]}}`)
	n.must(http.MethodPatch, "/api/v1/nodes/node", `{"spec":{"taints":null}}`)
	testenv.Await(t, "the controllers", func() bool {
		return n.Call(http.MethodGet, "/api/v1/namespaces/default/configmaps/kube-root-ca.crt", nil, nil) == nil
	})
	n.repeat(n.kubelet())
	n.repeat(n.routeServices)
	return n
}

// kubelet returns a step that starts the pods that are new, and tells those that are being deleted.
func (n *Node) kubelet() func() error {
	known, ip := map[string]*sandbox{}, netip.MustParseAddr(nodeIP)
	return func() error {
		pods, err := List[Pod](n.Cluster, "/api/v1/pods?fieldSelector=spec.nodeName%3Dnode")
		for _, pod := range pods {
			s := known[pod.Metadata.UID]
			if s == nil {
				ip = ip.Next()
				s = &sandbox{node: n, Pod: pod, ip: ip.String(), deleted: make(chan time.Duration, 1)}
				known[pod.Metadata.UID] = s
				n.tasks.Go(s.run)
			}
			if grace := pod.Metadata.DeletionGracePeriodSeconds; grace != nil && len(s.deleted) == 0 {
				s.deleted <- time.Duration(*grace) * time.Second
			}
		}
		return err
	}
}

// repeat runs a step until the test ends. Its errors are only logged, since the API server may be away.
func (n *Node) repeat(step func() error) {
	n.tasks.Go(func() {
		for last := ""; pause.For(n.ctx, lag); {
			if err := step(); err != nil && err.Error() != last {
				last = err.Error()
				n.t.Log(last)
			}
		}
	})
}

func (n *Node) must(method, path string, body any) {
	n.t.Helper()
	if err := n.Call(method, path, body, nil); err != nil {
		n.t.Fatal(err)
	}
}

func shell(script string) error {
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", script, err, out)
	}
	return nil
}
